"""Gather and scatter: an index is in or out of bounds by the true size."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._program.data.datasize import as_int32
from ..moves import aligned, fit, slack
from ..operand import Operand, positions, where
from ..size import Dim, Shape, Unmaskable, capacity, length, same, varies
from ..step import Step
from ..table import rule

Mode = lax.GatherScatterMode
_UNORDERED = {"indices_are_sorted": False, "unique_indices": False}


def _clamped_or_dropped(indices: Operand, last_starts: Sequence[Dim], clip: bool) -> jax.Array:
    """Clamp each index to its last valid start, or else turn those beyond it into -1."""
    array = as_int32(indices.array)
    if not last_starts:
        return array
    limits = jnp.stack([jnp.asarray(length(last), np.int32) for last in last_starts])
    limits = jnp.broadcast_to(limits, array.shape)
    if clip:
        return lax.min(lax.max(array, np.int32(0)), limits)
    return where(lax.le(array, limits), array, -1)


@rule("gather")
def gather(
    step: Step,
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    **_: Any,
) -> Any:
    numbers, indexed = dimension_numbers, dimension_numbers.start_index_map
    batch = [x.shape[axis] for axis in numbers.operand_batching_dims]
    indices = aligned(indices, [*batch, len(indexed)], [*numbers.start_indices_batching_dims, -1])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    slice_sizes = tuple(
        1 if axis in dropped and varies(size) else size for axis, size in enumerate(slice_sizes)
    )
    room = [
        max(capacity(dim) + (slack(size) if axis in indexed else 0), capacity(size))
        for axis, (dim, size) in enumerate(zip(x.shape, slice_sizes, strict=True))
    ]
    starts = indices.array
    if any(varies(x.shape[axis], slice_sizes[axis]) for axis in indexed):
        last_starts = [x.shape[axis] - slice_sizes[axis] for axis in indexed]
        starts = _clamped_or_dropped(indices, last_starts, clip=mode != Mode.FILL_OR_DROP)
    mode = Mode.CLIP if mode == Mode.PROMISE_IN_BOUNDS else mode
    return step.bind(fit(x.array, room), starts, slice_sizes=slice_sizes, mode=mode, **_UNORDERED)


@rule(
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    limit="an `.apply` function that uses a varying size",
)
def scatter(
    step: Step,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: Any,
    mode: Any,
    unique_indices: bool,
    **_: Any,
) -> Any:
    numbers, indexed = dimension_numbers, dimension_numbers.scatter_dims_to_operand_dims
    batch = [x.shape[axis] for axis in numbers.operand_batching_dims]
    indices = aligned(indices, [*batch, len(indexed)], [*numbers.scatter_indices_batching_dims, -1])
    row_axes = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    updates = aligned(updates, indices.shape, row_axes)
    flat = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    window_axes = [axis for axis in range(x.ndim) if axis not in flat]
    update_axis = dict(zip(window_axes, numbers.update_window_dims, strict=True))
    window = [updates.shape[update_axis[axis]] if axis not in flat else 1 for axis in range(x.ndim)]

    last_starts = [x.shape[axis] - window[axis] for axis in indexed]
    starts = _clamped_or_dropped(indices, last_starts, clip=mode == Mode.CLIP)
    # A row of indices takes part if it is data and its whole window is in bounds.
    active = Operand(starts, indices.shape).mask().all(-1) & (starts >= 0).all(-1)
    for axis in window_axes:
        whole = same(window[axis], x.shape[axis])
        if varies(window[axis]) and not (whole and capacity(window[axis]) == x.array.shape[axis]):
            starts, active, numbers = _index_each_element(
                starts, active, numbers, axis, update_axis[axis], window[axis]
            )
    rows = set(indices.varying_axes()) - set(dimension_numbers.scatter_indices_batching_dims)
    if rows and not last_starts:
        raise Unmaskable("a varying number of updates needs at least one indexed axis")
    # Unique indices spare an accelerator its atomic updates. Clipping could make two of them equal.
    is_unique = unique_indices and mode != Mode.CLIP
    dropped: Any = -1
    if is_unique:
        dropped -= lax.iota(np.int32, active.size).reshape(*active.shape, 1)
    starts = where(jnp.broadcast_to(active[..., None], starts.shape), starts, dropped)
    room = [
        max(capacity(dim), 0 if varies(size) else capacity(size))
        for dim, size in zip(x.shape, window, strict=True)
    ]
    return step.bind(
        fit(x.array, room),
        starts,
        updates.array,
        dimension_numbers=numbers,
        mode=Mode.FILL_OR_DROP,
        indices_are_sorted=False,
        unique_indices=is_unique,
    )


def _index_each_element(
    starts: jax.Array, active: jax.Array, numbers: Any, axis: int, update_axis: int, size: Dim
) -> tuple[jax.Array, jax.Array, Any]:
    """Turn a varying window into one index per element, so that its padding can be dropped."""
    indexed = tuple(numbers.scatter_dims_to_operand_dims)
    if axis not in indexed:
        indexed += (axis,)
        starts = fit(starts, (*starts.shape[:-1], len(indexed)))
    new = update_axis - sum(each < update_axis for each in numbers.update_window_dims)
    starts = jnp.repeat(jnp.expand_dims(starts, new), capacity(size), new)
    offset = positions(starts.shape[:-1], new)
    column = positions(starts.shape, -1) == indexed.index(axis)
    starts += where(column, jnp.broadcast_to(offset[..., None], starts.shape), 0)
    numbers = numbers._replace(
        update_window_dims=tuple(d for d in numbers.update_window_dims if d != update_axis),
        inserted_window_dims=tuple(sorted((*numbers.inserted_window_dims, axis))),
        scatter_dims_to_operand_dims=indexed,
        scatter_indices_batching_dims=tuple(
            d + (d >= new) for d in numbers.scatter_indices_batching_dims
        ),
    )
    active = jnp.broadcast_to(jnp.expand_dims(active, new), offset.shape)
    return starts, active & (offset < length(size)), numbers
