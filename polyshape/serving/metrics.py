"""What `/metrics` reports."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_WINDOW = 10
SECONDS = (*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 20, 30, 60, 120, 300, 600)


class Metrics:
    """One model's page. Each name gets the prefix `polyshape_`, and the model as its label."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = prometheus.CollectorRegistry()
        self._watched: list[tuple[str, str, Callable[[], float]]] = []
        self._requests = prometheus.Counter(
            "polyshape_requests", "Inference requests.", ["model", "code"], registry=self._registry
        )
        self._seconds = self.histogram("request_seconds", "Their latency.", SECONDS)
        self._registry.register(self)

    def histogram(self, name: str, text: str, buckets: Sequence[float]) -> Callable[[float], None]:
        """The function that adds a value to it."""
        made = prometheus.Histogram(
            f"polyshape_{name}", text, ["model"], registry=self._registry, buckets=buckets
        )
        return made.labels(self._model).observe

    def counter(self, name: str, text: str) -> Callable[[float], None]:
        """The function that adds to it."""
        made = prometheus.Counter(f"polyshape_{name}", text, ["model"], registry=self._registry)
        return made.labels(self._model).inc

    def watch(self, name: str, text: str, value: Callable[[], float]) -> None:
        """Adds a number that is read for each page: a counter if its name ends in `_total`."""
        self._watched.append((name, text, value))

    def request(self, code: int, seconds: float) -> None:
        self._requests.labels(self._model, str(code)).inc()
        self._seconds(seconds)

    def collect(self) -> Iterator[Metric]:
        for name, text, value in self._watched:
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = family(f"polyshape_{name}", text, labels=["model"])
            metric.add_metric([self._model], value())
            yield metric

    def page(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class TokenCount:
    """Adds the tokens of completions, and their rate, to a page. Used from one event loop."""

    def __init__(self, metrics: Metrics) -> None:
        self._total = 0
        # The tokens of each of the last seconds in which there were any.
        self._recent: collections.deque[list[int]] = collections.deque([[0, 0]], _WINDOW)
        metrics.watch("completion_tokens_total", "Tokens of completions.", lambda: self._total)
        metrics.watch("tokens_per_second", f"Their rate over {_WINDOW} seconds.", self._rate)

    def add(self) -> None:
        self._total += 1
        second = int(time.monotonic())
        if self._recent[-1][0] != second:
            self._recent.append([second, 0])
        self._recent[-1][1] += 1

    def _rate(self) -> float:
        now = time.monotonic()
        first = int(now) - _WINDOW + 1
        return sum(count for second, count in self._recent if second >= first) / (now - first)
