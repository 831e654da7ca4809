"""The state of every bucketed function in the process, as data for JSON."""

import bisect
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._sizes.fitting import fit_buckets
from .. import compiles
from ..stats import snapshot
from ..tally import Tally, tallies

# Enough to make a size a rung, and too little to move the others.
_TRACE_OF_A_CALL: Any = 1e-6


def report() -> dict[str, Any]:
    functions = [tally for tally in tallies() if tally.rows]
    caches = {tally.occupancy().identity: tally.occupancy() for tally in functions}
    return {
        "functions": [*map(_function, functions)],
        "caches": [*map(dataclasses.asdict, caches.values())],
        "unbucketed": dict((+compiles.unbucketed.copy()).most_common()),
        "unbucketed_seconds_ago": compiles.last_unbucketed
        and time.time() - compiles.last_unbucketed,
    }


def _function(tally: Tally) -> dict[str, Any]:
    stats = snapshot(tally)
    ended, bucket = tally.last_compile or (None, None)
    return {
        **vars(stats),
        "waste": stats.waste,
        "buckets": [{**vars(row), "waste": row.waste} for row in stats.buckets],
        "sizes": {
            name: _dimension(histogram, tally.rungs(name))
            for name, histogram in stats.sizes.items()
        },
        "fallback_reasons": [
            {**vars(fallback), "calls": count.value}
            for fallback, count in tally.fallbacks.copy().values()
        ],
        "cache": tally.occupancy().identity,
        "executables": tally.executables,
        "disk_hits": tally.disk_hits,
        "last_compile": ended
        and {
            "seconds_ago": time.time() - ended,
            "bucket": bucket,
            "is_warm_up": ended <= tally.warmed_at,
        },
    }


def _dimension(histogram: Mapping[int, int], rungs: Sequence[int]) -> dict[str, Any]:
    pairs = tuple(histogram.items())
    return {"observed": pairs, "rungs": rungs, "suggested": _suggestion(pairs, tuple(rungs))}


@functools.lru_cache(maxsize=64)
def _suggestion(pairs: tuple[tuple[int, int], ...], rungs: tuple[int, ...]) -> Any:
    found = suggest(dict(pairs), rungs, len(rungs))
    return found and vars(found)


@dataclasses.dataclass(frozen=True)
class Suggestion:
    rungs: list[int]
    saving: float
    """The share of today's cost that these rungs would save."""


def suggest(
    histogram: Mapping[int, int],
    rungs: Sequence[int],
    count: int,
    cost: Callable[[int], float] = float,
) -> Suggestion | None:
    """The best `count` rungs that reach as far as today's, so that no size stops fitting."""
    served = {size: calls for size, calls in histogram.items() if rungs and 0 < size <= rungs[-1]}
    if not served:
        return None
    best = fit_buckets({rungs[-1]: _TRACE_OF_A_CALL, **served}, count, cost)

    def total(ladder: Sequence[int]) -> float:
        return sum(n * cost(ladder[bisect.bisect_left(ladder, size)]) for size, n in served.items())

    return Suggestion(best, 1 - total(best) / total(rungs))
