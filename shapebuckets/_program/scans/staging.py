"""Turns `lax.associative_scan`, or a product that is differentiated, into one equation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._jax import scans
from .pairwise import COUNTS, is_pairwise
from .primitives import combine_p
from .trees import PREFIXES, TOTAL, Arrays

# What a function raises if it needs real values, or has a fault that JAX will meet as well.
_UNTRACEABLE = (TypeError, IndexError, ValueError, NotImplementedError)


def _scan(
    function: Callable[[Any, Any], Any],
    elements: Any,
    reverse: bool,
    axis: int,
    takes: scans.TakesLength,
) -> Any:
    """The scan as one equation, or None to leave it to JAX, which also reports any misuse."""
    leaves, structure = jax.tree.flatten(elements)
    unflatten = functools.partial(jax.tree.unflatten, structure)
    if not (leaves and all(map(_is_array, leaves)) and type(axis) is int):
        return None
    axis += leaves[0].ndim if axis < 0 and not reverse else 0
    if not all(0 <= axis < x.ndim and x.shape[axis] == leaves[0].shape[axis] for x in leaves):
        return None

    def combine(early: Arrays, late: Arrays) -> Arrays:
        return jax.tree.leaves(function(unflatten(early), unflatten(late)))

    types = [jax.typeof(x).update(weak_type=False) for x in leaves]  # as JAX's results are
    length = types[0].shape[axis]
    try:
        closed = _can_stage(types, length, takes) and _of_one_pair(combine, types, axis)
    except _UNTRACEABLE:
        return None
    if not closed:
        return None
    leaves = [_jax.with_weak_type(jnp.asarray(x), False) for x in leaves]
    flip = functools.partial(lax.rev, dimensions=[axis]) if reverse else lambda x: x
    return unflatten(map(flip, _bind(PREFIXES, closed, [*map(flip, leaves)], axis)))


def _product(
    aval: _jax.Aval, axes: Sequence[int], takes: scans.TakesLength
) -> Callable[[jax.Array], jax.Array] | None:
    """A function that multiplies along `axes`, in the order in which JAX's derivative does."""
    count = math.prod(aval.shape[axis] for axis in axes)
    if aval.weak_type or not _can_stage([aval], count, takes):
        return None
    kept = [axis for axis in range(aval.ndim) if axis not in axes]
    shape = [aval.shape[axis] for axis in kept]

    def multiply(x: jax.Array) -> jax.Array:
        factors = lax.reshape(lax.transpose(x, [*axes, *kept]), [count, *shape])
        element = jax.typeof(factors).update(shape=tuple(shape))
        (total,) = _bind(TOTAL, jax.make_jaxpr(lax.mul)(element, element), [factors], 0)
        return lax.squeeze(total, [0])

    return multiply


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and isinstance(value.dtype, np.dtype)


def _can_stage(types: Sequence[_jax.Aval], length: Any, takes: scans.TakesLength) -> bool:
    if not scans.is_building_a_jaxpr():
        return False
    meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
    is_explicit = any(mesh.explicit_axes for mesh in meshes)
    # With fewer than two elements there is no pair, and JAX never calls the function.
    return not is_explicit and length >= 2 and takes(length)


def _of_one_pair(
    combine: Callable[[Arrays, Arrays], Arrays], types: list[_jax.Aval], axis: int
) -> _jax.Jaxpr | None:
    """`combine` as a jaxpr of two single elements. None if it changes types or mixes pairs."""

    def trace(function: Callable[[Arrays, Arrays], Arrays], *length: int) -> _jax.Jaxpr:
        side = [x.update(shape=(*x.shape[:axis], *length, *x.shape[axis + 1 :])) for x in types]
        return jax.make_jaxpr(function)(side, side)

    def one_pair(*sides: Arrays) -> Arrays:
        results = combine(*([lax.expand_dims(x, [axis]) for x in side] for side in sides))
        return [_jax.with_weak_type(lax.squeeze(y, [axis]), False) for y in results]

    closed = trace(one_pair)
    keeps_types = [*closed.out_avals] == [*closed.in_avals[: len(types)]]
    return closed if keeps_types and is_pairwise(*(trace(combine, n) for n in COUNTS)) else None


def _bind(kind: str, closed: _jax.Jaxpr, leaves: Arrays, axis: int) -> Arrays:
    """Bind `combine_pairs`. The function's constants become operands, since they may be tracers."""
    jaxpr, consts = _jax.open_jaxpr(closed)
    lifted = jax.make_jaxpr(lambda consts, *pair: jax.core.eval_jaxpr(jaxpr, consts, *pair))
    combine = lifted([each.aval for each in jaxpr.constvars], *closed.in_avals)
    return [*combine_p.bind(*consts, *leaves, kind=kind, axis=axis, combine=combine)]


SCANS = scans.Interception(_scan, _product)
