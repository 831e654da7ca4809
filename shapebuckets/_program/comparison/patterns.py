"""Which of a trace's lengths happen to be equal at some sizes.

`jax.typeof(x) == jax.typeof(y)` and `a is b` compare sizes without leaving a guard. Their answers
can change only where two lengths become equal, so each pattern of equal lengths is checked once.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from ... import _jax
from ..._sizes.expr import Expr, Term, evaluate, variables
from ..._sizes.region import Guard
from ..jaxprs import nested
from ..symbolic.symbols import term_of
from ..trace import Trace


class Patterns:
    def __init__(self, trace: Trace) -> None:
        jaxprs = [_jax.open_jaxpr(each)[0] for each in nested(trace.jaxpr)]
        inputs = (v for each in jaxprs for v in (*each.constvars, *each.invars))
        results = (v for each in jaxprs for equation in each.eqns for v in equation.outvars)
        shapes: defaultdict[Any, set[tuple[Term, ...]]] = defaultdict(set)
        for aval in (variable.aval for variable in (*inputs, *results)):
            shape = tuple(map(term_of, getattr(aval, "shape", ())))
            if shape and all(variables(n).isdisjoint(trace.data_sizes) for n in shape):
                shapes[aval.dtype, len(shape)].add(shape)
        self._colliding_lengths: dict[Expr, set[int]] = {}
        """For each varying length, the fixed lengths at which two arrays would have equal types."""
        for a, b in (pair for same in shapes.values() for pair in itertools.product(same, same)):
            axes = [*zip(a, b, strict=True)]
            if not any(type(x - y) is int and x != y for x, y in axes):
                for x, y in axes:
                    if isinstance(x, Expr):
                        self._colliding_lengths.setdefault(x, set()).update(
                            [y] if type(y) is int else ()
                        )

    def at(self, sizes: Mapping[str, int]) -> Hashable:
        """The pattern at these sizes: a key that says which lengths are equal."""
        seen: dict[int, int] = {}
        pattern: list[int] = []
        for length, rivals in self._colliding_lengths.items():
            value = evaluate(length, sizes)
            pattern += seen.setdefault(value, len(seen)), value if value in rivals else -1
        return tuple(pattern)

    def guards(self, sizes: Mapping[str, int]) -> list[Guard]:
        """The sizes that pass these have the same pattern."""
        differences = [a - b for a, b in itertools.combinations(self._colliding_lengths, 2)]
        differences += [
            length - n for length, rivals in self._colliding_lengths.items() for n in rivals
        ]
        return [
            Guard(each, operator.ne if evaluate(each, sizes) else operator.eq)
            for each in dict.fromkeys(differences)
            if isinstance(each, Expr)
        ]
