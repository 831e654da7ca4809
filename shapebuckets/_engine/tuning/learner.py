"""`Adaptive`: proposes rungs, and hot sizes, where more time is lost than a compile takes."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..._observe.tally import Rungs, Tally
from ..._sizes.ladders import Ladders
from ..._sizes.region import grid, passing
from ..routing.route import Route
from . import tiers

# Timing a call means waiting for it, so most go untimed.
_CALLS_PER_TIMING = 8
# A rung that would save less of the running time is not worth its place in the budget.
_LEAST_SHARE_SAVED = 0.001
_MOST_SHAPES = 4096


@dataclasses.dataclass(frozen=True)
class Proposal:
    gain: float
    """Seconds that the rung would have saved so far, for each executable that it needs."""
    name: str
    rung: int
    routes: list[Route]


class Learner:
    """Times calls, and works out which new rung would pay most. The `Tuner` adds it.

    The time that padding has wasted is its allowance for compiles, so learning can at most double
    what padding costs.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._seconds: dict[tuple[str, int], float] = {}
        """The quickest call seen at each rung of each dimension."""
        self._calls: dict[tuple[int, Rungs, tuple[int, ...]], int] = {}
        """The calls outside batches, by their variant's serial number, bucket and sizes."""
        self._untimed_calls = 0
        self._unreviewed_seconds = self._allowance = self._all_seconds = 0.0

    def timed(
        self, run: Callable[..., Any], examples: Sequence[Route], route: Route, args: Sequence[Any]
    ) -> Any:
        if route.batch is None and not route.bucket.is_tight:
            shape = route.variant.serial, route.bucket.rungs, (*route.sizes.values(),)
            self._calls[shape] = self._calls.get(shape, 0) + 1
            if len(self._calls) > _MOST_SHAPES:  # halve all counts; a hot shape soon recovers
                self._calls = {key: n // 2 for key, n in self._calls.copy().items() if n > 1}
        self._untimed_calls += len(examples)
        if self._untimed_calls < _CALLS_PER_TIMING:
            return run(*args)
        calls, self._untimed_calls = self._untimed_calls, 0
        start = time.perf_counter()
        result = jax.block_until_ready(run(*args))
        seconds = (time.perf_counter() - start) / len(examples)
        for key in route.rungs:
            self._seconds[key] = min(self._seconds.get(key, seconds), seconds)
        self._unreviewed_seconds += seconds * calls
        quickest = self._quickest(route) * calls
        self._all_seconds += quickest
        self._allowance += quickest * statistics.fmean(map(tiers.padding, examples))
        return result

    def review_is_due(self) -> bool:
        """Whether calls have run for as long as a compile takes since the last review.

        Padding wastes only part of that time, so no new rung can pay any sooner.
        """
        is_due = not self._untimed_calls and self._unreviewed_seconds >= self._compile_seconds()
        if is_due:
            self._unreviewed_seconds = 0.0
        return is_due

    def bucket_count(
        self, ladders: Ladders, in_use: Iterable[Mapping[str, int]], more: str | None = None
    ) -> int:
        """The buckets that all sizes so far span, with one more rung in the dimension `more`."""
        seen = {name: set(counts) for name, counts in self._tally.histograms().items()}
        for sizes in in_use:
            for name, size in sizes.items():
                seen.setdefault(name, set()).add(size)
        return math.prod(
            len({ladders.rung(name, size) for size in sizes}) + (name == more)
            for name, sizes in seen.items()
        )

    def propose(
        self, ladders: Ladders, compiled: Sequence[Route], budget: int, free: int
    ) -> Proposal | None:
        """The best new rung that needs at most `free` executables, if the allowance covers it."""
        fitting = (p for p in self._proposals(ladders, compiled, budget) if len(p.routes) <= free)
        best = max(fitting, key=lambda p: p.gain, default=None)
        if best is None or (cost := self._compile_seconds() * len(best.routes)) > self._allowance:
            return None
        self._allowance -= cost
        return best

    def hot(self, ladders: Ladders, compiled: Sequence[Route]) -> list[Route]:
        """The calls that deserve an executable of their own, those that lose most first."""
        buckets = {(each.variant.serial, each.rungs): each for each in compiled if not each.batch}
        losses, least = {}, _LEAST_SHARE_SAVED * self._all_seconds
        for (serial, rungs, sizes), calls in self._calls.copy().items():
            bucket = buckets.get((serial, rungs))
            if bucket and calls * (seconds := self._quickest(bucket)) > least:
                named = dict(zip(bucket.sizes, sizes, strict=True))
                route = dataclasses.replace(bucket, sizes=named)
                lost = calls * tiers.loss_per_call(route, seconds)
                is_current = route.signature.rungs(ladders, named) == rungs
                if is_current and lost > least and tiers.is_hot(lost, self._compile_seconds()):
                    losses[route] = lost
        return sorted(losses, key=losses.__getitem__, reverse=True)

    def start_again(self, route: Route) -> None:
        """Reset a promoted size's count. If its executable is evicted, it must get hot again."""
        self._calls.pop((route.variant.serial, route.rungs, (*route.sizes.values(),)), None)

    def _quickest(self, route: Route) -> float:
        return min((self._seconds.get(key, 0.0) for key in route.rungs), default=0.0)

    def _compile_seconds(self) -> float:
        return self._tally.compile_seconds / max(self._tally.compiles_by_duration.total(), 1)

    def _proposals(
        self, ladders: Ladders, compiled: Sequence[Route], budget: int
    ) -> Iterator[Proposal]:
        growing = {n for route in compiled for g in route.bucket.growth for n in g.expr.variables}
        for name, counts in self._tally.histograms().items():
            needed = self.bucket_count(ladders, (route.sizes for route in compiled), more=name)
            if not ladders.adapts(name) or name in growing or needed > budget:
                continue
            sizes, calls = np.array(list(counts)), np.array(list(counts.values()))
            rungs = np.array([ladders.rung(name, size) for size in counts])
            seconds = {rung: self._seconds.get((name, rung), 0.0) for rung in rungs.tolist()}
            least = _LEAST_SHARE_SAVED * (calls @ [*map(seconds.get, rungs)])
            for old in seconds.keys() - {0}:
                below = sizes[rungs == old]
                share = np.cumsum(calls[rungs == old]) * (1 - below / old)
                if (saved := float(share.max()) * seconds[old]) > least:
                    new = int(below[share.argmax()])
                    routes = [*_lowered(compiled, name, old, new)]
                    yield Proposal(saved / max(len(routes), 1), name, new, routes)


def _lowered(compiled: Sequence[Route], name: str, old: int, new: int) -> Iterator[Route]:
    """For each executable at the rung `old`, the one that would serve its calls at `new`."""
    for route in compiled:
        if route.sizes.get(name) == old:
            rungs = {**route.sizes, name: route.signature.divisible(name, new)}
            guards = [g for g in route.variant.guards if g.expr.variables == {name}]
            if passing(guards, grid({name: np.arange(1, new + 1)}), {name: (1, new)}).any():
                bucket = route.bucket._replace(rungs=tuple(rungs.items()))
                yield dataclasses.replace(route, sizes=rungs, bucket=bucket)
