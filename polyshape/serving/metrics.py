"""What `/metrics` reports."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polyshape.generation.engine import GeneratorStats
from polyshape.runtime.executables.store import Stats

_WINDOW = 10
_COUNTERS = {
    "compiles": "Executables compiled.",
    "loads": "Executables read from the artifact or the disk cache.",
    "hits": "Runs that found their executable in memory.",
    "misses": "Runs that did not.",
    "evictions": "Executables dropped from memory.",
}


class Metrics:
    """`stats` gives those of each method that is served, with that of `/v2` first."""

    def __init__(
        self, model: str, stats: Callable[[], Sequence[Stats]], queued: Callable[[], int]
    ) -> None:
        self.model, self._stats, self._queued = model, stats, queued
        self.registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "polyshape_requests", "Inference requests.", ["model", "code"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "polyshape_request_seconds", "Their latency.", ["model"], registry=registry
        ).labels(model)
        self.batch = prometheus.Histogram(
            "polyshape_batch_requests",
            "Requests merged into one map.",
            ["model"],
            registry=registry,
            buckets=[2**i for i in range(9)],
        ).labels(model)
        registry.register(self)

    def request(self, code: int, seconds: float) -> None:
        self._requests.labels(self.model, str(code)).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        rows = [
            (CounterMetricFamily, n, text, sum(getattr(each, n) for each in stats))
            for n, text in _COUNTERS.items()
        ]
        for family, name, text, value in (
            *rows,
            (GaugeMetricFamily, "padding_waste", "The share of padding.", stats[0].padding_waste),
            (GaugeMetricFamily, "queued_requests", "Requests waiting.", self._queued()),
        ):
            metric = family(f"polyshape_{name}", text, labels=["model"])
            metric.add_metric([self.model], value)
            yield metric

    def page(self) -> tuple[bytes, str]:
        """The text, and its media type."""
        return prometheus.generate_latest(self.registry), "text/plain; version=0.0.4"


class TextMetrics:
    """Adds those of completions to the page. Used from one event loop."""

    def __init__(self, metrics: Metrics, stats: Callable[[], GeneratorStats]) -> None:
        options: dict[str, Any] = {"labelnames": ["model"], "registry": metrics.registry}
        self._tokens = prometheus.Counter(
            "polyshape_completion_tokens", "Tokens of completions.", **options
        ).labels(metrics.model)
        self.first_token = prometheus.Histogram(
            "polyshape_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=[*prometheus.Histogram.DEFAULT_BUCKETS[:-1], 30, 60],
            **options,
        ).labels(metrics.model)
        # The tokens of each of the last seconds in which there were any.
        self._recent: collections.deque[list[int]] = collections.deque([[0, 0]], _WINDOW)
        for name, text, value in (
            ("tokens_per_second", f"Their rate over the last {_WINDOW} seconds.", self._rate),
            ("live_lanes", "Sequences that are being decoded.", lambda: stats().live),
            ("waiting_sequences", "Those that wait for a lane.", lambda: stats().waiting),
            ("state_bytes", "The memory that the lanes hold.", lambda: stats().state_bytes),
        ):
            gauge = prometheus.Gauge(f"polyshape_{name}", text, **options)
            gauge.labels(metrics.model).set_function(value)

    def token(self) -> None:
        self._tokens.inc()
        second = int(time.monotonic())
        if self._recent[-1][0] != second:
            self._recent.append([second, 0])
        self._recent[-1][1] += 1

    def _rate(self) -> float:
        now = time.monotonic()
        first = int(now) - _WINDOW + 1
        return sum(count for second, count in self._recent if second >= first) / (now - first)
