"""Guesses the formula behind a few samples of an integer. A guess must be checked at each use."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .expr import Expr, Term, Var, evaluate

Samples = tuple[int, ...]

SMALLEST_DISTINCTIVE_SIZE = 5
"""A size below this is easily mistaken for a stride or an axis, and often traces differently."""

# Formulas use only the first few variables, so that the search takes the same time for any number.
_MOST_COMBINED, _MOST_SCALED = 8, 32


class Formulas:
    """Writes integers in terms of the dimensions, such as `2*n + 1`, `b*n` or `n - k`.

    An integer that has no such formula, such as `int(0.8 * n)`, becomes a variable of its own, and
    later formulas may use it.
    """

    def __init__(self, dimensions: Mapping[str, Samples], fixed: Collection[int] = ()) -> None:
        """`fixed` has lengths that are known not to vary."""
        self._stem = "$" if dimensions else "n"  # `$` is in no name that a user can give
        self._guesses_from_one_sample = _guesses_from_one_sample(dimensions, fixed)
        self.free: dict[str, Samples] = {}
        self._variables = {Var(name): each for name, each in dimensions.items() if _varies(each)}
        self._known: dict[Samples, Term] = {}
        self._combinations = [*self._combined()]

    def of(self, samples: Samples) -> Term:
        """The formula for `samples`. Equal samples share one, so matching axes share a size."""
        if not _varies(samples):
            return self._guesses_from_one_sample.get(samples[0], samples[0])
        if samples not in self._known:
            self._known[samples] = next(self._fitting(samples), None) or self._new(samples)
        return self._known[samples]

    def _new(self, samples: Samples) -> Var:
        name = f"{self._stem}{len(self.free)}"
        self.free[name] = self._variables[Var(name)] = samples
        if len(self._variables) <= _MOST_COMBINED:
            self._combinations = [*self._combined()]
        return Var(name)

    def _fitting(self, samples: Samples) -> Iterator[Term]:
        """Formulas that give these samples, the simplest first."""
        simple = [*itertools.islice(self._variables.items(), _MOST_SCALED), *self._combinations]
        yield from (term for term, values in simple if values == samples)
        for term, values in simple:
            if _varies(values):
                other = next(i for i, value in enumerate(values) if value != values[0])
                scale = (samples[other] - samples[0]) // (values[other] - values[0])
                offsets = {s - scale * value for s, value in zip(samples, values, strict=True)}
                # Any two points fit a line, so with only two, require an offset of -1, 0 or 1.
                is_likely = len({*values}) > 2 or max(map(abs, offsets)) <= 1
                if len(offsets) == 1 and is_likely:
                    yield term * scale + offsets.pop()

    def _combined(self) -> Iterator[tuple[Term, Samples]]:
        variables = [*itertools.islice(self._variables.items(), _MOST_COMBINED)]
        for (a, xs), (b, ys) in itertools.combinations(variables, 2):
            yield a + b, _each(sum, xs, ys)
            yield a - b, _each(sum, xs, [-y for y in ys])
        for degree in (2, 3):
            for factors in itertools.combinations_with_replacement(variables, degree):
                names, columns = zip(*factors, strict=True)
                if sum(name.text in self.free for name in names) < 2:
                    yield math.prod(names), _each(math.prod, *columns)


class Fit:
    """A formula for each number in a row, fitted to a few rows."""

    def __init__(self, rows: Sequence[Sequence[int]], formulas: Formulas) -> None:
        columns = [*zip(*rows, strict=True)]
        self.terms = [*map(formulas.of, columns)]
        self.distinct = set(self.terms)
        first = {column: i for i, column in reversed([*enumerate(columns)])}
        self._free = {name: first[values] for name, values in formulas.free.items()}
        """The variables that `formulas` made up, each with its position in a row."""
        self.samples = [*map(self.free_sizes, rows)]
        self._expressions = [*{term: None for term in self.terms if isinstance(term, Expr)}]
        self._constants = [*{term for term in self.terms if not isinstance(term, Expr)}]
        place = {term: i for i, term in enumerate([*self._constants, *self._expressions])}
        self._places = [*map(place.__getitem__, self.terms)]
        """For each term, its position among the distinct ones."""

    def free_sizes(self, row: Sequence[int]) -> dict[str, int]:
        return {name: row[place] for name, place in self._free.items()}

    def gives(self, row: Sequence[int], sizes: Mapping[str, int]) -> bool:
        """Whether the formulas give this row. `sizes` includes the row's `free_sizes`."""
        values = [*self._constants, *map(evaluate, self._expressions, itertools.repeat(sizes))]
        is_equal = [*map(values.__getitem__, self._places)] == [*row]
        return is_equal and min(sizes.values(), default=0) >= 0


def count_varying(rows: Sequence[Sequence[int]]) -> int:
    """How many of the numbers in a row vary apart."""
    return len({*filter(_varies, zip(*rows, strict=True))})


def _guesses_from_one_sample(
    dimensions: Mapping[str, Samples], fixed: Collection[int]
) -> dict[int, Term]:
    """Guesses for dimensions seen at only one size: if `n` is 50, then 51 is taken for `n + 1`."""
    sizes = {Var(name): each[0] for name, each in dimensions.items() if not _varies(each)}
    sizes = {
        name: size
        for name, size in sizes.items()
        if size >= SMALLEST_DISTINCTIVE_SIZE and size not in fixed
    }
    hunches: list[tuple[int, Term]] = [(size, name) for name, size in sizes.items()]
    hunches += [(size + step, name + step) for name, size in sizes.items() for step in (-1, 1)]
    for (a, x), (b, y) in itertools.combinations_with_replacement(sizes.items(), 2):
        hunches += [(x + y, a + b), (x * y, a * b)]
    return {value: term for value, term in reversed(hunches) if value not in fixed}


def _varies(samples: Samples) -> bool:
    return len(set(samples)) > 1


def _each(combine: Any, *columns: Sequence[int]) -> Samples:
    return tuple(map(combine, zip(*columns, strict=True)))
