"""A padded array with its true shape, and the means to mask it."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .origin import UNKNOWN, Origin
from .size import Dim, Shape, Size, Unmaskable, length, varies


@dataclass(frozen=True, eq=False)
class Operand:
    array: jax.Array
    """The data, padded to the capacity of each axis."""
    shape: Shape
    """An int for each fixed axis and a `Size` for each varying one."""
    zero_padded: bool = False
    """Whether all the padding is known to be zero, so that masking with zero can be skipped."""
    origin: Origin = UNKNOWN

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_clean(self) -> bool:
        return self.zero_padded or not varies(*self.shape)

    def moved_to(self, space: Any = jax.memory.Space.Device) -> "Operand":
        """In a memory space. Masks are made in the device's, and JAX does not mix two."""
        if not isinstance(self.array, jax.Array) or jax.typeof(self.array).memory_space == space:
            return self
        return replace(self, array=jax.device_put(self.array, space))

    def varying_axes(self, among: Iterable[int] | None = None) -> list[int]:
        axes = range(self.ndim) if among is None else among
        return [axis % self.ndim for axis in axes if isinstance(self.shape[axis], Size)]

    def mask(self, axes: Iterable[int] | None = None) -> jax.Array:
        """False in the padding of `axes` (by default, of all), and True elsewhere."""
        shape = self.array.shape
        inside = [before(self.shape[axis], shape, axis) for axis in self.varying_axes(axes)]
        return functools.reduce(lax.bitwise_and, inside) if inside else lax.full(shape, True)

    def filled(self, value: Any, axes: Iterable[int] | None = None) -> jax.Array:
        """The array with `value` in the padding of `axes` (by default, of all)."""
        varying = self.varying_axes(axes)
        is_zero = type(value) is int and value == 0
        if varying and is_zero and not has_zero(self.dtype):
            raise Unmaskable(f"{self.dtype} has no zero to pad with", "convert it to a wider type")
        if not varying or (self.zero_padded and is_zero):
            return self.array
        return where(self.mask(varying), self.array, value)


def positions(shape: Sequence[int], axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, tuple(shape), axis % len(shape))


def before(end: Dim, shape: Sequence[int], axis: int) -> jax.Array:
    return lax.lt(positions(shape, axis), jnp.asarray(length(end), np.int32))


def where(mask: jax.Array, array: jax.Array, otherwise: Any) -> jax.Array:
    """Like `jnp.where`, but never changing the dtype."""
    if not isinstance(otherwise, jax.Array):
        otherwise = scalar(otherwise, array.dtype)
    otherwise = jnp.broadcast_to(otherwise, array.shape)
    if any((sharding := jax.typeof(array).sharding).spec):  # on an explicit mesh they must match
        mask, otherwise = jax.sharding.reshard((mask, otherwise), sharding)
    return lax.select(mask, array, otherwise)


def scalar(value: Any, dtype: Any) -> jax.Array:
    if dtype == jax.dtypes.float0:
        raise Unmaskable("the gradient of an integer array holds no values", "leave it out")
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return lax.full((), value if is_key else np.asarray(value, dtype), dtype)


@functools.cache
def has_zero(dtype: Any) -> bool:
    """`float8_e8m0fnu` holds only positive powers of two, and turns 0 into NaN."""
    return not jnp.issubdtype(dtype, np.floating) or bool(np.asarray(0.0).astype(dtype) == 0)


def has_sign(dtype: Any) -> bool:
    """The float8 types whose names end in `fnu` have no sign bit."""
    return not jnp.issubdtype(dtype, np.floating) or float(jnp.finfo(dtype).min) < 0


def lowest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return False
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).min
    return -highest(dtype) if has_sign(dtype) else float(jnp.finfo(dtype).min)


def highest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return True
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).max
    if not jnp.issubdtype(dtype, np.inexact):
        raise Unmaskable(f"values of type {dtype} have no order")
    if jnp.issubdtype(dtype, np.complexfloating):
        return complex(np.inf, np.inf)
    has_infinity = np.isinf(np.asarray(np.inf).astype(dtype))  # most float8 types have none
    return np.inf if has_infinity else float(jnp.finfo(dtype).max)
