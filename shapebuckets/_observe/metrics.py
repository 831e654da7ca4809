"""Reports the tallies to Prometheus. They are read at each scrape, so a call pays nothing."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from . import events, totals
from .tally import COMPILE_SECONDS_EDGES, Tally, tallies

_BY_BUCKET = {
    "hits": "Calls that found their executable ready.",
    "misses": "Calls whose executable was not ready.",
    "compiles": "Executables built, or loaded from disk.",
}
_ELEMENTS = {
    "useful_elements": "Elements of data in the arguments that vary.",
    "padded_elements": "Elements of padding added to the arguments that vary.",
}
_BY_FUNCTION = {
    "traces": "Times that the function's Python has run.",
    "evictions": "Executables dropped from a full cache.",
    "disk_hits": "Executables loaded from the disk cache instead of compiled.",
    "borrows": "Misses served at once by a larger bucket.",
    "host_round_trips": "Arrays that left an accelerator to be padded or trimmed on the host.",
    "background_failures": "Background compiles that failed.",
}


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"shapebuckets_{name}", text, labels=["function", *labels])


def _compile_seconds(functions: list[Tally]) -> Metric:
    family = HistogramMetricFamily(
        "shapebuckets_compile_seconds", "Time to mask and compile one bucket.", labels=["function"]
    )
    edges = [*map(str, COMPILE_SECONDS_EDGES), "+Inf"]
    for tally in functions:
        counts = itertools.accumulate(tally.compiles_by_duration[i] for i in range(len(edges)))
        family.add_metric([tally.name], [*zip(edges, counts, strict=True)], tally.compile_seconds)
    return family


def _count_and_seconds(
    name: str, text: str, labels: Sequence[str], series: Mapping[Any, totals.Total]
) -> Iterator[Metric]:
    """The keys of `series` are the labels' values."""
    count = CounterMetricFamily(f"shapebuckets_{name}s", text, labels=labels)
    seconds = CounterMetricFamily(f"shapebuckets_{name}_seconds", "Their time.", labels=labels)
    for key, total in series.items():
        values = [*map(str, key)]
        count.add_metric(values, total.count)
        seconds.add_metric(values, total.seconds)
    yield from (count, seconds)


def _of_the_process() -> Iterator[Metric]:
    by_cause = {(cause,): total for cause, total in totals.by_cause.items()}
    yield from _count_and_seconds(
        "process_compile", "Every compile in the process.", ["cause"], by_cause
    )
    yield from _count_and_seconds(
        "recompile",
        "Compiles that a line caused again, and that no warm-up would prevent.",
        totals.Line._fields,
        totals.recompiles.copy(),
    )
    # These are gauges, since they fall when the mode gives a shape back to JAX.
    avoided = totals.avoided()
    text = "Compiles that the process-wide mode has spared JAX, less its own."
    yield GaugeMetricFamily("shapebuckets_avoided_compiles", text, avoided.count)
    text = "An estimate of their time."
    yield GaugeMetricFamily("shapebuckets_avoided_compile_seconds", text, avoided.seconds)


class _Collector(Collector):
    def collect(self) -> Iterator[Metric]:
        functions = tallies()
        for name, text in _BY_BUCKET.items():
            family = _counter(name, text, "bucket")
            for tally in functions:
                for bucket, row in tally.rows.copy().items():
                    family.add_metric([tally.name, bucket], getattr(row, name))
            yield family
        for name, text in _ELEMENTS.items():
            family = _counter(name, text)
            for tally in functions:
                rows = tally.rows.copy().values()
                family.add_metric([tally.name], sum(getattr(row, name) for row in rows))
            yield family
        for name, text in _BY_FUNCTION.items():
            family = _counter(name, text)
            for tally in functions:
                family.add_metric([tally.name], getattr(tally, name))
            if name == "host_round_trips" and totals.padded_round_trips.value:
                family.add_metric(["sb.Padded"], totals.padded_round_trips.value)
            yield family

        # A bucket's series first appears with its first calls already counted, so Prometheus's
        # `rate` misses those calls. The `lookups` series exist from the start, at 0.
        family = _counter("lookups", "Calls, by whether their executable was ready.", "result")
        for tally in functions:
            counts = tally.totals()
            family.add_metric([tally.name, "hit"], counts["hits"])
            family.add_metric([tally.name, "miss"], counts["misses"])
        yield family

        family = _counter("calls", "Calls, by how their program was made.", "method")
        for tally in functions:
            for method, count in tally.methods.items():
                family.add_metric([tally.name, method], count.value)
        yield family

        family = _counter("fallbacks", "Calls that ran at their exact shape.", "reason")
        for tally in functions:
            for reason, (_, count) in tally.fallbacks.copy().items():
                family.add_metric([tally.name, reason], count.value)
        yield family

        family = _counter("unbucketed_compiles", "Every other XLA compile in the process.")
        for name, total in events.unbucketed.copy().items():
            family.add_metric([name], total)
        yield family

        gauge = GaugeMetricFamily(
            "shapebuckets_executables", "Executables in the cache.", labels=["function"]
        )
        for tally in functions:
            gauge.add_metric([tally.name], tally.executables)
        yield gauge

        gauge = GaugeMetricFamily(
            "shapebuckets_cache_fill_ratio",
            "How full its cache of buckets is.",
            labels=["function"],
        )
        for tally in functions:
            held = tally.occupancy()
            gauge.add_metric([tally.name], held.buckets / held.maxsize)
        yield gauge
        yield _compile_seconds(functions)
        yield from _of_the_process()


REGISTRY.register(_Collector())
