"""Selects elements by a traced mask or by traced bounds. The result's length is a data size."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from ..symbolic.symbols import is_symbol
from .datasize import DataSizes, as_int32, data_sizes, is_traced


def prefix(x: ArrayLike, length: ArrayLike, axis: int = 0) -> jax.Array:
    """`x[:length]` along `axis`, where inside a bucketed function `length` may be traced.

    As in a slice, a length past the end gives all of `x` and a negative one counts from the end.
    """
    x = jnp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(length) or not jnp.issubdtype(jnp.result_type(length), jnp.integer):
        raise TypeError(f"prefix: length must be one integer, not {jax.typeof(length)}")
    if not is_traced(length):
        return x[(slice(None),) * axis + (slice(length if is_symbol(length) else int(length)),)]  # type: ignore[arg-type]
    return sliced(data_sizes("sb.prefix"), x, axis, slice(length))


def compress(mask: ArrayLike, x: ArrayLike, axis: int = 0) -> jax.Array:
    """`x[mask]` along `axis`, where inside a bucketed function the boolean `mask` may be traced."""
    keep, x = mask if is_traced(mask) else np.asarray(mask), jnp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    if jnp.result_type(keep) != np.bool_ or np.shape(keep) != (x.shape[axis],):
        raise TypeError(
            f"compress: mask must be bool[{x.shape[axis]}] to match axis {axis} of x, "
            f"not {jax.typeof(keep)}"
        )
    if not is_traced(keep):
        return jnp.take(x, np.flatnonzero(keep), axis)
    (rows,) = true_positions(data_sizes("sb.compress"), keep)
    return _rows(x, axis, rows)


def true_positions(sizes: DataSizes, mask: Any) -> tuple[jax.Array, ...]:
    """`jnp.nonzero(mask)`."""

    def find() -> tuple[jax.Array, ...]:
        if any(type(length) is int and not length for length in mask.shape):
            return tuple(jnp.zeros(0, int) for _ in mask.shape)
        count = sizes.define(mask.sum(), math.prod(mask.shape), is_in_range=True)
        if type(count) is int and not count:
            return tuple(jnp.zeros(0, int) for _ in mask.shape)
        # The mask is never flattened, which for padded rows would move every element.
        flat = lax.broadcasted_iota(int, mask.shape, 0)
        for axis in range(1, mask.ndim):
            flat = flat * mask.shape[axis] + lax.broadcasted_iota(int, mask.shape, axis)
        slots = jnp.where(mask, _total_before(mask.astype(np.int32)), -1)
        numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
        rest = lax.scatter(jnp.zeros(count, int), slots[..., None], flat, numbers, mode="drop")
        positions = []
        for length in reversed(mask.shape[1:]):
            rest, position = jnp.divmod(rest, length)
            positions.append(position)
        return rest, *reversed(positions)

    return sizes.once("mask", (mask,), find)


def _total_before(counts: jax.Array) -> jax.Array:
    """For each element, the sum of all that come before it in row-major order."""
    in_row = jnp.cumsum(counts, -1) - counts
    return in_row if counts.ndim == 1 else in_row + _total_before(counts.sum(-1))[..., None]


def span(sizes: DataSizes, bounds: slice, length: Any) -> tuple[jax.Array, Any]:
    """Where a slice of an axis starts, and how many elements it takes, by Python's rules."""
    step = 1 if bounds.step is None else int(bounds.step)
    if not step:
        raise ValueError("slice step cannot be zero")

    def find() -> tuple[jax.Array, Any]:
        low, high = (0, length) if step > 0 else (-1, length - 1)

        def position(bound: Any, default: Any) -> jax.Array:
            if bound is None:
                return as_int32(default)
            signed = as_int32(bound)
            return jnp.clip(jnp.where(signed < 0, signed + length, signed), low, high)

        start = position(bounds.start, low if step > 0 else high)
        stop = position(bounds.stop, high if step > 0 else low)
        count = jnp.maximum(-((start - stop) // step), 0)
        return start, sizes.define(count, length, is_in_range=True)

    return sizes.once("slice", (bounds.start, bounds.stop, step, length), find)


def slice_positions(sizes: DataSizes, bounds: slice, length: Any) -> jax.Array:
    start, count = span(sizes, bounds, length)
    return start + int(bounds.step or 1) * lax.iota(np.int32, count)


def sliced(sizes: DataSizes, x: jax.Array, axis: int, bounds: slice) -> jax.Array:
    start, count = span(sizes, bounds, x.shape[axis])
    if bounds.step in (None, 1) or (type(count) is int and not count):
        return lax.dynamic_slice_in_dim(x, start, count, axis, allow_negative_indices=False)
    return _rows(x, axis, slice_positions(sizes, bounds, x.shape[axis]))


def _rows(x: jax.Array, axis: int, rows: jax.Array) -> jax.Array:
    """Gather `rows` along `axis`. Unlike a mask, that keeps the other rows out of any gradient."""
    if type(rows.shape[0]) is int and not rows.shape[0]:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    return lax.gather(
        x,
        rows[:, None],
        lax.GatherDimensionNumbers(tuple(i for i in range(x.ndim) if i != axis), (axis,), (axis,)),
        [1 if i == axis else d for i, d in enumerate(x.shape)],
        mode="clip",
    )
