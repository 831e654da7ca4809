"""Evaluates expressions at many sizes at once, with exactly the results that Python gives."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .bounds import Ranges, fits
from .expr import Apply, Expr, Function, evaluate, terms

UNDEFINED = (ArithmeticError, ValueError)
"""What Python raises where an expression has no value, as `1 << (n - 3)` does at 2."""

_VECTORISED: dict[Function, Function] = {
    min: np.minimum,
    max: np.maximum,
    operator.floordiv: operator.floordiv,
    operator.mod: operator.mod,
}
_INT64_LIMIT = 2**63


class Columns:
    """A table with a row for each combination of sizes, and a column for each expression so far.

    A column is int64 if it can be. Otherwise it holds Python's own numbers, and None where there is
    no value. Such a column is slow to compute, so a part such as `0.8 * n` is computed only once.
    """

    def __init__(self, columns: Mapping[str, np.ndarray], ranges: Ranges) -> None:
        self._columns = dict(columns)
        self._ranges = ranges
        self.rows = np.arange(len(next(iter(columns.values()))))
        """The position that each row had before any selection."""

    def select(self, keep: np.ndarray) -> "Columns":
        if keep.all():
            return self
        selected = Columns({text: each[keep] for text, each in self._columns.items()}, self._ranges)
        selected.rows = self.rows[keep]
        return selected

    def values(self, expr: Expr) -> np.ndarray:
        if expr.text in self._columns:
            return self._columns[expr.text]
        if fits(expr, self._ranges, bits=64):
            # A data-dependent divisor may be 0, but only in a run whose results are thrown away.
            with np.errstate(divide="ignore"):
                return np.asarray(evaluate(expr, self._columns, _VECTORISED.__getitem__))
        if not isinstance(expr, Apply):
            return self._polynomial(expr)
        args = [self.values(arg) if isinstance(arg, Expr) else arg for arg in expr.args]
        self._columns[expr.text] = _call(expr.function, args)
        return self._columns[expr.text]

    def _polynomial(self, expr: Expr) -> np.ndarray:
        atoms = {atom.text: self.values(atom) for monomial in terms(expr) for atom in monomial}
        largest = sum(
            abs(coefficient) * math.prod(_magnitude(atoms[atom.text]) for atom in monomial)
            for monomial, coefficient in terms(expr).items()
        )
        if largest < _INT64_LIMIT:
            return np.asarray(evaluate(expr, atoms))
        defined = np.logical_and.reduce([*map(is_defined, atoms.values())])
        values = np.full(len(defined), None)
        values[defined] = evaluate(expr, {t: a[defined].astype(object) for t, a in atoms.items()})
        return _as_int64_if_possible(values)


def is_defined(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return np.ones(values.shape, bool)
    return np.fromiter(map(operator.is_not, values, itertools.repeat(None)), bool, len(values))


def _call(function: Function, args: Sequence[Any]) -> np.ndarray:
    """`function` for each row. An argument is a column or a constant."""
    is_int64 = function in _VECTORISED and all(_magnitude(arg) < _INT64_LIMIT for arg in args)
    if is_int64 and (function in (min, max) or np.all(args[1])):  # only Python raises for `// 0`
        return np.asarray(_VECTORISED[function](*args))

    def if_defined(*row: Any) -> Any:
        try:
            return None if any(value is None for value in row) else function(*row)
        except UNDEFINED:
            return None

    columns = [arg for arg in args if type(arg) is np.ndarray]
    lists = [arg.tolist() if type(arg) is np.ndarray else itertools.repeat(arg) for arg in args]
    with np.errstate(all="ignore"):
        try:
            is_total = all(is_defined(column).all() for column in columns)
            results = [*map(function if is_total else if_defined, *lists)]
        except UNDEFINED:
            results = [*map(if_defined, *lists)]
    return _as_int64_if_possible(np.fromiter(results, object, len(results)))


def _magnitude(value: Any) -> int:
    """A bound on an int or an int64 column, of at least 1. Anything else counts as too large."""
    if type(value) is np.ndarray and value.dtype == np.int64:
        return max(-int(value.min(initial=0)), int(value.max(initial=1)))
    return max(abs(value), 1) if type(value) is int else _INT64_LIMIT


def _as_int64_if_possible(values: np.ndarray) -> np.ndarray:
    try:
        return values.astype(np.int64) if set(map(type, values)) <= {int} else values
    except OverflowError:
        return values
