"""Fits a ladder to a function's traffic, and writes it as code to paste."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from .._sizes.fitting import fit_buckets
from .._sizes.ladders import Ladder, Listed
from .tally import Tally

WORTHWHILE = 0.03
"""The least share of the work that is worth a compile, or a change to the code."""

# Enough to make a size a rung, and too little to move the others.
_TRACE_OF_A_CALL: Any = 1e-6
# A list has to end somewhere, and sizes are 32-bit.
_SIZE_BITS = 32


@dataclass(frozen=True)
class Suggestion:
    rungs: list[int]
    saving: float
    """The share of today's cost that these rungs would save."""


def suggest(
    histogram: Mapping[int, int],
    rungs: Sequence[int],
    count: int | None = None,
    cost: Callable[[int], float] = float,
    dimensions: int = 1,
) -> Suggestion | None:
    """The best `count` rungs that end where today's do. By default, as many as are worthwhile."""
    served = {size: calls for size, calls in histogram.items() if rungs and 0 < size <= rungs[-1]}
    if not served:
        return None

    def fit(sizes: Mapping[int, int], count: int) -> list[int]:
        return fit_buckets({rungs[-1]: _TRACE_OF_A_CALL, **sizes}, count, cost)

    def total(ladder: Sequence[int]) -> float:
        return sum(n * cost(ladder[bisect.bisect_left(ladder, size)]) for size, n in served.items())

    if count is None:
        # A rung makes a bucket with each rung of the other dimensions, so it must save more
        # there. It must also save a whole call's work, or a few calls would each get their own.
        least = max(WORTHWHILE * dimensions, 1 / sum(served.values()))
        coarse, count, price = _coarsened(served), 1, total(rungs[-1:])
        while (lower := total(fit(coarse, count + 1))) < price * (1 - least):
            count, price = count + 1, lower
        best = min(list(rungs), fit(served, count), key=total)
    else:
        best = fit(served, count)
    return Suggestion(best, 1 - total(best) / total(rungs))


def _coarsened(histogram: Mapping[int, int]) -> dict[int, int]:
    """Each run of nearly equal sizes as its largest, which is much quicker to fit."""
    runs: dict[int, list[int]] = {}
    for size in histogram:
        runs.setdefault(int(math.log(size, 1 + WORTHWHILE)), []).append(size)
    return {max(run): sum(histogram[size] for size in run) for run in runs.values()}


class LadderFacts(TypedDict):
    """What new code must keep of a ladder, in a form that JSON can carry to `tune`."""

    code: str
    listed: list[int]
    max: int | None


def ladder_facts(tally: Tally) -> dict[str, LadderFacts]:
    """By declared dimension. Inferred dimensions share one ladder, which has the name ""."""
    return {name: _facts(tally.ladders[name]) for name in tally.dimensions or [""]}


def _facts(ladder: Ladder) -> LadderFacts:
    listed = list(ladder.rungs) if isinstance(ladder, Listed) else []
    return {"code": str(listed or f"sb.{ladder!r}"), "listed": listed, "max": ladder.max}


def as_code(
    ladders: Mapping[str, LadderFacts],
    used: Mapping[str, Sequence[int]],
    fitted: Mapping[str, Sequence[int]],
) -> str | None:
    """The whole `buckets=` argument, with the `fitted` rungs in place of the `used` ones."""
    if fitted and "" in ladders:
        fitted = {"": sorted({rung for each in {**used, **fitted}.values() for rung in each})}
    if not fitted.keys() & ladders.keys():
        return None
    codes = {
        name: _with_reach(fitted[name], ladder) if name in fitted else ladder["code"]
        for name, ladder in ladders.items()
    }
    # A lone ladder goes to every dimension, declared or not.
    if "" in ladders or len({*used, *ladders}) == 1:
        return f"buckets={next(iter(codes.values()))}"
    return "buckets={" + ", ".join(f'"{name}": {code}' for name, code in codes.items()) + "}"


def _with_reach(rungs: Sequence[int], ladder: LadderFacts) -> str:
    """A list refuses a size past its end, so it goes on as far as `ladder` does."""
    *lower, top = rungs
    if lower and top > 2 * lower[-1]:  # or one size past the traffic would be padded all the way
        rungs = [
            *lower,
            *(2**k for k in range(lower[-1].bit_length(), (top - 1).bit_length())),
            top,
        ]
    end = ladder["max"]
    if end is None:
        doublings = f"*(2**k for k in range({top.bit_length()}, {_SIZE_BITS}))"
        return f"[{', '.join(map(str, rungs))}, {doublings}]"
    further = ladder["listed"] or [*(2**k for k in range((end - 1).bit_length())), end]
    return str([*rungs, *(rung for rung in further if rung > top)])
