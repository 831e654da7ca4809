"""Our own arrays on the device, which outlive a program that deletes all of `jax.live_arrays()`.

`jit` builds such values into its executable, where nobody can delete them. So each of ours keeps
its data on the host too. On a CPU the two share their memory, unless they are small.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import host_arrays

_makers: dict[int, Callable[[], jax.Array]] = {}
"""How to make each array again, by its `id`."""
_successors: dict[int, jax.Array] = {}


def put(data: np.ndarray) -> jax.Array:
    """Nobody may write to `data` afterwards."""
    return _made_by(lambda: jax.device_put(data))


def copy(array: jax.Array) -> jax.Array:
    """A copy of an array on one device, which may then be deleted."""
    data, make = host_arrays.copied(host_arrays.raw(array)), host_arrays.makers(array)(array.shape)
    return _made_by(lambda: make(data))


def alive(value: Any) -> Any:
    """`value`, or its successor if it is one of ours and has been deleted."""
    if id(value) not in _makers or not value.is_deleted():
        return value
    if id(value) not in _successors or _successors[id(value)].is_deleted():
        _successors[id(value)] = _made_by(_makers[id(value)])
    return _successors[id(value)]


def _made_by(make: Callable[[], jax.Array]) -> jax.Array:
    array = make()
    _makers[id(array)] = make
    weakref.finalize(array, _forget, id(array)).atexit = False
    return array


def _forget(key: int) -> None:
    del _makers[key]
    _successors.pop(key, None)
