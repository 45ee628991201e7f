"""What `/metrics` reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from polyshape.runtime.store import Stats

_COUNTERS = {
    "compiles": "Executables compiled.",
    "loads": "Executables read from the artifact or the disk cache.",
    "hits": "Runs that found their executable in memory.",
    "misses": "Runs that did not.",
    "evictions": "Executables dropped from memory.",
}


class Metrics:
    def __init__(self, model: str, stats: Callable[[], Stats], queued: Callable[[], int]) -> None:
        self._model, self._stats, self._queued = model, stats, queued
        self._registry = registry = prometheus.CollectorRegistry()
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
        self._requests.labels(self._model, str(code)).inc()
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        rows = [(CounterMetricFamily, n, text, getattr(stats, n)) for n, text in _COUNTERS.items()]
        for family, name, text, value in (
            *rows,
            (GaugeMetricFamily, "padding_waste", "The share of padding.", stats.padding_waste),
            (GaugeMetricFamily, "queued_requests", "Requests waiting.", self._queued()),
        ):
            metric = family(f"polyshape_{name}", text, labels=["model"])
            metric.add_metric([self._model], value)
            yield metric

    def page(self) -> tuple[bytes, str]:
        """The text, and its media type."""
        return prometheus.generate_latest(self._registry), "text/plain; version=0.0.4"
