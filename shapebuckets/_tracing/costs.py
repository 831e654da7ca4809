"""What padding costs a traced program."""

import math
from collections.abc import Collection
from typing import Any

from jax import lax

from .. import _jax
from .jaxprs import nested
from .symbols import is_symbol

# A product that uses each element no more often than this is about as quick as reading it.
_MOST_USES = 16


def padding_is_only_read(jaxpr: _jax.Jaxpr) -> bool:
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
