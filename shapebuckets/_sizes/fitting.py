"""`sb.fit_buckets`: the best ladder for observed sizes."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .ladders import positive


def fit_buckets(
    sizes: Iterable[int] | Mapping[int, int],
    count: int,
    cost: Callable[[int], float] | None = None,
) -> list[int]:
    """The `count` rungs that minimise the total `cost(rung)` of serving `sizes`.

    Args:
        sizes: The size of each call, or the number of calls at each size, as in
            `f.stats().sizes["n"]`. Size 0 needs no rung.
        count: How many rungs. Fewer come back if there are fewer distinct sizes.
        cost: The cost of one call in a bucket, which must not fall as the bucket grows. By
            default the rung itself; for attention try `lambda rung: rung**2`.
    """
    count = positive("fit_buckets: count", count)
    observed = sizes if isinstance(sizes, Mapping) else Counter(map(operator.index, sizes))
    if negative := [item for item in observed.items() if min(item) < 0]:
        raise ValueError(f"fit_buckets: (size, calls) is {negative[0]}; neither may be negative")
    candidates = sorted(int(size) for size, calls in observed.items() if size and calls)
    if not candidates:
        raise ValueError("fit_buckets: there are no sizes above 0 to fit; make some calls first")
    prices = np.array([cost(size) if cost else size for size in candidates], float)
    if not (np.isfinite(prices).all() and (np.diff(prices) >= 0).all()):
        raise ValueError("fit_buckets: cost must be finite, and must not fall as the rung grows")
    served = np.array([0, *itertools.accumulate(observed[size] for size in candidates)], float)

    # best[j] is the least cost of the first j candidates, the last of them being a rung.
    best = np.array([0, *[np.inf] * len(candidates)])
    choices = []
    for _ in range(min(count, len(candidates))):
        best, previous = _with_one_more_rung(best, served, prices)
        choices.append(previous)
    rungs, end = [], len(candidates)
    for previous in reversed(choices):
        rungs.append(candidates[end - 1])
        end = previous[end]
    return rungs[::-1]


def _with_one_more_rung(
    best: np.ndarray, served: np.ndarray, prices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One step of the dynamic program: the new least costs, and the rung before each last rung.

    The best previous rung never falls as the last rung rises. So solving the middle candidate
    splits the range to search for the others.
    """
    better, previous = np.full_like(best, np.inf), np.zeros(len(best), int)
    pending = [(1, len(best) - 1, 0, len(best) - 2)]
    while pending:
        first, last, low, high = pending.pop()
        if first <= last:
            end = (first + last) // 2
            starts = slice(low, min(high, end - 1) + 1)
            totals = best[starts] + (served[end] - served[starts]) * prices[end - 1]
            previous[end], better[end] = low + totals.argmin(), totals.min()
            pending += [(first, end - 1, low, previous[end]), (end + 1, last, previous[end], high)]
    return better, previous
