"""Sorting: the padding takes the value that sorts last, and stability keeps it behind any tie."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..moves import aligned
from ..operand import Operand, has_sign, highest, lowest
from ..size import capacity, varies
from ..step import Step
from ..table import rule


def _last(dtype: Any) -> Any:
    """JAX's `sort` puts NaN last, unless the type's only NaN has its sign bit set."""
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.nan, np.nan)
    return np.nan if _nan_sorts_last(dtype) else highest(dtype)


def _nan_sorts_last(dtype: Any) -> bool:
    if not jnp.issubdtype(dtype, np.floating):
        return False
    nan = np.array(np.nan).astype(dtype)
    # The `fnuz` types spell NaN as -0, which comes before every number.
    has_negative_zero = np.signbit(np.array(-0.0).astype(dtype).astype(float))
    return bool(np.isnan(nan) and (has_negative_zero or not has_sign(dtype)))


@rule("sort")
def sort(step: Step, *operands: Operand, dimension: int, num_keys: int, **_: Any) -> Any:
    operands = tuple(aligned(x, operands[0].shape) for x in operands)
    keys = [x.filled(_last(x.dtype), [dimension]) for x in operands[:num_keys]]
    # With a lone operand, elements that tie are the same, and their order cannot show.
    needs_order = len(operands) > 1 or jnp.issubdtype(operands[0].dtype, np.inexact)
    stable = step.params["is_stable"] or (needs_order and varies(operands[0].shape[dimension]))
    return step.bind(*keys, *(x.array for x in operands[num_keys:]), is_stable=stable)


def _ranks_lowest(x: Operand, axis: int) -> Any:
    """For each row, a value that `top_k` puts above none of its data.

    That is `-inf`, unless the data has a NaN with its sign bit set, as `inf - inf` may. Backends
    disagree on how NaN ranks, so a row is padded with a NaN only if it already holds that NaN.
    """
    if (
        not jnp.issubdtype(x.dtype, np.floating)
        or jnp.finfo(x.dtype).bits < 8
        or not has_sign(x.dtype)
    ):
        return lowest(x.dtype)
    # As unsigned integers, negative floats grow as they fall, and NaN comes after infinity.
    bits = lax.bitcast_convert_type(x.filled(lowest(x.dtype), [axis]), f"u{x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.max(axis, keepdims=True), x.dtype)


@rule("top_k")
def top_k(step: Step, x: Operand, *, k: Any, axis: int, **_: Any) -> Any:
    array = x.filled(_ranks_lowest(x, axis), [axis]) if varies(x.shape[axis]) else x.array
    stable = {"is_stable": True} if "is_stable" in step.params else {}
    return step.bind(array, k=min(capacity(k), array.shape[axis]), **stable)


@rule("approx_top_k", limit="searching along a varying axis; use `lax.top_k`")
def approx_top_k(step: Step, x: Operand, **_: Any) -> Any:
    step.require_its_limit(x)
    return step.bind(x.array)
