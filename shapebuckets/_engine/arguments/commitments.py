"""Lets a server's executables take weights that have since been moved to a named device.

`jax.device_put(weights, device)` *commits* the weights, and JAX compiles anew for a committed
array. A ready server compiles nothing, so it passes an uncommitted copy in the array's place.
"""

import logging
import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

import jax

from ... import _jax
from ..._jax import host_arrays
from ..._jax.meshes import is_spread
from .leaves import is_host_memory

T = TypeVar("T")

_log = logging.getLogger("shapebuckets")


class Commitments:
    """Which arguments were committed in a warm-up. `place` says whose arguments they are."""

    def __init__(self) -> None:
        self._committed: set[tuple[Hashable, int]] = set()
        self._copies: dict[int, jax.Array] = {}
        """By the `id` of the original, for as long as that lives."""
        self._has_warned = False

    def note(self, place: Hashable, arguments: Any) -> None:
        self._committed.update((place, i) for i in _committed(jax.tree.leaves(arguments)))

    def as_in_the_warm_up(self, place: Hashable, arguments: T) -> T:
        """`arguments` itself, unless it has arrays that have been committed to one device since."""
        leaves, tree = _jax.flatten(arguments)
        moved = [i for i in _committed(leaves) if (place, i) not in self._committed]
        for i in moved:
            leaves[i] = self._uncommitted(leaves[i])
        return tree.unflatten(leaves) if moved else arguments

    def _uncommitted(self, array: jax.Array) -> jax.Array:
        if is_spread(array) or is_host_memory(array.sharding) or array.is_deleted():
            return array
        if (copy := self._copies.get(id(array))) is None:
            copy = self._copies[id(array)] = _copy_of(array)
            weakref.finalize(array, self._copies.pop, id(array), None).atexit = False
            if not self._has_warned:
                self._has_warned = True
                message = (
                    "an array has been moved to %s since the warm-up, so a copy on the default "
                    "device is used in its place; to save that memory, move it before the warm-up"
                )
                _log.warning(message, array.device)
        return copy


def _copy_of(array: jax.Array) -> jax.Array:
    data = host_arrays.raw(array).copy()
    if host_arrays.is_key(array.dtype):
        return host_arrays.as_keys(data, array.dtype)
    return host_arrays.uncommitted(data, array.weak_type)


def _committed(leaves: list[Any]) -> list[int]:
    return [i for i, x in enumerate(leaves) if _is_concrete(x) and x.committed]


def _is_concrete(leaf: Any) -> bool:
    """An array of random keys has a class of its own."""
    if type(leaf) is _jax.ArrayImpl:
        return True
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
