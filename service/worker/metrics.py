"""The worker's own metrics. Every label value comes from the models or from here."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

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
_RELOADS = Counter("shapebuckets_reloads", "Loads of the models after SIGHUP.", ["result"])
_reloads_counted = collections.Counter[str]()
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
_FIRST_TOKEN = Histogram(
    "shapebuckets_time_to_first_token_seconds",
    "Time from joining the queue to a generator's first yield.",
    ["model"],
    buckets=_SECONDS,
)
_PER_TOKEN = Histogram(
    "shapebuckets_time_per_token_seconds",
    "Time from one yield of a generator to its next.",
    ["model"],
    buckets=_SECONDS,
)
_RUNNING = Gauge("shapebuckets_running_sequences", "Requests that are running.", ["model"])
_RUNNING_LIMIT = Gauge("shapebuckets_running_limit", "The most that may run at once.", ["model"])
_QUEUE_DEPTH = Gauge("shapebuckets_queue_depth", "Requests arriving or waiting.", ["model"])
_QUEUE_LIMIT = Gauge("shapebuckets_queue_limit", "The most requests that may wait.", ["model"])


def count_reloads(done: int, failed: int) -> None:
    """The parent process keeps the totals, so that they outlast each release."""
    for result, total in (("done", done), ("failed", failed)):
        _RELOADS.labels(result).inc(total - _reloads_counted[result])
        _reloads_counted[result] = total


count_reloads(0, 0)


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
    """For requests that reach no model: a wrong token or name, or a body whose model is unread."""
    return RequestCounts(_UNKNOWN_MODEL, (400, 401, 403, 404, 408, 413, 415, 429, 499, 503))


class _Timings:
    """A histogram, and the last few seconds of its values for the dashboard."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=2000)

    def observe(self, seconds: float) -> None:
        self._histogram.observe(seconds)
        self._recent.append((time.monotonic(), seconds))

    def percentile(self, percent: int) -> float | None:
        since = time.monotonic() - _RECENT_SECONDS
        values = sorted(seconds for at, seconds in self._recent.copy() if at > since)
        return values[len(values) * percent // 100] if values else None


class Load(Protocol):
    """How busy one version of a model is."""

    @property
    def queue_depth(self) -> int: ...
    @property
    def running(self) -> int: ...
    @property
    def max_running(self) -> int: ...
    @property
    def is_stuck(self) -> bool: ...


class ModelMetrics:
    """One name's series, and the same figures for the dashboard. They add up its versions."""

    def __init__(self, name: str, max_queue: int, versions: Callable[[], Sequence[Load]]) -> None:
        self._name = name
        self._requests = RequestCounts(name, (200, 400, 408, 413, 415, 429, 499, 500, 503))
        self._latency = _Timings(_LATENCY.labels(name))
        self._first_token = _Timings(_FIRST_TOKEN.labels(name))
        self._per_token = _Timings(_PER_TOKEN.labels(name))
        self._queue_time = _QUEUE_TIME.labels(name)
        self._batch_size = _BATCH_SIZE.labels(name)
        self._gauges: dict[str, Callable[[], int]] = {
            "queue": lambda: sum(each.queue_depth for each in versions()),
            "max_queue": lambda: max_queue * len(versions()),
            "running": lambda: sum(each.running for each in versions()),
            "max_running": lambda: sum(each.max_running for each in versions()),
        }
        series = _QUEUE_DEPTH, _QUEUE_LIMIT, _RUNNING, _RUNNING_LIMIT
        for gauge, read in zip(series, self._gauges.values(), strict=True):
            gauge.labels(name).set_function(read)
        _STUCK.labels(name).set_function(lambda: any(each.is_stuck for each in versions()))

    def started(self, waited: float) -> None:
        self._queue_time.observe(waited)

    def batched(self, requests: int) -> None:
        self._batch_size.observe(requests)

    def yielded(self, seconds: float, is_first: bool) -> None:
        (self._first_token if is_first else self._per_token).observe(seconds)

    def answered(self, status: int, seconds: float) -> None:
        self._requests.add(status)
        if status == 200:
            self._latency.observe(seconds)

    def summary(self) -> dict[str, Any]:
        """For the dashboard."""
        return {
            "name": self._name,
            "requests": self._requests.by_status(),
            **{key: read() for key, read in self._gauges.items()},
            "p50_seconds": self._latency.percentile(50),
            "p99_seconds": self._latency.percentile(99),
            "first_token_seconds": self._first_token.percentile(50),
            "token_seconds": self._per_token.percentile(50),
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
