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
ForAnyShape = Callable[[tuple[int, ...]], Move]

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


def padder(capacity: tuple[int, ...], dtype: Any, passes_a_full_array: bool = False) -> Move:
    """A function that copies an array to the front of new zeros of shape `capacity`."""

    def pad(array: Any) -> Any:
        if (shape := array.shape) == full:
            return array
        # Always a new buffer: JAX may still be reading the last one.
        padded = np.zeros(capacity, dtype)
        padded[front(shape)] = np.asarray(array)
        return padded

    def pad_large(array: Any) -> Any:
        if (shape := array.shape) == full:
            return array
        padded, data = _aligned_empty(capacity, dtype), front(shape)
        padded[data] = np.asarray(array)
        for axis, length in enumerate(shape):
            padded[*data[:axis], length:] = 0
        return padded

    def pad_keys(keys: jax.Array) -> jax.Array:
        if keys.shape == full:
            return keys
        bits = raw(keys)
        padded = np.zeros((*capacity, *bits.shape[len(capacity) :]), bits.dtype)
        padded[front(keys.shape)] = bits
        return as_keys(padded, dtype)

    full = capacity if passes_a_full_array else None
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


def cutter(shape: tuple[int, ...], whole: tuple[int, ...], itemsize: int) -> Move:
    """A function that takes the front `shape` of an array of shape `whole`.

    A view would keep all of that array alive, so a small part of a large one is copied.
    """
    index = front(shape)
    if is_cut_by_copying(math.prod(shape) * itemsize, math.prod(whole) * itemsize):
        return lambda array: array[index].copy()
    return operator.itemgetter(index)


def is_cut_by_copying(kept_bytes: float, whole_bytes: float) -> bool:
    return whole_bytes > max(_MOST_KEPT_BY_A_VIEW * kept_bytes, BYTES_WORTH_FREEING)


def zeros_like(array: Any) -> Any:
    aval = jax.typeof(array)
    if not is_key(aval.dtype):
        return np.zeros(aval.shape, aval.dtype)
    bits = jax.random.key_data(array)
    return as_keys(np.zeros(bits.shape, bits.dtype), aval.dtype)


def makers(like: jax.Array) -> ForAnyShape:
    """For each shape, a function that makes host data a JAX array that is otherwise like `like`."""
    if not is_key(dtype := like.dtype):
        return _jax.array_makers(like, dtype, like.weak_type)
    bits = jax.random.key_data(like)
    of_bits, trailing = makers(bits), bits.shape[like.ndim :]

    def for_keys(shape: tuple[int, ...]) -> Move:
        make_bits = of_bits((*shape, *trailing))
        return lambda data: as_keys(make_bits(data), dtype)

    return for_keys


def uncommitted(data: np.ndarray, weak_type: bool) -> jax.Array:
    """Host data as an array on the default device. `jax.device_put` cannot make a weak type."""
    make = _jax.array_makers(jax.device_put(False), data.dtype, weak_type)
    return make(data.shape)(data)


def trimmer(like: jax.Array) -> ForAnyShape:
    """For each shape, a function that cuts an array like this one. It does not keep `like`."""
    maker, whole, itemsize = makers(like), like.shape, like.dtype.itemsize
    read = raw if is_key(like.dtype) else np.asarray

    def for_shape(shape: tuple[int, ...]) -> Move:
        make, cut = maker(shape), cutter(shape, whole, itemsize)
        return lambda array: make(cut(read(array)))

    return for_shape


def resizer(like: jax.Array, shape: tuple[int, ...]) -> Move:
    """A function that cuts or zero-pads the end of each axis of an array on one device."""
    kept = tuple(map(min, like.shape, shape))
    if kept == shape and like.shape != shape:
        return trimmer(like)(shape)
    make = makers(like)(shape)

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
