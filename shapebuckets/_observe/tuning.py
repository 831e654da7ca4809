"""Fits a ladder to a function's traffic, and writes it as code to paste."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from .._sizes.fitting import fit_buckets
from .._sizes.ladders import DEFAULT, Ladder, Listed
from .tally import Tally

WORTHWHILE = 0.03
"""The least share of the work that is worth a compile, or a change to the code."""

# A tiny number of calls: enough to make a size a rung, and too few to move the other rungs.
_TINY_WEIGHT: Any = 1e-6
# A list has to end somewhere, and sizes are 32-bit.
_SIZE_BITS = 32


@dataclass(frozen=True)
class Suggestion:
    rungs: list[int]
    saving: float
    """The share of today's cost that these rungs would save."""


class LadderFacts(TypedDict):
    """What new code must keep of a ladder, in a form that JSON can carry to `tune`."""

    code: str
    listed: list[int]
    max: int | None


def is_kept(ladders: Mapping[str, LadderFacts], name: str) -> bool:
    """Whether a list would lose what the user chose: an alignment, or rungs that follow traffic."""
    ladder = ladders.get(name) or ladders.get("")
    return bool(ladder and ladder["code"].startswith(("sb.Multiples", "sb.Adaptive")))


def suggest(
    histogram: Mapping[int, int],
    rungs: Sequence[int],
    count: int | None = None,
    cost: Callable[[int], float] = float,
    dimensions: int = 1,
) -> Suggestion | None:
    """Powers of two up to today's last rung, and the best `count` rungs between them.

    By default there are as many as are worthwhile. Traffic changes, and the powers of two bound
    the padding of a size that has not been seen yet.
    """
    served = {size: calls for size, calls in histogram.items() if rungs and 0 < size <= rungs[-1]}
    if not served:
        return None

    def total(ladder: Sequence[int]) -> float:
        return _total(served, ladder, cost)

    base = _with_powers_of_two(rungs[-1:])
    # A new rung adds a bucket for each rung of the other dimensions, so with more dimensions it
    # must save more. It must also save a whole call's work, or with few calls each call would get
    # its own rung.
    least = max(WORTHWHILE * dimensions, 1 / sum(served.values())) if count is None else 0
    best = base
    for finer in itertools.islice(_finer(served, base, cost), count):
        if total(finer) >= total(best) * (1 - least):
            break
        best = finer
    if count is None:
        best = min(_with_powers_of_two(rungs), best, key=total)
    return Suggestion(best, 1 - total(best) / total(rungs))


def _finer(
    histogram: Mapping[int, int], base: Sequence[int], cost: Callable[[int], float]
) -> Iterator[list[int]]:
    """The best ladders with the rungs of `base` and one more, two more, and so on.

    Each interval between the rungs of `base` is fitted separately. The next rung goes to the
    interval that gains most from it.
    """
    stretches: dict[int, dict[int, int]] = {}
    for size, calls in histogram.items():
        stretches.setdefault(base[bisect.bisect_left(base, size)], {})[size] = calls
    fitted = {top: [top] for top in base}

    def offer(top: int) -> tuple[float, list[int]]:
        sizes, now = stretches[top], fitted[top]
        finer = fit_buckets({top: _TINY_WEIGHT, **sizes}, len(now) + 1, cost)
        return _total(sizes, now, cost) - _total(sizes, finer, cost), finer

    offers = {top: offer(top) for top in stretches}
    while True:
        top = max(offers, key=offers.__getitem__)
        fitted[top] = offers[top][1]
        yield [*itertools.chain(*fitted.values())]
        offers[top] = offer(top)


def _total(
    histogram: Mapping[int, int], ladder: Sequence[int], cost: Callable[[int], float]
) -> float:
    return sum(n * cost(ladder[bisect.bisect_left(ladder, size)]) for size, n in histogram.items())


def _with_powers_of_two(rungs: Iterable[int]) -> list[int]:
    """These rungs, and those of the default ladder that are below the last."""
    top = max(rungs := {*rungs})
    doublings = (DEFAULT.min << k for k in range(_SIZE_BITS))
    return sorted(rungs | {rung for rung in doublings if rung < top})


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
    fitted = {name: rungs for name, rungs in fitted.items() if not is_kept(ladders, name)}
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
    """The rungs as code, extended as far as `ladder` goes, since a list refuses larger sizes."""
    top, end = rungs[-1], ladder["max"]
    if end is None:
        doublings = f"*(2**k for k in range({top.bit_length()}, {_SIZE_BITS}))"
        return f"[{', '.join(map(str, _with_powers_of_two(rungs)))}, {doublings}]"
    further = (rung for rung in [*ladder["listed"], end] if rung > top)
    return str(_with_powers_of_two([*rungs, *further]))
