"""Rough costs of a traced program, from its shapes alone. They never decide an answer."""

import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jax import lax

from ... import _jax
from ..._program.jaxprs import nested, parameter_leaves
from ..._program.symbolic.symbols import is_symbol, term_of
from ..._sizes.expr import Term, evaluate, variables
from ..methods import Variant

# A matrix product that uses each element at most this often is about as quick as reading it.
_MOST_USES = 16
# The cost on a CPU, in multiplications, of fetching one weight and of dispatching one run.
_COST_OF_A_WEIGHT = 40
_COST_OF_DISPATCH = 2**24


class Costs:
    """What `map` needs to know of a variant, to choose its batches."""

    def __init__(self, variant: Variant) -> None:
        assert variant.trace
        jaxpr = variant.trace.jaxpr
        self.products = Products(jaxpr)
        is_growing = bool(variant.growth and not variant.trace.data_sizes)
        self.is_light_step = is_growing and _padding_is_only_read(jaxpr)
        """Whether it grows an array, and does little more with that array than read it."""
        consts = variant.trace.constants
        self.constant_bytes = sum(getattr(each, "nbytes", 0) for each in consts.values())


_costs: weakref.WeakKeyDictionary[Variant, Costs] = weakref.WeakKeyDictionary()


def costs_of(variant: Variant) -> Costs:
    return _costs.get(variant) or _costs.setdefault(variant, Costs(variant))


class Products:
    """A program's matrix products, which say how much a CPU gains by running it in batches.

    An operand of fixed shape is taken for a weight. A loop's body counts once, since each turn
    fetches its weights again.
    """

    def __init__(self, jaxpr: _jax.Jaxpr) -> None:
        self._shapes: Counter[tuple[Term, ...]] = Counter()
        """For each product, the lengths that multiply to its number of multiplications."""
        self.cost_of_a_run = _COST_OF_DISPATCH
        """What a batch costs before its first example, in multiplications."""
        for equation in _products(_jax.to_base_primitives(jaxpr)):
            left, right, out = (
                tuple(map(term_of, v.aval.shape)) for v in (*equation.invars, *equation.outvars)
            )
            (summed, _), _ = equation.params["dimension_numbers"]
            self._shapes[(*out, *(left[axis] for axis in summed))] += 1
            for shape in left, right:
                if not any(map(variables, shape)):
                    self.cost_of_a_run += _COST_OF_A_WEIGHT * _elements(shape, {})

    def cost_of_an_example(self, lengths: Mapping[str, int]) -> int:
        return sum(
            count * _elements(shape, lengths)
            for shape, count in self._shapes.items()
            if all(variables(length) <= lengths.keys() for length in shape)
        )


def _products(jaxpr: _jax.Jaxpr) -> Iterator[_jax.Equation]:
    for equation in jaxpr.eqns:
        if equation.primitive is lax.dot_general_p:
            yield equation
        for inner in filter(_jax.is_jaxpr, parameter_leaves(equation.params)):
            yield from _products(inner)


def _elements(shape: tuple[Term, ...], lengths: Mapping[str, int]) -> int:
    return math.prod([int(evaluate(length, lengths)) for length in shape])


def _padding_is_only_read(jaxpr: _jax.Jaxpr) -> bool:
    """Whether more padding costs about the time to read it, as a cache's does in a decode step.

    It costs far more if it is multiplied by a matrix, looped over, or part of a square.
    """
    return not any(_is_costly(equation) for each in nested(jaxpr) for equation in each.eqns)


def _is_costly(equation: _jax.Equation) -> bool:
    primitive, params = equation.primitive, equation.params
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
    varying_axes = max((sum(map(is_symbol, shape)) for shape in shapes), default=0)
    if varying_axes != 1:
        return varying_axes > 1
    if primitive is lax.dot_general_p:
        sides = zip(shapes, *params["dimension_numbers"], strict=False)
        uses = (_free_elements(shape, [*summed, *paired]) for shape, summed, paired in sides)
        return min(uses) > _MOST_USES
    if primitive is lax.scan_p:
        return is_symbol(params["length"])
    return primitive in (lax.while_p, lax.conv_general_dilated_p)


def _free_elements(shape: tuple[Any, ...], bound_axes: Collection[int]) -> float:
    free = (size for axis, size in enumerate(shape) if axis not in bound_axes)
    return math.prod(math.inf if is_symbol(size) else size for size in free)
