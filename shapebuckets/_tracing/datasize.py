"""`prefix` and `compress`: arrays whose length depends on data."""

import contextvars
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from .. import _jax
from .session import Session
from .symbols import SymbolicInt, is_symbol, term_of

define_size_p = jex.Primitive("define_size")
"""Gives a data size its value. It returns 0, as the slice's start, so that it is not dead code."""
define_size_p.def_abstract_eval(lambda _length, *, name: _jax.ShapedArray((), np.int32))


class NeedsData(TypeError):
    """A length depends on traced data, and no bucketed trace is there to carry it."""


class DataSizes:
    """The data sizes of one trace. One mask gives one size, so `x[mask] * y[mask]` lines up."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[tuple[int, Any], tuple[Any, SymbolicInt, jax.Array]] = {}

    def slice(self, x: jax.Array, axis: int, length: jax.Array, origin: Any) -> jax.Array:
        ceiling = term_of(x.shape[axis])
        key = id(origin), ceiling
        if key not in self._known:
            variable = self._session.new_data_size(ceiling)
            start = define_size_p.bind(length.astype(np.int32), name=variable.text)
            self._known[key] = origin, SymbolicInt(variable, self._session), start
        _, size, start = self._known[key]
        sizes: list[Any] = [size if i == axis else d for i, d in enumerate(x.shape)]
        return lax.dynamic_slice(x, [start] * x.ndim, sizes, allow_negative_indices=False)


current: contextvars.ContextVar[DataSizes | None] = contextvars.ContextVar("sizes", default=None)


def prefix(x: ArrayLike, length: ArrayLike, axis: int = 0) -> jax.Array:
    """`x[:length]` along `axis`, where inside a bucketed function `length` may be traced.

    As in a slice, a length past the end gives all of `x` and a negative one counts from the end.
    """
    x = jnp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(length) or not jnp.issubdtype(jnp.result_type(length), jnp.integer):
        raise TypeError(f"prefix: length must be one integer, not {jax.typeof(length)}")
    known = length if is_symbol(length) else _concrete(length)
    if known is not None:
        return x[(slice(None),) * axis + (slice(known),)]
    size, signed = x.shape[axis], jnp.asarray(length).astype(int)
    clamped = jnp.clip(jnp.where(signed < 0, signed + size, signed), 0, size)
    return _data_sizes("prefix").slice(x, axis, clamped, origin=length)


def compress(mask: ArrayLike, x: ArrayLike, axis: int = 0) -> jax.Array:
    """`x[mask]` along `axis`, where inside a bucketed function the boolean `mask` may be traced."""
    keep, x = jnp.asarray(mask), jnp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    if keep.dtype != bool or keep.shape != (x.shape[axis],):
        raise TypeError(
            f"compress: mask must be bool[{x.shape[axis]}] to match axis {axis} of x, "
            f"not {jax.typeof(keep)}"
        )
    known = _concrete(mask)
    if known is not None:
        return jnp.take(x, np.flatnonzero(known), axis)
    size = x.shape[axis]
    if size == 0:
        return x
    slots = jnp.where(keep, jnp.cumsum(keep) - 1, size)
    order = jnp.zeros(size, int).at[slots].set(jnp.arange(size), mode="drop")
    # Slicing the indices, not the rows, keeps the rows that are left out of any gradient.
    kept = _data_sizes("compress").slice(order, 0, keep.sum(), origin=mask)
    return lax.gather(
        x,
        kept[:, None],
        lax.GatherDimensionNumbers(tuple(i for i in range(x.ndim) if i != axis), (axis,), (axis,)),
        [1 if i == axis else d for i, d in enumerate(x.shape)],
        mode="clip",
    )


def _concrete(value: Any) -> Any:
    """The value on the host, if it has one yet."""
    known = value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value
    return None if known is None else np.asarray(known)[()]


def _data_sizes(function: str) -> DataSizes:
    sizes = current.get()
    if sizes is None:
        raise NeedsData(
            f"sb.{function} got traced data outside a bucketed call, so its result has no shape. "
            "Put @sb.bucketed outermost, around any jit, vmap or scan."
        )
    return sizes
