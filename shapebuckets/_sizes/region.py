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
        value = _value_if_defined(self.expr, sizes)
        return value is not None and bool(self.relation(value, 0))

    def __str__(self) -> str:
        return f"{self.expr} {_SPELLING[self.relation]} 0"


@dataclass(frozen=True)
class Bucket:
    """The padded length of each dimension."""

    rungs: tuple[tuple[str, int], ...]
    growth: tuple[Guard, ...] = ()
    """For a growing `Padded`: its next size fits the same rung, so it can grow in place."""


def all_hold(guards: Iterable[Guard], sizes: Mapping[str, int]) -> bool:
    return all(guard.holds(sizes) for guard in guards)


def verdict(relation: Function, interval: Interval) -> bool | None:
    """`relation(x, 0)` if it is the same for every x in the interval."""
    low, high = interval
    if low == high or low > 0 or high < 0 or (low == 0 and relation is operator.ge):
        return bool(relation(low, 0))
    return None


def passing(
    guards: Iterable[Guard], points: Mapping[str, np.ndarray], ranges: Ranges
) -> np.ndarray:
    """Which points pass every guard. Earlier guards may rule out a later one's division by zero."""
    alive = np.ones(len(next(iter(points.values()))), bool)
    for guard in guards:
        values = _values(guard.expr, {name: each[alive] for name, each in points.items()}, ranges)
        defined = _is_defined(values)
        defined[defined] = guard.relation(values[defined], 0)
        alive[alive] = defined
    return alive


def grid(axes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Every combination, as one column for each name."""
    return dict(zip(axes, map(np.ravel, np.meshgrid(*axes.values(), indexing="ij")), strict=True))


def _values(expr: Expr, points: Mapping[str, np.ndarray], ranges: Ranges) -> Any:
    if fits(expr, ranges, bits=64):
        return evaluate(expr, points, _VECTORISED.__getitem__)
    python_ints = {name: column.astype(object) for name, column in points.items()}

    def value(*sizes: int) -> Any:
        return _value_if_defined(expr, dict(zip(python_ints, sizes, strict=True)))

    with np.errstate(all="ignore"):
        return np.frompyfunc(value, len(points), 1)(*python_ints.values())


def _value_if_defined(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """None where Python raises, as for `1 << (n - 3)` at 2: no trace is true for such sizes."""
    try:
        return evaluate(expr, sizes)
    except (ArithmeticError, ValueError):
        return None


def _is_defined(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return np.ones(values.shape, bool)
    return np.array([value is not None for value in values], bool)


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
        values = values[_is_defined(values)]
        return int(values.min()), int(values.max())

    def _linked(self, names: frozenset[str]) -> frozenset[str]:
        wider = names.union(*(g.expr.variables for g in self._guards if g.expr.variables & names))
        return names if wider == names else self._linked(wider)

    def _enumerate(self, names: frozenset[str]) -> dict[str, np.ndarray]:
        if names not in self._points:
            points = grid({n: np.arange(self.ranges[n][0], self.ranges[n][1] + 1) for n in names})
            guards = [guard for guard in self._guards if guard.expr.variables <= names]
            alive = passing(guards, points, self.ranges)
            self._points[names] = {name: column[alive] for name, column in points.items()}
        return self._points[names]

    def _loose_extent(self, term: Expr) -> Interval:
        not_negative: list[Term] = [0]
        not_negative += [g.expr for g in self._guards if g.relation is not operator.ne]
        not_negative += [-g.expr for g in self._guards if g.relation is operator.eq]
        return (
            max(bounds(term - slack, self.ranges)[0] for slack in not_negative),
            min(bounds(term + slack, self.ranges)[1] for slack in not_negative),
        )
