"""Cutting and joining along an axis, at offsets that depend on the true sizes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._program.data.datasize import as_int32
from ..moves import fit, padded, replaced, slack, window, write
from ..operand import Operand
from ..size import Dim, Shape, Size, capacities, capacity, length, same, varies
from ..step import Step, require_fixed
from ..table import rule


def _keeps_padding(x: Operand, shape: Shape) -> bool:
    """Whether a slice of `x` takes its varying axes whole, and makes no other axis vary."""
    return all(same(a, b) for a, b in zip(x.shape, shape, strict=True) if varies(a, b))


@rule("slice", limit="a stride that varies")
def slice_(step: Step, x: Operand, *, start_indices: Shape, strides: Any, **_: Any) -> Operand:
    strides = strides or (1,) * x.ndim
    require_fixed(strides, "the stride", "index with an array: `x[stride * jnp.arange(count)]`")
    array = x.array
    for axis, (start, stride, size) in enumerate(
        zip(start_indices, strides, step.shape, strict=True)
    ):
        array = window(array, axis, start, max((capacity(size) - 1) * stride + 1, 0))
    array = lax.slice(array, [0] * x.ndim, array.shape, strides)
    return Operand(array, step.shape, x.zero_padded and _keeps_padding(x, step.shape))


@rule("split")
def split(step: Step, x: Operand, *, sizes: Shape, axis: int) -> list[Operand]:
    parts = []
    start: Dim = 0
    for size, shape in zip(sizes, step.shapes, strict=True):
        array = window(x.array, axis, start, capacity(size))
        parts.append(Operand(array, shape, x.zero_padded and _keeps_padding(x, shape)))
        start += size if isinstance(size, Size) else int(size)
    return parts


def _clamped(starts: tuple[Operand, ...], shape: Shape, sizes: Shape) -> list[jax.Array]:
    """XLA slides a window back until it fits. It must fit the data, not the capacity."""
    return [
        jnp.clip(as_int32(start.array), 0, length(dim - size))
        for start, dim, size in zip(starts, shape, sizes, strict=True)
    ]


@rule("dynamic_slice")
def dynamic_slice(step: Step, x: Operand, *starts: Operand, **_: Any) -> Operand:
    room = [
        max(0 if same(dim, size) else capacity(dim) + slack(size), capacity(size))
        for dim, size in zip(x.shape, step.shape, strict=True)
    ]
    clamped = _clamped(starts, x.shape, step.shape)
    array = step.bind(fit(x.array, room), *clamped, slice_sizes=step.shape)
    return Operand(array, step.shape, x.zero_padded and _keeps_padding(x, step.shape))


@rule("dynamic_update_slice")
def dynamic_update_slice(step: Step, x: Operand, update: Operand, *starts: Operand) -> Operand:
    array = write(x.array, update, _clamped(starts, x.shape, update.shape))
    return Operand(array, step.shape, x.zero_padded)


@rule("concatenate")
def concatenate(step: Step, *operands: Operand, dimension: int) -> Operand:
    # Pieces up to the first that varies sit at fixed offsets. The rest are written in after them.
    count = next((i + 1 for i, x in enumerate(operands) if varies(x.shape[dimension])), None)
    head = operands[:count]
    shape = capacities(step.shape)
    arrays = [fit(x.array, replaced(shape, dimension, x.array.shape[dimension])) for x in head]
    array = fit(lax.concatenate(arrays, dimension), shape)
    offset = sum((x.shape[dimension] for x in head), start=0)
    for x in operands[len(head) :]:
        array = write(array, x, replaced([0] * x.ndim, dimension, length(offset)))
        offset += x.shape[dimension]
    return Operand(array, step.shape, all(x.is_clean for x in head))


@rule("pad", limit="interior padding that varies")
def pad(step: Step, x: Operand, value: Operand, *, padding_config: Any) -> jax.Array:
    way_out = "set the values in a full array, with `.at[step * jnp.arange(n)].set(x)`"
    require_fixed((interior for _, _, interior in padding_config), "interior padding", way_out)
    moving = [
        axis
        for axis, widths in enumerate(padding_config)
        if varies(x.shape[axis], *widths) and tuple(widths) != (0, 0, 0)
    ]
    fixed = [(0, 0, 0) if axis in moving else widths for axis, widths in enumerate(padding_config)]
    array = lax.pad(x.array, value.array, fixed)
    for axis in moving:
        low, _, interior = padding_config[axis]
        size = capacity(step.shape[axis])
        array = padded(array, axis, x.shape[axis], low, interior, size, value.array)
    return array
