"""The worker's own metrics. Every label value comes from the models or from here."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_UNKNOWN_MODEL = "(unknown)"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_RECENT_SECONDS = 10

READY = Gauge("shapebuckets_ready", "1 while every model is warm and none is stuck.")
_DROPPED = Counter(
    "shapebuckets_dropped_connections", "Connections that were closed at a limit.", ["reason"]
)
DROPPED_FOR_HEADER_SIZE = _DROPPED.labels("header_size")
DROPPED_FOR_HEADER_TIME = _DROPPED.labels("header_time")
DROPPED_FOR_ROOM = _DROPPED.labels("too_many")
_STUCK = Gauge("shapebuckets_stuck", "1 while a run is past --max-run-seconds.", ["model"])
_REQUESTS = Counter("shapebuckets_requests", "Inference requests.", ["model", "status"])
_LATENCY = Histogram(
    "shapebuckets_request_seconds",
    "Time to answer a request with 200.",
    ["model"],
    buckets=_SECONDS,
)
_QUEUE_TIME = Histogram(
    "shapebuckets_queue_seconds", "Time that a request waited to run.", ["model"], buckets=_SECONDS
)
_BATCH_SIZE = Histogram(
    "shapebuckets_batch_size",
    "Requests that were run together.",
    ["model"],
    buckets=[2**power for power in range(9)],
)
_QUEUE_DEPTH = Gauge("shapebuckets_queue_depth", "Requests arriving or waiting.", ["model"])
_QUEUE_LIMIT = Gauge("shapebuckets_queue_limit", "The most requests that may wait.", ["model"])


class RequestCounts:
    """Answers by status. Each series starts at 0, since `rate` misses a series' first value."""

    def __init__(self, model: str, statuses: Sequence[int]) -> None:
        self._model = model
        self._counts = collections.Counter({str(status): 0 for status in statuses})
        for status in statuses:
            _REQUESTS.labels(model, status)

    def add(self, status: int) -> None:
        _REQUESTS.labels(self._model, int(status)).inc()
        self._counts[str(int(status))] += 1

    def by_status(self) -> dict[str, int]:
        return dict(self._counts)


def unrouted_counts() -> RequestCounts:
    """For requests that reach no model: a wrong token, a wrong name, or none has loaded yet."""
    return RequestCounts(_UNKNOWN_MODEL, (401, 404, 503))


class ModelMetrics:
    """One model's series, and the same figures for the dashboard."""

    def __init__(self, name: str, queue_depth: Callable[[], int], max_queue: int) -> None:
        self._name = name
        self._queue_depth = queue_depth
        self._max_queue = max_queue
        self._requests = RequestCounts(name, (200, 400, 408, 413, 415, 429, 499, 500, 503))
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=2000)
        self._latency = _LATENCY.labels(name)
        self._queue_time = _QUEUE_TIME.labels(name)
        self._batch_size = _BATCH_SIZE.labels(name)
        _QUEUE_DEPTH.labels(name).set_function(queue_depth)
        _QUEUE_LIMIT.labels(name).set(max_queue)
        self.stuck = _STUCK.labels(name)

    def started(self, waits: Sequence[float]) -> None:
        self._batch_size.observe(len(waits))
        for seconds in waits:
            self._queue_time.observe(seconds)

    def answered(self, status: int, seconds: float) -> None:
        self._requests.add(status)
        if status == 200:
            self._latency.observe(seconds)
            self._recent.append((time.monotonic(), seconds))

    def summary(self) -> dict[str, Any]:
        """For the dashboard."""
        since = time.monotonic() - _RECENT_SECONDS
        latencies = sorted(seconds for at, seconds in self._recent.copy() if at > since)
        return {
            "name": self._name,
            "requests": self._requests.by_status(),
            "queue": self._queue_depth(),
            "max_queue": self._max_queue,
            "p50_seconds": latencies[len(latencies) // 2] if latencies else None,
            "p99_seconds": latencies[len(latencies) * 99 // 100] if latencies else None,
        }


class _DeviceMemory(Collector):
    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "shapebuckets_device_memory_bytes",
            "Device memory, where JAX reports it.",
            labels=["device", "kind"],
        )
        kinds = {"bytes_in_use": "in_use", "peak_bytes_in_use": "peak", "bytes_limit": "limit"}
        for device in jax.local_devices():
            for key, value in (device.memory_stats() or {}).items():
                if key in kinds:
                    family.add_metric([f"{device.platform}:{device.id}", kinds[key]], value)
        yield family


@functools.cache
def report_device_memory() -> None:
    """Not before the models have loaded: a scrape starts JAX's backend, which they may set up."""
    REGISTRY.register(_DeviceMemory())
