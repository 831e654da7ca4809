"""`Event`: a call, a trace or a compile. Nothing is counted in any other way.

    record(event) -+-> the function's `Tally` -> `f.stats()`, the metrics, the dashboard
                   +-> the `ledger` (compiles) -> `sb.compile_report()`, the metrics, the dashboard

Events are not stored. Each is added to those running totals, which are all that the views read.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .._errors import Fallback
from . import ledger
from .sightings import Sighting
from .tally import EXACT, OTHER, Count, Row, Rungs, Tally
from .warm_up import is_warming_up

_MOST_NAMES = 64

unbucketed: Counter[str] = Counter({OTHER: 0})
"""Compiles that did not come through a bucketed function, by the name that JAX gives them."""


@dataclass(slots=True, eq=False)
class Event:
    kind: Literal["call", "trace", "compile"]
    tally: Tally | None
    """The tally of the event's function. None for a compile by plain JAX."""
    bucket: Rungs | str = ()

    # Of a call
    sizes: Mapping[str, int] | None = None
    method: str = EXACT
    fallback: Fallback | None = None
    elements: int = 0
    """The elements of real data in the arguments that vary."""

    # Of a compile
    sighting: Sighting | None = None
    name: str = ""
    """JAX's name for what it compiled."""
    seconds: float = 0.0
    from_disk: bool = False

    _counts: list[Count] | None = None

    def counts(self, tally: Tally) -> list[Count]:
        """The counters that a call increments, besides its bucket's.

        They are looked up once, since the examples of a `map` share an event.
        """
        if self._counts is None:
            counts = tally.size_counts(self.sizes or {})
            counts.append(tally.method_count(self.method))
            if self.fallback:
                counts.append(tally.fallback_count(self.fallback))
            self._counts = counts
        return self._counts


def record(event: Event) -> None:
    if event.kind == "compile":
        _record_compile(event)
    elif event.tally and event.kind == "trace":
        event.tally.traces += 1
    elif event.tally:
        run = Run(event.tally, event.tally.row(event.bucket), [event])
        if not is_warming_up():
            run.record(is_hit=False)


class Run:
    """The call events of one run. Counters are looked up once, so recording a repeat is cheap."""

    __slots__ = ("_calls", "_counts", "_elements", "_padding", "_row")

    def __init__(
        self, tally: Tally, row: Row, calls: Sequence[Event], padded_size: int = 0
    ) -> None:
        """`padded_size` is the number of elements in the varying arguments, padding included."""
        self._row, self._calls, self._elements = row, len(calls), 0
        self._counts: list[Count] = []
        for call in calls:
            self._elements += call.elements
            self._counts += call._counts or call.counts(tally)
        self._padding = padded_size - self._elements

    def record(self, is_hit: bool) -> None:
        row = self._row
        if is_hit:
            row.hits += self._calls
        else:
            row.misses += self._calls
        row.useful_elements += self._elements
        row.padded_elements += self._padding
        for count in self._counts:
            count.value += 1


def _record_compile(event: Event) -> None:
    assert event.sighting
    if tally := event.tally:
        tally.compiled(event.bucket, event.seconds)
        tally.disk_hits += event.from_disk
    elif not event.from_disk:
        has_room = event.name in unbucketed or len(unbucketed) < _MOST_NAMES
        unbucketed[event.name if has_room else OTHER] += 1
    ledger.record(event.sighting, event.seconds, event.from_disk)
