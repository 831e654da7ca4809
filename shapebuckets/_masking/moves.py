"""Moves data within padded arrays by traced distances. Several families of rules share these."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .mesh_types import splitting_mesh, with_auto_axes
from .operand import Operand, positions, scalar, where
from .size import Dim, Shape, capacities, capacity, least, length, most, same, varies


def fit(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cut or zero-pad the end of each axis."""
    if array.shape == tuple(shape):
        return array
    if mesh := splitting_mesh([aval := jax.typeof(array)]):
        return with_auto_axes(mesh, lambda x: [fit(x, shape)], [array], [aval])[0]
    kept = lax.slice(array, [0] * array.ndim, list(map(min, array.shape, shape)))
    if kept.shape == tuple(shape):
        return kept
    widths = [(0, want - have, 0) for have, want in zip(kept.shape, shape, strict=True)]
    return _pad(kept, scalar(0, array.dtype), widths)


def _pad(array: jax.Array, value: jax.Array, widths: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`lax.pad`, which cannot lower an array of keys. Keys are only ever padded with garbage."""
    if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return lax.pad(array, value, widths)
    bits = jax.random.key_data(array)
    bits = lax.pad(bits, scalar(0, bits.dtype), [*widths, *[(0, 0, 0)] * (bits.ndim - array.ndim)])
    keys: jax.Array = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))
    return keys


def arrays_of(operands: Sequence[Operand], shapes: Sequence[Shape]) -> list[jax.Array]:
    """At the capacities of `shapes` and never weakly typed, so that a loop's carry has one type."""
    return [
        _jax.with_weak_type(fit(x.array, capacities(shape)), False)
        if isinstance(x.array, jax.Array)
        else x.array
        for x, shape in zip(operands, shapes, strict=True)
    ]


def aligned(x: Operand, dims: Iterable[Dim], axes: Iterable[int] | None = None) -> Operand:
    """`x` with `dims` as the sizes of `axes` (by default, of its first), which they must equal.

    XLA needs axes that go together to have one capacity, however their sizes are spelled.
    """
    shape = x.shape
    for axis, dim in zip(range(x.ndim) if axes is None else axes, dims, strict=False):
        shape = replaced(shape, axis, dim)
    return Operand(fit(x.array, capacities(shape)), shape, x.zero_padded)


def aligned_for_broadcast(x: Operand, dims: Iterable[Dim]) -> Operand:
    """Like `aligned`, where each axis of `x` may instead have length 1."""
    for axis, (own, dim) in enumerate(zip(x.shape, dims, strict=False)):
        if own in (1, dim):
            continue
        x = aligned(x, [dim], [axis])
        if least(own) <= 1 and dim != 1 and varies(own) and not same(own, dim):
            repeated = jnp.broadcast_to(fit_axis(x.array, axis, 1), x.array.shape)
            x = Operand(lax.select(length(own) == 1, repeated, x.array), x.shape)
    return x


def fit_axis(array: jax.Array, axis: int, size: int) -> jax.Array:
    return fit(array, replaced(array.shape, axis, size))


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return tuple(item if i == axis % len(items) else old for i, old in enumerate(items))


def window(array: jax.Array, axis: int, start: Dim, size: int) -> jax.Array:
    """`size` elements from `start`. The array is padded first, or XLA would clamp `start`."""
    array = fit_axis(array, axis, max(most(start), 0) + size)
    if not varies(start):
        return lax.slice_in_dim(array, most(start), None, axis=axis)
    return lax.dynamic_slice_in_dim(array, length(start), size, axis, allow_negative_indices=False)


def take(array: jax.Array, axis: int, indices: jax.Array) -> jax.Array:
    not_empty = fit_axis(array, axis, max(array.shape[axis], 1))
    return jnp.take(not_empty, indices, axis, mode="clip")


def shifted(array: jax.Array, axis: int, by: Dim, size: int, value: jax.Array) -> jax.Array:
    """`size` elements, with `by` copies of `value` put in front, or `-by` elements dropped."""
    margin = max(most(by), 0)
    widths = replaced([(0, 0, 0)] * array.ndim, axis, (margin, 0, 0))
    return window(lax.pad(array, value, widths), axis, margin - by, size)


def padded(
    array: jax.Array, axis: int, true: Dim, low: Dim, interior: int, size: int, value: jax.Array
) -> jax.Array:
    """`lax.pad` along one axis that holds `true` elements, with `value` up to `size` after them."""
    if interior:
        array = lax.pad(array, value, replaced([(0, 0, 0)] * array.ndim, axis, (0, 0, interior)))
    array = shifted(array, axis, low, size, value)
    index = positions(array.shape, axis) - length(low)
    return where(index < length(true) * (interior + 1) - interior, array, value)


def write(buffer: jax.Array, piece: Operand, starts: Sequence[Any]) -> jax.Array:
    """Put the data of `piece` at `starts`, and touch nothing else: in place, if XLA can."""
    starts = [jnp.asarray(start, np.int32) for start in starts]
    array = fit(piece.array, list(map(min, piece.array.shape, buffer.shape)))
    masks = []
    for axis in piece.varying_axes():
        # The padding may overrun the buffer: back the window up, and move the data forward.
        overrun = jnp.maximum(starts[axis] + array.shape[axis] - buffer.shape[axis], 0)
        starts[axis] -= overrun
        array = take(array, axis, positions([array.shape[axis]], 0) - overrun)
        index = positions(array.shape, axis) - overrun
        masks.append((index >= 0) & (index < length(piece.shape[axis])))
    if masks:
        old = lax.dynamic_slice(buffer, starts, array.shape, allow_negative_indices=False)
        array = where(jnp.stack(masks).all(0), array, old)
    return lax.dynamic_update_slice(buffer, array, starts, allow_negative_indices=False)


def merge(array: jax.Array, axis: int, dims: Shape) -> jax.Array:
    """Flatten the axes `dims` that begin at `axis`, closing the gaps that their padding leaves."""
    head, tail = array.shape[:axis], array.shape[axis + len(dims) :]
    count = math.prod(capacities(dims))
    flat = lax.reshape(array, (*head, count, *tail))
    if not varies(*dims[1:]):
        return flat
    rest, source, stride = positions([count], 0), jnp.int32(0), 1
    for dim in reversed(dims[1:]):
        divisor = jnp.maximum(jnp.asarray(length(dim), np.int32), 1)
        rest, source = lax.div(rest, divisor), source + lax.rem(rest, divisor) * stride
        stride *= capacity(dim)
    return take(flat, axis, source + jnp.minimum(rest, capacity(dims[0])) * stride)


def unmerge(array: jax.Array, axis: int, dims: Shape) -> jax.Array:
    """The inverse of `merge`."""
    shape = capacities(dims)
    if not varies(*dims[1:]):
        flat = fit_axis(array, axis, math.prod(shape))
        return lax.reshape(flat, (*array.shape[:axis], *shape, *array.shape[axis + 1 :]))
    source = positions(shape, 0)
    for inner, dim in enumerate(dims[1:], 1):
        source = source * length(dim) + positions(shape, inner)
    return take(array, axis, source)


def slack(size: Dim) -> int:
    """How far a window of this size can reach past its data."""
    return capacity(size) - max(least(size), 0)
