"""Guards, and the set of sizes that they leave within a bucket."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .bounds import Interval, Ranges, bounds, fits
from .expr import Expr, Function, Term, evaluate

# Past this many points, loose interval bounds stand in for trying every size.
_MOST_POINTS = 2**20
_VECTORISED: dict[Function, Function] = {
    min: np.minimum,
    max: np.maximum,
    operator.floordiv: operator.floordiv,
    operator.mod: operator.mod,
}
_SPELLING = {operator.ge: ">=", operator.eq: "==", operator.ne: "!="}


@dataclass(frozen=True)
class Guard:
    """`relation(expr, 0)`: something that Python learned about the sizes while tracing."""

    expr: Expr
    relation: Callable[[Any, Any], Any]
    source: str = field(default="", compare=False)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return bool(self.relation(evaluate(self.expr, sizes), 0))

    def __str__(self) -> str:
        return f"{self.expr} {_SPELLING[self.relation]} 0"


def all_hold(guards: Iterable[Guard], sizes: Mapping[str, int]) -> bool:
    return all(guard.holds(sizes) for guard in guards)


def verdict(relation: Function, interval: Interval) -> bool | None:
    """`relation(x, 0)` if it is the same for every x in the interval."""
    low, high = interval
    if low == high or low > 0 or high < 0 or (low == 0 and relation is operator.ge):
        return bool(relation(low, 0))
    return None


def satisfying(guard: Guard, points: Mapping[str, np.ndarray], ranges: Ranges) -> np.ndarray:
    """`guard.holds` for many sizes at once."""
    return np.asarray(guard.relation(_values(guard.expr, points, ranges), 0), bool)


def _values(expr: Expr, points: Mapping[str, np.ndarray], ranges: Ranges) -> Any:
    if fits(expr, ranges, bits=64):
        return evaluate(expr, points, _VECTORISED.__getitem__)
    python_ints = {name: column.astype(object) for name, column in points.items()}
    return np.frompyfunc(
        lambda *sizes: evaluate(expr, dict(zip(python_ints, sizes, strict=True))), len(points), 1
    )(*python_ints.values())


class Region:
    """The sizes within `ranges` that pass every guard."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]], guards: Iterable[Guard]) -> None:
        self.ranges = dict(ranges)
        self._guards = [g for g in guards if not verdict(g.relation, bounds(g.expr, ranges))]
        self._points: dict[frozenset[str], dict[str, np.ndarray]] = {}

    def extent(self, term: Term) -> Interval:
        """The least and the greatest value of an integer expression."""
        if isinstance(term, int):
            return term, term
        names = self._linked(term.variables)
        counts = (high - low + 1 for low, high in map(self.ranges.__getitem__, names))
        if math.prod(counts) > _MOST_POINTS:
            return self._loose_extent(term)
        values = _values(term, self._enumerate(names), self.ranges)
        return int(values.min()), int(values.max())

    def _linked(self, names: frozenset[str]) -> frozenset[str]:
        wider = names.union(*(g.expr.variables for g in self._guards if g.expr.variables & names))
        return names if wider == names else self._linked(wider)

    def _enumerate(self, names: frozenset[str]) -> dict[str, np.ndarray]:
        if names not in self._points:
            axes = [np.arange(self.ranges[name][0], self.ranges[name][1] + 1) for name in names]
            points = dict(zip(names, map(np.ravel, np.meshgrid(*axes)), strict=True))
            for guard in self._guards:  # in order: one may rule out another's division by zero
                if guard.expr.variables <= names:
                    keep = satisfying(guard, points, self.ranges)
                    points = {name: column[keep] for name, column in points.items()}
            self._points[names] = points
        return self._points[names]

    def _loose_extent(self, term: Expr) -> Interval:
        not_negative: list[Term] = [0]
        not_negative += [g.expr for g in self._guards if g.relation is not operator.ne]
        not_negative += [-g.expr for g in self._guards if g.relation is operator.eq]
        return (
            max(bounds(term - slack, self.ranges)[0] for slack in not_negative),
            min(bounds(term + slack, self.ranges)[1] for slack in not_negative),
        )
