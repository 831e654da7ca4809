"""Guards, and the set of sizes that they leave within a bucket."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from .bounds import Interval, Ranges, bounds
from .columns import UNDEFINED, Columns, is_defined
from .expr import Expr, Function, Polynomial, Term, Var, evaluate

# Past this many points, loose interval bounds stand in for trying every size.
_MOST_POINTS = 2**20
_SPELLING = {operator.ge: ">=", operator.eq: "==", operator.ne: "!="}


@dataclass(frozen=True)
class Guard:
    """`relation(expr, 0)`: something that Python learned about the sizes while tracing."""

    expr: Expr
    relation: Callable[[Any, Any], Any]
    source: str = field(default="", compare=False)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(self.relation(evaluate(self.expr, sizes), 0))
        except UNDEFINED:
            return False

    def __str__(self) -> str:
        return f"{self.expr} {_SPELLING[self.relation]} 0"


class Bucket(NamedTuple):
    """The padded length of each dimension."""

    rungs: tuple[tuple[str, int], ...]
    growth: tuple[Guard, ...] = ()
    """Guards that a growing `Padded`'s next size fits the same rung, so it grows in place."""
    capacities: tuple[tuple[str, int], ...] = ()
    """The padded length of each size that no formula bounds, such as `int(0.8 * n)`."""
    is_tight: bool = False
    """Whether it serves only the sizes that equal its rungs, and so needs no masks."""
    pinned: tuple[str, ...] = ()
    """The dimensions that must equal their rungs, though the others need not."""

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The guards that a call's sizes must pass, besides fitting the rungs."""
        exact = {name: (n, n) for name, n in self.rungs if self.is_tight or name in self.pinned}
        return between(exact) or self.growth

    @property
    def lengths(self) -> tuple[tuple[str, int], ...]:
        return self.rungs + self.capacities


def between(ranges: Mapping[str, tuple[int, int]]) -> tuple[Guard, ...]:
    margins = ((Var(name) - low, high - Var(name)) for name, (low, high) in ranges.items())
    return tuple(Guard(cast(Expr, margin), operator.ge) for pair in margins for margin in pair)


def all_hold(guards: Iterable[Guard], sizes: Mapping[str, int]) -> bool:
    return all(guard.holds(sizes) for guard in guards)


class Checklist:
    """A faster `all_hold`, for guards that are checked at every step.

    Most guards compare a size with a constant, so they reduce to ranges and excluded values.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._ranges: dict[str, tuple[float, float]] = {}
        self._excluded: set[tuple[str, int]] = set()
        self._others: list[Guard] = []
        for guard in guards:
            terms = guard.expr.terms if isinstance(guard.expr, Polynomial) else {}
            match [*terms.items()]:
                case [((Var(text=name),), 1 | -1 as sign), ((), constant)] if (
                    guard.relation is operator.ge
                ):
                    low, high = self._ranges.get(name, (-math.inf, math.inf))
                    narrowed = (
                        (max(low, -constant), high) if sign > 0 else (low, min(high, constant))
                    )
                    self._ranges[name] = narrowed
                case [((Var(text=name),), 1 | -1 as sign), ((), constant)] if (
                    guard.relation is operator.ne
                ):
                    self._excluded.add((name, -constant * sign))
                case _:
                    self._others.append(guard)

    def passes(self, sizes: Mapping[str, int]) -> bool:
        for name, (low, high) in self._ranges.items():
            if not low <= sizes[name] <= high:
                return False
        if self._excluded and not self._excluded.isdisjoint(sizes.items()):
            return False
        return not self._others or all_hold(self._others, sizes)


def verdict(relation: Function, interval: Interval) -> bool | None:
    """`relation(x, 0)` if it is the same for every x in the interval."""
    low, high = interval
    if low == high or low > 0 or high < 0 or (low == 0 and relation is operator.ge):
        return bool(relation(low, 0))
    return None


def passing(
    guards: Iterable[Guard], points: Mapping[str, np.ndarray], ranges: Ranges
) -> np.ndarray:
    """Which points pass every guard."""
    passes = np.zeros(len(next(iter(points.values()))), bool)
    passes[_keep(guards, Columns(points, ranges)).rows] = True
    return passes


def _keep(guards: Iterable[Guard], columns: Columns) -> Columns:
    """The rows that pass every guard.

    The guards apply in order, since one may rule out a division by zero or a huge power in a later
    guard.
    """
    for guard in guards:
        values = columns.values(guard.expr)
        passes = is_defined(values)
        passes[passes] = guard.relation(values[passes], 0)
        columns = columns.select(passes)
    return columns


def grid(axes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Every combination, as one column for each name."""
    return dict(zip(axes, map(np.ravel, np.meshgrid(*axes.values(), indexing="ij")), strict=True))


class Region:
    """The sizes within `ranges` that pass every guard."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]], guards: Iterable[Guard]) -> None:
        self.ranges = dict(ranges)
        self._guards = [g for g in guards if not verdict(g.relation, bounds(g.expr, ranges))]
        self._points: dict[frozenset[str], Columns] = {}

    def extent(self, term: Term) -> Interval:
        """The least and the greatest value of an integer expression."""
        if isinstance(term, int):
            return term, term
        names = self._linked(term.variables)
        counts = (high - low + 1 for low, high in map(self.ranges.__getitem__, names))
        if math.prod(counts) > _MOST_POINTS:
            return self._loose_extent(term)
        values = self._enumerate(names).values(term)
        values = values[is_defined(values)]
        return int(values.min()), int(values.max())

    def _linked(self, names: frozenset[str]) -> frozenset[str]:
        """These variables, and those that guards tie to them."""
        wider = names.union(*(g.expr.variables for g in self._guards if g.expr.variables & names))
        return names if wider == names else self._linked(wider)

    def _enumerate(self, names: frozenset[str]) -> Columns:
        if names not in self._points:
            points = grid({n: np.arange(self.ranges[n][0], self.ranges[n][1] + 1) for n in names})
            guards = [guard for guard in self._guards if guard.expr.variables <= names]
            self._points[names] = _keep(guards, Columns(points, self.ranges))
        return self._points[names]

    def _loose_extent(self, term: Expr) -> Interval:
        not_negative: list[Term] = [0]
        not_negative += [g.expr for g in self._guards if g.relation is not operator.ne]
        not_negative += [-g.expr for g in self._guards if g.relation is operator.eq]
        return (
            max(bounds(term - slack, self.ranges)[0] for slack in not_negative),
            min(bounds(term + slack, self.ranges)[1] for slack in not_negative),
        )
