"""Pads and trims through host memory. `jnp.pad` and `y[:n]` would compile once per size."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _jax

Move = Callable[[Any], Any]

HOST_PLATFORMS = frozenset(["cpu"])
# On a CPU, XLA uses a buffer in place if it is aligned so. Any other it copies.
_ALIGNMENT = 64
_BYTES_WORTH_ALIGNING = 2**16
BYTES_WORTH_FREEING = 2**12
_MOST_KEPT_BY_A_VIEW = 4


@functools.lru_cache(maxsize=4096)
def front(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype)


def is_on_accelerator(array: Any) -> bool:
    return (
        isinstance(array, jax.Array) and next(iter(array.devices())).platform not in HOST_PLATFORMS
    )


def raw(array: Any) -> np.ndarray:
    """The data on the host, and for PRNG keys the bits. On CPU this is a view."""
    if isinstance(array, jax.Array) and is_key(array.dtype):
        array = jax.random.key_data(array)
    return np.asarray(array)


def as_keys(bits: Any, dtype: Any) -> jax.Array:
    return wrapped(jax.device_put(bits), dtype)


def wrapped(bits: jax.Array, dtype: Any) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(bits, dtype=dtype)
    return keys


def stacked(arrays: Sequence[Any]) -> Any:
    dtype = arrays[0].dtype
    return as_keys(np.array([*map(raw, arrays)]), dtype) if is_key(dtype) else np.array(arrays)


def padder(shape: tuple[int, ...], capacity: Sequence[int], dtype: Any) -> Move:
    """A function that copies an array of `shape` to the front of new zeros of shape `capacity`."""
    data = front(shape)

    def pad(array: Any) -> np.ndarray:
        # Always a new buffer: JAX may still be reading the last one.
        padded = np.zeros(capacity, dtype)
        padded[data] = np.asarray(array)
        return padded

    def pad_large(array: Any) -> np.ndarray:
        padded = _aligned_empty(capacity, dtype)
        padded[data] = np.asarray(array)
        for axis, length in enumerate(shape):
            padded[*data[:axis], length:] = 0
        return padded

    def pad_keys(keys: jax.Array) -> jax.Array:
        bits = raw(keys)
        padded = np.zeros((*capacity, *bits.shape[len(capacity) :]), bits.dtype)
        padded[data] = bits
        return as_keys(padded, dtype)

    if is_key(dtype):
        return pad_keys
    return pad if math.prod(capacity) * dtype.itemsize < _BYTES_WORTH_ALIGNING else pad_large


def _aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def copied(array: np.ndarray) -> np.ndarray:
    """A copy that XLA can use in place, unless it is small."""
    if array.nbytes < _BYTES_WORTH_ALIGNING:
        return array.copy()
    copy = _aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy.view(type(array))


def cutter(shape: tuple[int, ...], whole: Any) -> Move:
    """A function that takes the front `shape` of an array like `whole`.

    A view would keep all of that array alive, so a small part of a large one is copied.
    """
    index = front(shape)
    if whole.size > _MOST_KEPT_BY_A_VIEW * math.prod(shape) and whole.nbytes > BYTES_WORTH_FREEING:
        return lambda array: array[index].copy()
    return operator.itemgetter(index)


def zeros_like(array: Any) -> Any:
    aval = jax.typeof(array)
    if not is_key(aval.dtype):
        return np.zeros(aval.shape, aval.dtype)
    bits = jax.random.key_data(array)
    return as_keys(np.zeros(bits.shape, bits.dtype), aval.dtype)


def maker(shape: Sequence[int], like: jax.Array) -> Move:
    """A function that makes host data a JAX array of `shape`, otherwise like `like`."""
    if not is_key(like.dtype):
        aval = _jax.ShapedArray(tuple(shape), like.dtype, like.weak_type)
        return _jax.array_maker(aval, like)
    bits, dtype = jax.random.key_data(like), like.dtype
    make_bits = maker((*shape, *bits.shape[like.ndim :]), bits)
    return lambda data: as_keys(make_bits(data), dtype)


def resizer(like: jax.Array, shape: tuple[int, ...]) -> Move:
    """A function that cuts or zero-pads the end of each axis of an array on one device."""
    kept, make = tuple(map(min, like.shape, shape)), maker(shape, like)
    if kept == shape and like.shape != shape:
        cut, read = cutter(shape, like), raw if is_key(like.dtype) else np.asarray
        return lambda array: make(cut(read(array)))

    def resize(array: jax.Array) -> Any:
        data = raw(array)
        resized = np.zeros((*shape, *data.shape[len(shape) :]), data.dtype)  # keys have more axes
        resized[front(kept)] = data[front(kept)]
        return make(resized)

    return resize


def repeated(data: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A copy that is repeated or cut along each axis."""
    data = data.copy()
    for axis, size in enumerate(shape):
        if not data.shape[axis]:
            data = np.zeros((*data.shape[:axis], 1, *data.shape[axis + 1 :]), data.dtype)
        data = np.take(data, np.arange(size), axis, mode="wrap")
    return data
