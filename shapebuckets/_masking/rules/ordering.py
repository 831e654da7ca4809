"""Sorting: the padding takes the value that sorts last, and stability keeps it behind any tie."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..moves import aligned
from ..operand import Operand, highest, lowest
from ..size import capacity, varies
from ..table import Step, require_fixed, rule


def _last(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.nan, np.nan)
    has_nan = jnp.issubdtype(dtype, np.floating) and np.isnan(np.asarray(np.nan).astype(dtype))
    return np.nan if has_nan else highest(dtype)


@rule("sort")
def sort(step: Step, *operands: Operand, dimension: int, num_keys: int, **_: Any) -> Any:
    operands = tuple(aligned(x, operands[0].shape) for x in operands)
    keys = [x.filled(_last(x.dtype), [dimension]) for x in operands[:num_keys]]
    # With a lone operand, elements that tie are the same, and their order cannot show.
    needs_order = len(operands) > 1 or jnp.issubdtype(operands[0].dtype, np.inexact)
    stable = step.params["is_stable"] or (needs_order and varies(operands[0].shape[dimension]))
    return step.bind(*keys, *(x.array for x in operands[num_keys:]), is_stable=stable)


@rule("top_k")
def top_k(step: Step, x: Operand, *, k: Any, axis: int, **_: Any) -> Any:
    bottom = lowest(x.dtype)
    if jnp.issubdtype(x.dtype, np.floating):
        # Floats are ranked by their bits, and the NaN from `inf - inf` is below `-inf`.
        bottom = np.asarray(-1, f"i{x.dtype.itemsize}").view(x.dtype)
    stable = {"is_stable": True} if "is_stable" in step.params else {}
    return step.bind(x.filled(bottom, [axis]), k=min(capacity(k), x.array.shape[axis]), **stable)


@rule("approx_top_k", limit="searching along a varying axis; use `lax.top_k`")
def approx_top_k(step: Step, x: Operand, *, k: Any, reduction_dimension: int, **_: Any) -> Any:
    require_fixed([k, x.shape[reduction_dimension]], "the axis searched (or use `lax.top_k`)")
    return step.bind(x.array)
