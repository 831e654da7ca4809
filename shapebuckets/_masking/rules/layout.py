"""Rearranging axes."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..moves import aligned, aligned_for_broadcast, merge, take, unmerge
from ..operand import Operand, positions
from ..size import Shape, capacities, capacity, length, same, varies
from ..step import Step
from ..table import rule


@rule("empty empty2 iota")
def creates(step: Step, **_: Any) -> Any:
    return step.bind()


@rule("stack transpose")
def moves_whole_axes(step: Step, *operands: Operand, **_: Any) -> Operand:
    result = step.bind(*(aligned(x, operands[0].shape).array for x in operands))
    return Operand(result, step.shape, all(x.is_clean for x in operands))


@rule("squeeze")
def squeeze(step: Step, x: Operand, *, dimensions: Any, **_: Any) -> Operand:
    return moves_whole_axes(step, aligned(x, [1] * len(dimensions), dimensions))


@rule("unstack")
def unstack(step: Step, x: Operand, *, axis: int, **_: Any) -> list[Operand]:
    parts = step.bind(aligned(x, [len(step.shapes)], [axis]).array)
    return [Operand(part, step.shape, x.zero_padded) for part in parts]


@rule("broadcast_in_dim")
def broadcast_in_dim(step: Step, x: Operand, *, broadcast_dimensions: Any, **_: Any) -> Operand:
    x = aligned_for_broadcast(x, [step.shape[axis] for axis in broadcast_dimensions])
    result = Operand(step.bind(x.array, shape=step.shape), step.shape)
    no_new_padding = len(result.varying_axes()) == len(x.varying_axes())
    return Operand(result.array, step.shape, x.zero_padded and no_new_padding)


@rule("reshape")
def reshape(step: Step, x: Operand, *, dimensions: Any, **_: Any) -> Operand:
    array, shape = x.array, x.shape
    if dimensions is not None:
        array, shape = lax.transpose(array, dimensions), tuple(shape[i] for i in dimensions)
    if 0 in (*array.shape, *capacities(step.shape)):
        return Operand(lax.full(capacities(step.shape), 0, x.dtype), step.shape)
    groups = list(_groups(shape, step.shape))
    if all(itertools.starmap(_stays_in_place, groups)):
        return Operand(lax.reshape(array, capacities(step.shape)), step.shape, x.zero_padded)
    axis = 0
    for old, new in groups:
        array = unmerge(merge(array, axis, old), axis, new)
        axis += len(new)
    return Operand(array, step.shape)


def _stays_in_place(old: Shape, new: Shape) -> bool:
    """Whether a run of axes has all its padding at the end, and as much after as before."""
    as_roomy = math.prod(capacities(old)) == math.prod(capacities(new))
    return as_roomy and not varies(*old[1:], *new[1:])


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Split two shapes into the shortest runs of axes that hold the same elements."""
    old_counts, new_counts = (
        list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (old, new)
    )
    i = j = 0
    for next_i, next_j in itertools.product(range(len(old) + 1), range(len(new) + 1)):
        further = next_i >= i and next_j >= j and (next_i, next_j) != (i, j)
        if further and same(old_counts[next_i], new_counts[next_j]):
            yield old[i:next_i], new[j:next_j]
            i, j = next_i, next_j
    if old[i:] or new[j:]:
        yield old[i:], new[j:]


@rule("rev")
def reverse(_step: Step, x: Operand, *, dimensions: Any) -> jax.Array:
    array = lax.rev(x.array, [axis for axis in dimensions if not varies(x.shape[axis])])
    for axis in x.varying_axes(dimensions):
        array = take(array, axis, length(x.shape[axis]) - 1 - positions([array.shape[axis]], 0))
    return array


@rule("tile")
def tile(step: Step, x: Operand, *, reps: Shape) -> jax.Array:
    array = x.array
    for axis, (dim, count) in enumerate(zip(x.shape, reps, strict=True)):
        if count != 1 and capacity(dim):
            period = lax.max(jnp.int32(length(dim)), jnp.int32(1))
            array = take(array, axis, lax.rem(positions([capacity(step.shape[axis])], 0), period))
    return array
