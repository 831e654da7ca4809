"""Fits a ladder to a function's traffic, and writes it as code to paste."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict

from .._sizes.fitting import fit_buckets
from .._sizes.ladders import DEFAULT, Ladder, Listed, Multiples
from .tally import Tally

WORTHWHILE = 0.03
"""The least share of a function's cost that is worth a compile, or a change to the code."""

Cost: TypeAlias = Callable[[int], float]
"""What a whole call costs at one rung of a dimension."""

_MOSTLY = 0.5
# A rung for fewer calls than either of these would fit an outlier, which may never come again.
_FEWEST_CALLS, _LEAST_SHARE_OF_CALLS = 3, 0.01
# A tiny number of calls: enough to make a size a rung, and too few to move the other rungs.
_TINY_WEIGHT: Any = 1e-6
# A list has to end somewhere, and sizes are 32-bit.
_SIZE_BITS = 32
_LAST_RUNG = 2 ** (_SIZE_BITS - 1)
_LONGEST_SPELLED_RUN = 8


@dataclass(frozen=True)
class Suggestion:
    rungs: list[int]
    saving: float
    """The share of today's cost that these rungs would save."""
    padding: float = 0.0
    """The share of the dimension's padded length that would still be padding."""
    is_coarse: bool = False
    """Whether today's rungs are, on average, over twice as long as powers of two would be."""
    step: int | None = None
    """The new step of an `sb.Multiples`."""

    def is_worthwhile(self, waste: float) -> bool:
        """`waste` is the function's. A ladder that is plainly wrong is worth a change anyway."""
        return self.saving >= WORTHWHILE or (self.is_coarse and waste > _MOSTLY)


class LadderFacts(TypedDict):
    """What new code must keep of a ladder, in a form that JSON can carry to `tune`."""

    code: str
    listed: list[int]
    step: int | None
    max: int | None


def is_kept(ladder: LadderFacts) -> bool:
    """Whether the ladder follows the traffic by itself."""
    return ladder["code"].startswith("sb.Adaptive")


def suggest(
    histogram: Mapping[int, int],
    rungs: Sequence[int],
    count: int | None = None,
    cost: Cost = float,
    dimensions: int = 1,
    step: int | None = None,
) -> Suggestion | None:
    """Powers of two up to today's last rung, and the best `count` rungs between them.

    By default there are as many as are worthwhile. Traffic changes, and the powers of two bound
    the padding of a size that has not been seen yet. An `sb.Multiples`, which has a `step`, gets a
    smaller step instead.
    """
    served = {size: calls for size, calls in histogram.items() if rungs and 0 < size <= rungs[-1]}
    if not served:
        return None
    base = _with_powers_of_two(rungs[-1:])
    # A new rung adds a bucket for each rung of the other dimensions, so with more dimensions it
    # must save more.
    least = WORTHWHILE * dimensions
    if step:
        step = _best_step(served, step, cost, least)
        best = _multiples(served, step, rungs[-1])
    elif count:
        best = _refined(served, base, cost, 0, 0, count)
    else:
        fewest = max(_FEWEST_CALLS, _LEAST_SHARE_OF_CALLS * sum(served.values()))
        ladders = _with_powers_of_two(rungs), _refined(served, base, cost, least, fewest)
        best = min(ladders, key=lambda ladder: _total(served, ladder, cost))
    saving = 1 - _total(served, best, cost) / _total(served, rungs, cost)
    padding = 1 - sum(size * n for size, n in served.items()) / _total(served, best, float)
    return Suggestion(best, saving, padding, _is_coarse(served, rungs), step)


def _best_step(histogram: Mapping[int, int], step: int, cost: Cost, least: float) -> int:
    """Halve the step for as long as each added bucket saves a share `least` of the cost."""
    sizes = sorted(histogram)
    below = [*itertools.accumulate(histogram[size] for size in sizes)]
    usual = sizes[bisect.bisect_left(below, (1 - _LEAST_SHARE_OF_CALLS) * below[-1])]

    def score(step: int) -> float:
        total = _total(histogram, _multiples(histogram, step), cost)
        return math.log(total) + math.ceil(usual / step) * math.log1p(least)

    halves = (step >> k for k in range(1, step.bit_length()))
    steps = [step, *(each for each in halves if each >= DEFAULT.min)]
    fine = [each for each in steps if not _is_coarse(histogram, _multiples(histogram, each))]
    return min(fine or steps, key=score)


def _is_coarse(histogram: Mapping[int, int], rungs: Sequence[int]) -> bool:
    doublings = _with_powers_of_two(rungs[-1:])
    return _total(histogram, rungs, float) > 2 * _total(histogram, doublings, float)


def _multiples(sizes: Iterable[int], step: int, most: int | None = None) -> list[int]:
    return sorted({*map(Multiples(step, most).rung, sizes)})


def _refined(
    histogram: Mapping[int, int],
    base: Sequence[int],
    cost: Cost,
    least: float,
    fewest_calls: float,
    count: int | None = None,
) -> list[int]:
    """`base`, with up to `count` more rungs, each saving a share `least` and serving some calls.

    Each interval between the rungs of `base` is fitted separately. The next rung goes to the
    interval that gains most from it.
    """
    stretches: dict[int, dict[int, int]] = {}
    for size, calls in histogram.items():
        stretches.setdefault(base[bisect.bisect_left(base, size)], {})[size] = calls
    fitted, total = {top: [top] for top in base}, _total(histogram, base, cost)

    def offer(top: int) -> tuple[float, list[int]]:
        sizes, now = stretches[top], fitted[top]
        finer = fit_buckets({top: _TINY_WEIGHT, **sizes}, len(now) + 1, cost)
        calls: Counter[int] = Counter()
        for size, n in sizes.items():
            calls[finer[bisect.bisect_left(finer, size)]] += n
        if any(calls[rung] < fewest_calls for rung in finer[:-1]):
            return 0, now
        return _total(sizes, now, cost) - _total(sizes, finer, cost), finer

    offers = {top: offer(top) for top in stretches}
    for _ in itertools.islice(itertools.count(), count):
        top = max(offers, key=offers.__getitem__)
        gain, finer = offers[top]
        if gain <= least * total:
            break
        fitted[top], total = finer, total - gain
        offers[top] = offer(top)
    return [*itertools.chain(*fitted.values())]


def _total(histogram: Mapping[int, int], ladder: Sequence[int], cost: Cost) -> float:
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
    code = _spelled(listed) if listed else f"sb.{ladder!r}"
    step = ladder.step if isinstance(ladder, Multiples) else None
    return {"code": code, "listed": listed, "step": step, "max": ladder.max}


def as_code(
    ladders: Mapping[str, LadderFacts],
    used: Mapping[str, Sequence[int]],
    fitted: Mapping[str, Suggestion],
) -> str | None:
    """The whole `buckets=` argument, with the `fitted` rungs in place of the `used` ones."""
    if fitted and "" in ladders:
        every = {**used, **{name: fit.rungs for name, fit in fitted.items()}}
        finest = min(fitted.values(), key=lambda fit: fit.step or 0)
        fitted = {"": replace(finest, rungs=sorted({*itertools.chain(*every.values())}))}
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


def _with_reach(fit: Suggestion, ladder: LadderFacts) -> str:
    """A fit as code, extended as far as `ladder` goes, since a list refuses larger sizes."""
    end = ladder["max"]
    if fit.step:
        return f"sb.Multiples({fit.step}, max={end})" if end else f"sb.Multiples({fit.step})"
    further = (rung for rung in [*ladder["listed"], end or _LAST_RUNG] if rung > fit.rungs[-1])
    return _spelled(_with_powers_of_two([*fit.rungs, *further]))


def _spelled(rungs: Sequence[int]) -> str:
    """A list as code, with each long run of powers of two written as a range."""
    parts: list[str] = []
    # In such a run, a rung's exponent less its position stays the same.
    runs = itertools.groupby(
        enumerate(rungs), lambda at: at[1].bit_length() - at[0] if at[1].bit_count() == 1 else None
    )
    for key, group in runs:
        run = [rung for _, rung in group]
        if key is None or len(run) <= _LONGEST_SPELLED_RUN:
            parts += map(str, run)
        else:
            parts.append(
                f"*(2**k for k in range({run[0].bit_length() - 1}, {run[-1].bit_length()}))"
            )
    return f"[{', '.join(parts)}]"
