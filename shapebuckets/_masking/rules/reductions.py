"""Combining along an axis: the padding takes the operation's neutral value."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._program.symbolic.symbols import is_symbol
from .. import conditions
from ..moves import aligned
from ..operand import Operand, highest, lowest
from ..size import length
from ..step import Step
from ..table import rule

NEUTRAL: dict[str, Callable[[Any], Any]] = {
    "sum": lambda _dtype: 0,
    "prod": lambda _dtype: 1,
    "max": lowest,
    "min": highest,
    "or": lambda _dtype: 0,
    "xor": lambda _dtype: 0,
    "and": lambda dtype: ~np.zeros((), dtype),
    "logsumexp": lowest,
}


def neutral(step: Step, dtype: Any) -> Any:
    """For a primitive whose name ends in that of its operation."""
    return NEUTRAL[max(filter(step.primitive.name.endswith, NEUTRAL), key=len)](dtype)


@rule("argmax argmin")
def position_of_extreme(step: Step, x: Operand, *, axes: Any, **_: Any) -> Any:
    """It takes the first of equals, so data that ties with the padding wins."""
    array = x.filled(neutral(step, x.dtype), axes)
    found = step.bind(array)
    if _jax.default_platform() == "cpu" or not jnp.issubdtype(x.dtype, np.floating):
        return found
    # Of several NaNs, an accelerator may pick any, by how it splits the padded axis among threads.
    is_nan = jnp.isnan(array)
    return lax.select(is_nan.any(axes), lax.argmax(is_nan, axes[0], found.dtype), found)


@rule("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
def reduction(step: Step, x: Operand, *, axes: Any, **_: Any) -> Any:
    if step.primitive is lax.reduce_prod_p and jnp.issubdtype(x.dtype, np.complexfloating):
        # (1 + 0j) * inf has a NaN part, so even 1 is not neutral.
        return _skipping_padding([x], [jnp.ones((), x.dtype)], axes, lambda a, b: [a * b])
    return step.bind(x.filled(neutral(step, x.dtype), axes))


@rule("cumlogsumexp cummax cummin cumprod cumsum")
def cumulative(step: Step, x: Operand, *, axis: int, reverse: bool, **_: Any) -> Any:
    return step.bind(x.filled(neutral(step, x.dtype), [axis] if reverse else []))


@rule("reduce")
def custom_reduction(step: Step, *operands: Operand, jaxpr: Any, dimensions: Any, **_: Any) -> Any:
    count = len(operands) // 2
    return _skipping_padding(
        [aligned(x, operands[0].shape) for x in operands[:count]],
        [initial.array for initial in operands[count:]],
        dimensions,
        lambda *scalars: [y.array for y in step.call(jaxpr, scalars)],
    )


def _is_idempotent(step: Step, operands: list[Operand], _result: Operand) -> jax.Array:
    """Whether combining the initial value with itself leaves it unchanged.

    XLA may fold the initial value into a reduction any number of times.
    """
    initial = [x.array for x in operands[len(operands) // 2 :]]
    pairs = zip(initial, step.call(step.params["jaxpr"], initial * 2), strict=True)
    return jnp.stack([jnp.array_equal(x, y.array, equal_nan=True) for x, y in pairs]).all()


NEUTRAL_START = conditions.Condition(
    "initial value",
    "XLA uses a reduction's initial value a number of times that depends on the exact length; "
    "start from a neutral value, and combine yours with the result",
    lambda equation: any(map(is_symbol, equation.invars[0].aval.shape)),
    _is_idempotent,
)
conditions.BY_PRIMITIVE["reduce"] = NEUTRAL_START


def _skipping_padding(xs: Any, initial: list[Any], axes: Any, combine: Callable[..., Any]) -> Any:
    """A reduction that needs no neutral value: a flag travels with each element."""

    def combine_data(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
        (*a, has_a), (*b, has_b) = left, right
        merged = zip(a, b, combine(*a, *b), strict=True)
        picked = [lax.select(has_a, lax.select(has_b, both, x), y) for x, y, both in merged]
        return [*picked, has_a | has_b]

    arrays = [*(x.array for x in xs), xs[0].mask(axes)]
    # XLA reduces a single element to itself, whatever the initial value.
    counts = math.prod(length(xs[0].shape[axis]) for axis in axes) != 1
    return lax.reduce(arrays, [*initial, jnp.asarray(counts)], combine_data, axes)[:-1]


@rule("dot_general")
def dot_general(step: Step, lhs: Operand, rhs: Operand, *, dimension_numbers: Any, **_: Any) -> Any:
    return step.bind(*_factors(lhs, rhs, dimension_numbers))


@rule("ragged_dot_general")
def ragged_dot(
    step: Step,
    lhs: Operand,
    rhs: Operand,
    group_sizes: Operand,
    *,
    ragged_dot_dimension_numbers: Any,
    **_: Any,
) -> Any:
    """Groups in the padding are empty, and a group that runs past the data finds zeros there."""
    numbers = ragged_dot_dimension_numbers
    (contracting, _rhs_axes), (batch, _rhs_batch) = numbers.dot_dimension_numbers
    free = [axis for axis in range(lhs.ndim) if axis not in (*contracting, *batch)]
    # There may be a row of group sizes for each index of the axes that precede the ragged one.
    preceding = [*batch, *(free if numbers.lhs_ragged_dimensions[0] in free else contracting)]
    rows = [lhs.shape[axis] for axis in preceding[: group_sizes.ndim - 1]]
    rhs = aligned(rhs, group_sizes.shape[-1:], numbers.rhs_group_dimensions)
    rhs = Operand(rhs.filled(0, numbers.rhs_group_dimensions), rhs.shape, rhs.zero_padded)
    factors = _factors(lhs, rhs, numbers.dot_dimension_numbers)
    return step.bind(*factors, aligned(group_sizes, rows).filled(0))


def _factors(lhs: Operand, rhs: Operand, dimension_numbers: Any) -> tuple[jax.Array, jax.Array]:
    (lhs_axes, rhs_axes), (lhs_batch, rhs_batch) = dimension_numbers
    shared = [lhs.shape[axis] for axis in (*lhs_axes, *lhs_batch)]
    rhs = aligned(rhs, shared, (*rhs_axes, *rhs_batch))
    return lhs.filled(0, lhs_axes), rhs.filled(0, rhs_axes)
