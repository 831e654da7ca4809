"""The counts behind `stats()` and the metrics.

A warm call adds to plain ints, with no lock: under the GIL, `+=` on an int is never interrupted.
"""

import bisect
import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from .._errors import Fallback
from .._sizes.ladders import DEFAULT, Ladders
from . import overlap
from .warm_up import is_warming_up

EXACT = "exact"
OTHER = "other"
METHODS = ("symbolic", "template", EXACT)
COMPILE_SECONDS_EDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)

_UNNAMED = "(unnamed)"
_MOST_ROWS = 256
_MOST_REASONS = 32
_MOST_DIMENSIONS = 16
# Sizes up to 2**10 are counted exactly and larger ones to 0.2%, which bounds the histogram.
_HISTOGRAM_BITS = 10


Rungs: TypeAlias = tuple[tuple[str, int], ...]
"""The padded length of each dimension. It is empty for a call at its exact shape."""


def label(row: Rungs | str) -> str:
    """A row's name in the stats and the metrics."""
    return row if isinstance(row, str) else ",".join(f"{n}={rung}" for n, rung in row) or EXACT


class Price(NamedTuple):
    """What one call of a bucket's program costs, by the engine's cost model."""

    at: Callable[[Mapping[str, int]], float | None]
    """It takes any rungs, by dimension. None if the program has gone, or cannot have such rungs."""
    measure: Literal["time", "elements"]


@dataclass(slots=True)
class Row:
    rungs: Rungs = ()
    price: Price | None = None
    hits: int = 0
    misses: int = 0
    compiles: int = 0
    useful_elements: int = 0
    padded_elements: int = 0


@dataclass(slots=True)
class Count:
    value: int = 0


@dataclass(frozen=True)
class Occupancy:
    """How full a cache is."""

    identity: int
    buckets: int
    fallbacks: int
    maxsize: int
    max_fallbacks: int


@dataclass(eq=False)
class Tally:
    """Everything that is counted for one function."""

    name: str
    occupancy: Callable[[], Occupancy]
    ladders: Ladders = field(default_factory=lambda: Ladders(DEFAULT, ()))
    dimensions: Sequence[str] = ()
    """The dimensions that the function declares, which `buckets=` may name."""
    rows: dict[str, Row] = field(default_factory=dict)
    sizes: dict[str, dict[int, Count]] = field(default_factory=dict)
    fallbacks: dict[str, tuple[Fallback, Count]] = field(default_factory=dict)
    methods: dict[str, Count] = field(default_factory=lambda: {m: Count() for m in METHODS})
    traces: int = 0
    """How often the function's Python has run."""
    compile_seconds: float = 0.0
    warm_up_seconds: float = 0.0
    """The part of `compile_seconds` that was spent in a warm-up."""
    overlap_seconds: float = 0.0
    """The part of `warm_up_seconds` in which another thread was compiling too."""
    compiles_by_duration: Counter[int] = field(default_factory=Counter)
    recompile_cause: str | None = None
    """Why its latest compile was needed, if warming up would not have prevented it."""
    warmed_at: float = 0.0
    executables: int = 0
    evictions: int = 0
    disk_hits: int = 0
    borrows: int = 0
    host_round_trips: int = 0
    background_failures: int = 0
    given_name: str = ""
    """`name`, without the suffix that makes it unique."""
    is_automatic: bool = False
    """Whether the process-wide mode made this tally, so there is no decorator and no `warmup`."""
    retired: dict[str, float] | None = None
    """Receives the totals when the tally is garbage collected, so process totals never fall."""

    def __del__(self) -> None:
        if self.retired is not None:
            for key, total in self.totals().items():
                self.retired[key] += total

    def row(self, bucket: Rungs | str) -> Row:
        """The counts of a bucket, or of other work that has a name."""
        name = label(bucket)
        if name not in self.rows and len(self.rows) >= _MOST_ROWS:
            name = bucket = OTHER
        return self.rows.setdefault(name, Row(() if isinstance(bucket, str) else bucket))

    def size_counts(self, sizes: Mapping[str, int]) -> list[Count]:
        counts: list[Count] = []
        for name, size in sizes.items():
            if len(counts) == _MOST_DIMENSIONS:
                break
            if size >> _HISTOGRAM_BITS:
                size += -size % (1 << size.bit_length() - _HISTOGRAM_BITS)
            try:
                counts.append(self.sizes[name][size])
            except KeyError:
                counts.append(self.sizes.setdefault(name, {}).setdefault(size, Count()))
        return counts

    def fallback_count(self, fallback: Fallback) -> Count:
        known = fallback.reason in self.fallbacks or len(self.fallbacks) < _MOST_REASONS
        reason = fallback.reason if known else OTHER
        return self.fallbacks.setdefault(reason, (fallback, Count()))[1]

    def method_count(self, method: str) -> Count:
        """The calls that a method has served. Those in `METHODS` are reported from the start."""
        return self.methods.get(method) or self.methods.setdefault(method, Count())

    def rungs(self, dimension: str) -> list[int]:
        """This dimension's rungs, in the buckets that have been used."""
        pairs = (pair for row in self.rows.copy().values() for pair in row.rungs)
        return sorted({rung for name, rung in pairs if name == dimension and rung})

    def histograms(self) -> dict[str, dict[int, int]]:
        return {
            name: {
                size: count.value for size, count in sorted(counts.copy().items()) if count.value
            }
            for name, counts in self.sizes.copy().items()
        }

    def totals(self) -> dict[str, float]:
        """The counts that only grow."""
        rows = self.rows.copy().values()
        return {
            "hits": sum(row.hits for row in rows),
            "misses": sum(row.misses for row in rows),
            "compiles": sum(row.compiles for row in rows),
            "useful_elements": sum(row.useful_elements for row in rows),
            "padded_elements": sum(row.padded_elements for row in rows),
            "fallbacks": sum(count.value for _, count in self.fallbacks.copy().values()),
            "compile_seconds": self.compile_seconds,
            "traces": self.traces,
            "evictions": self.evictions,
        }

    def compiled(self, bucket: Rungs | str, seconds: float) -> None:
        self.row(bucket).compiles += 1
        self.compile_seconds += seconds
        if is_warming_up():
            self.warm_up_seconds += seconds
            self.overlap_seconds += overlap.in_warm_up.add(seconds)
        self.compiles_by_duration[bisect.bisect_left(COMPILE_SECONDS_EDGES, seconds)] += 1


_tallies: weakref.WeakValueDictionary[str, Tally] = weakref.WeakValueDictionary()
_retired = Tally("", lambda: Occupancy(0, 0, 0, 0, 0)).totals()
_lock = threading.Lock()


def hold_during_forks(lock: "threading.Lock | threading.RLock") -> None:
    """A forked child has no other threads, so nothing would release a lock that one had held."""
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)


hold_during_forks(_lock)


def new_tally(name: str, occupancy: Callable[[], Occupancy]) -> Tally:
    """A tally that is reported for as long as it lives, under a name that no other has."""
    tally = Tally("", occupancy, given_name=name, retired=_retired)
    name = name if name.strip() else _UNNAMED
    candidates = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(2)))
    with _lock:
        tally.name = next(each for each in candidates if each not in _tallies)
        _tallies[tally.name] = tally
    return tally


def tallies() -> list[Tally]:
    with _lock:
        return list(_tallies.values())


def process_totals() -> dict[str, float]:
    """The sum of `Tally.totals` over every function that there has been."""
    alive = tallies()  # held, so that none is retired meanwhile and counted twice
    parts = [_retired.copy(), *(tally.totals() for tally in alive)]
    return {key: sum(part[key] for part in parts) for key in parts[0]}
