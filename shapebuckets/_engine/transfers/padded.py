"""`Padded`: an array that stays on the device between calls, with room to grow."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from ... import _jax
from ..._jax import host_arrays
from ..._jax.meshes import shard_count
from ..._observe import totals
from ..._sizes.ladders import DEFAULT
from ..._sizes.spec import Spec
from ..._tables import remember
from . import resizing

_MOST_DELETED = 256
_deleted: dict[Any, jax.Array] = {}
"""A deleted array of each type. It has a shape and a dtype, and holds no memory."""


class _Account:
    """The `resizing.Account` for making and unpadding a `Padded`, outside any bucketed call."""

    is_thrifty = False

    def may_compile(self) -> bool:
        return _jax.outside_any_trace()

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def note_round_trip(self) -> None:
        totals.padded_round_trips.value += 1


account = _Account()


class Padded:
    """A device array with spare capacity, which always holds zeros. It is a pytree leaf.

    Bucketed functions take it in place of an array, and with `returns="padded"` return it, with
    no padding, trimming or copying in between.
    """

    __slots__ = ("_axes", "_buffer", "_shape", "_spares")

    def __init__(self, array: ArrayLike, spec: str) -> None:
        """Copy `array` to the device, with room along the axes that `spec` names."""
        source = array._live_buffer() if isinstance(array, Padded) else array
        if not isinstance(source, jax.Array):
            array = source = np.asarray(source)
        shape = np.shape(array)
        names = Spec.parse(spec, "Padded").axes(shape, "the array")
        capacity = [DEFAULT.rung(n) if name else n for name, n in zip(names, shape, strict=True)]
        sharding = getattr(source, "sharding", None)
        capacity = [n + -n % shard_count(sharding, axis) for axis, n in enumerate(capacity)]
        self._buffer: jax.Array = _resized(source, tuple(capacity))
        self._shape: tuple[int, ...] = shape
        self._axes = tuple(axis for axis, name in enumerate(names) if name)
        self._spares: Sequence[jax.Array] = ()
        """The output buffers of its batch's spare slots. The next batch can donate them."""

    @classmethod
    def _of(cls, buffer: jax.Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Padded":
        padded = object.__new__(cls)
        padded._buffer, padded._shape, padded._axes = buffer, shape, axes
        padded._spares = ()
        return padded

    @property
    def shape(self) -> tuple[int, ...]:
        """The true shape."""
        return self._shape

    @property
    def capacity(self) -> tuple[int, ...]:
        """The shape that it has on the device."""
        return self._buffer.shape

    @property
    def dtype(self) -> Any:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def unpad(self) -> jax.Array:
        """The data as an ordinary JAX array, which outlives a donation of this one."""
        return _resized(self._live_buffer(), self._shape)

    def block_until_ready(self) -> "Padded":
        self._live_buffer().block_until_ready()
        return self

    def __len__(self) -> int:
        return self._shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # A view would stop XLA from updating the buffer in place once it is donated.
        view = np.asarray(self._live_buffer())[host_arrays.front(self._shape)]
        return np.array(view, dtype, copy=copy is not False)

    def __repr__(self) -> str:
        state = ", donated" if self._buffer.is_deleted() else ""
        return f"Padded(shape={self._shape}, capacity={self.capacity}, dtype={self.dtype}{state})"

    def _aval(self) -> _jax.Aval:
        return _jax.ShapedArray(self._shape, self.dtype, jax.typeof(self._buffer).weak_type)

    def _take_spares(self) -> Sequence[jax.Array]:
        spares, self._spares = self._spares, ()
        return spares

    def _mark_donated(self) -> None:
        """After a donation, delete the buffer and point at a shared deleted array of its type.

        This frees the array object now, while the device is busy. Freeing an array releases the
        GIL. If that were left until after a batched step, threads that each drop a whole cache
        would switch at every leaf.
        """
        buffer, self._spares = self._buffer, ()
        if not buffer.is_deleted():
            buffer.delete()
        if (stand_in := _deleted.get(buffer.aval)) is None:
            remember(_deleted, buffer.aval, stand_in := buffer, _MOST_DELETED)
        self._buffer = stand_in

    def _live_buffer(self) -> jax.Array:
        if self._buffer.is_deleted():
            raise RuntimeError(
                f"this Padded of shape {self._shape} was donated to an earlier call, which took "
                "its memory; use the one that the call returned, or do not donate it"
            )
        return self._buffer


def _resized(source: Any, shape: tuple[int, ...]) -> jax.Array:
    """A new device array: `source`, cut or zero-padded at the end of each axis."""
    if not isinstance(source, jax.Array):
        padded = host_arrays.padder(shape, source.dtype)(source)
        return cast(jax.Array, jax.device_put(padded))
    if source.shape == shape and _jax.outside_any_trace():
        return cast(jax.Array, jax.device_put(source, may_alias=False))
    return cast(jax.Array, resizing.resizer(source, shape, account)(source))


def host_data(leaf: Any) -> np.ndarray:
    """A leaf's data on the host, without a `Padded`'s padding. On CPU this is a view."""
    if isinstance(leaf, Padded):
        return host_arrays.raw(leaf._live_buffer())[host_arrays.front(leaf.shape) or ...]
    return host_arrays.raw(leaf)


def unpadded(leaf: Any) -> Any:
    return leaf.unpad() if isinstance(leaf, Padded) else leaf


def held_array(leaf: Any) -> Any:
    """A `Padded`'s whole buffer, with no copy; any other leaf as it is."""
    return leaf._buffer if type(leaf) is Padded else leaf
