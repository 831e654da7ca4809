"""What a whole call costs at each rung of one dimension, by the engine's cost model."""

import itertools
from collections import Counter
from typing import TypedDict

import numpy as np

from ..._sizes.ladders import Ladders, PowersOfTwo
from ..tally import Price, Rungs, Tally

# The cost is sampled at these sizes, and taken to be straight between them.
_GRID = Ladders(PowersOfTwo(min=1, steps=4), ())
_MOST_BUCKETS_PRICED = 4


class Curve(TypedDict):
    """In a form that JSON can carry to `tune`."""

    rungs: list[int]
    costs: list[float]
    measure: str


def curve(tally: Tally, dimension: str, smallest: int) -> Curve | None:
    """The other dimensions stay at their commonest rungs. None if no program is left to price."""
    calls: Counter[Rungs] = Counter()
    prices: dict[Rungs, Price] = {}
    for row in sorted(tally.rows.copy().values(), key=lambda row: row.hits + row.misses):
        if row.price and dict(row.rungs).get(dimension) and row.price.at(dict(row.rungs)):
            others = tuple(pair for pair in row.rungs if pair[0] != dimension)
            calls[others] += row.hits + row.misses
            prices[others] = row.price  # the busiest row comes last
    if not (commonest := calls.most_common(_MOST_BUCKETS_PRICED)):
        return None
    used = tally.rungs(dimension)
    grid = (rung for rung in _GRID.rungs(dimension, used[-1]) if rung > smallest)
    rungs = sorted({max(smallest, 1), *used, *grid})
    costs = [
        [prices[others].at({**dict(others), dimension: rung}) or 0 for rung in rungs]
        for others, _ in commonest
    ]
    # After a restart there are sizes to fit, and no calls yet.
    mean = np.average(costs, axis=0, weights=[count or 1 for _, count in commonest])
    rising = [*itertools.accumulate(mean.tolist(), max)]
    return {"rungs": rungs, "costs": rising, "measure": prices[commonest[0][0]].measure}
