"""Arithmetic on constants alone, done at run time with the bits that XLA's folding gives."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._jax import xla
from .moves import aligned_for_broadcast
from .operand import Operand
from .origin import UNKNOWN, Chain, Known, Origin

Apply = Callable[[Sequence[Operand]], list[Operand]]
"""Evaluates an equation as it is written, on these operands."""


def constant(operand: Operand, value: Any, is_passed: bool) -> Operand:
    """`operand`, marked as the constant `value` of a jaxpr."""
    if not isinstance(operand.array, jax.Array) or not xla.embeds(operand.array):
        return operand
    is_literal = not (operand.shape or is_passed or isinstance(value, jax.core.Tracer))
    is_real = any(jnp.issubdtype(operand.dtype, kind) for kind in (np.floating, np.integer))
    literal = np.asarray(value, operand.dtype)[()] if is_literal and is_real else None
    return marked(operand, Origin(Known.CONSTANT, is_passed, literal=literal))


def folded(equation: _jax.Equation, operands: Sequence[Operand], apply: Apply) -> Operand:
    """The result of an elementwise equation on constants."""
    name, origin = equation.primitive.name, combined(operands)
    dtype = equation.outvars[0].aval.dtype
    is_float = jnp.issubdtype(dtype, np.floating)
    if not (origin.is_passed and is_float):
        (result,) = apply(operands)
    elif xla.folds_in_double_precision(name, dtype):
        with jax.enable_x64(True):
            wide = [operands[0].array.astype(np.float64)]
            array = _jax.bind(equation.primitive, wide, equation.params).astype(dtype)
        result = Operand(rounded(array), operands[0].shape)
    else:
        # Or XLA would turn a division by a constant into a multiplication.
        (result,) = apply([*map(_hidden, operands)] if name == "div" else operands)
        result = replace(result, array=rounded(result.array))
    literal = operands[0].origin.literal
    if name == "convert_element_type" and is_float and literal is not None:
        with np.errstate(over="ignore"):
            origin = replace(origin, literal=literal.astype(result.dtype))
    if result.shape and result.array.size and all(x.origin.scalar for x in operands):
        first = Operand(result.array[(0,) * result.ndim], ())
        origin = replace(origin, scalar=marked(first, origin))
    return marked(result, origin)


def _hidden(x: Operand) -> Operand:
    return replace(x, array=lax.optimization_barrier(x.array))


def fold(function: Callable[..., Any], *constants: Operand) -> Operand:
    """`function` must work on NumPy scalars and on JAX arrays."""
    constants = tuple(each.origin.scalar or each for each in constants)
    literals = [each.origin.literal for each in constants]
    if all(each is not None for each in literals):
        with np.errstate(all="ignore"):
            value = constants[0].dtype.type(function(*literals))
        return marked(Operand(value, ()), Origin(Known.CONSTANT, literal=value))
    shape = max((each.shape for each in constants), key=len)
    array = function(*(aligned_for_broadcast(each, shape).array for each in constants))
    return marked(Operand(rounded(array), shape), combined(constants))


def merged(chain: Chain) -> Operand:
    """Merge a chain's constants into one, in XLA's order, since the order affects the rounding.

    XLA sweeps from left to right, merging neighbours. A merged pair counts as a constant again only
    after constant folding, which runs when a sweep finds nothing to merge.
    """
    is_product = chain.operation == "mul"
    merge = operator.mul if is_product else operator.add
    # Only a product of arrays takes in a right neighbour that is still unfolded.
    takes_unfolded = is_product and bool(chain.variable.shape)
    # Each item is (constant, whether it is folded, whether it sits out the first sweep).
    row: list[tuple[Operand, bool, bool]] = [
        (x, is_product or not inverted, inverted) for x, inverted in chain.links
    ]
    while len(row) > 1:
        swept = [(*row[0][:2], False)]
        for right, is_folded, sits_out in row[1:]:
            left, can_take, _ = swept[-1]
            if can_take and not sits_out and (is_folded or takes_unfolded):
                swept[-1] = fold(merge, left, right), False, False
            else:
                swept.append((right, is_folded, False))
        is_stuck = len(swept) == len(row) and not any(sits_out for *_, sits_out in row)
        row = [(x, is_folded or is_stuck, False) for x, is_folded, _ in swept]
    return row[0][0]


def rounded(array: jax.Array) -> jax.Array:
    """The same values, which the compiler cannot merge with the operation that uses them."""
    if (kind := jnp.finfo(array.dtype)).bits == 16:  # XLA may compute these in float32
        array = lax.reduce_precision(array, kind.nexp, kind.nmant)
    return lax.select(lax.ne(array, array), lax.full_like(array, np.nan), array)


def combined(operands: Sequence[Operand]) -> Origin:
    """The origin of a value that is computed from these, element by element."""
    known = max((x.origin.known for x in operands), default=Known.AT_RUN_TIME)
    is_passed = any(x.origin.is_passed for x in operands)
    return UNKNOWN if known is Known.AT_RUN_TIME else Origin(known, is_passed)


def marked(x: Operand, origin: Origin) -> Operand:
    if origin.is_constant and not x.shape and origin.scalar is None:
        origin = replace(origin, scalar=Operand(x.array, (), origin=origin))
    return replace(x, origin=origin)
