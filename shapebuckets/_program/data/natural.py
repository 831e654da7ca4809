"""Makes `x[mask]`, `jnp.arange(k)` and the like trace as people write them.

`HOOKS` are installed only for a second trace, after the first has raised just as `jit` would. They
send each operation that JAX would refuse to a method of `_Answers`, which makes a data size for it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import errors
from ..._jax.data_sizes import hooks_for
from ..symbolic.symbols import is_symbol
from .datasize import current, data_sizes, is_traced, size_of
from .selection import slice_positions, sliced, true_positions


def _is_traced_integer(value: Any) -> bool:
    return is_traced(value) and not value.shape and jnp.issubdtype(value.dtype, np.integer)


class _Answers:
    """What the hooks call. A parameter named `plain_...` is JAX's original function."""

    def is_traced(self, value: Any) -> bool:
        return is_traced(value)

    def is_traced_integer(self, value: Any) -> bool:
        return _is_traced_integer(value)

    def is_symbol(self, value: Any) -> bool:
        return is_symbol(value)

    def size_if_traced(self, value: Any, ceiling: Any = None) -> Any:
        return size_of(value, ceiling) if _is_traced_integer(value) else value

    def nonzero(self, mask: Any) -> Sequence[jax.Array]:
        return true_positions(data_sizes("nonzero"), mask)

    def bin_count(self, x: Any, minlength: Any) -> Any:
        sizes = data_sizes("bincount")

        def count() -> Any:
            largest = jnp.maximum(x.astype(int), 0).max(initial=-1)
            needed = jnp.maximum(largest, largest + 1)  # which does not wrap around
            return sizes.define(jnp.maximum(needed, minlength), None, is_in_range=True)

        return sizes.once("bincount", (x, minlength), count) if is_traced(x) else count()

    def get(self, plain_get: Callable[..., Any], x: Any, index: Any) -> Any:
        items = _without_masks(index, x.shape)
        if items is None:
            return plain_get(x, index)
        for i, axis in _traced_slices(items, x.ndim):
            x, items[i] = sliced(data_sizes("a slice"), x, axis, items[i]), slice(None)
        return plain_get(x, tuple(items))

    def update(self, plain_update: Callable[..., Any], x: Any, index: Any) -> Any:
        items = _without_masks(index, np.shape(x))
        if items is None:
            return plain_update(x, index)
        for i, axis in _traced_slices(items, np.ndim(x)):
            # Take the slice out, update that, and put it back.
            x, sizes, bounds, items[i] = (
                jnp.asarray(x),
                data_sizes("a slice"),
                items[i],
                slice(None),
            )
            part = self.update(plain_update, sliced(sizes, x, axis, bounds), tuple(items))
            rows = slice_positions(sizes, bounds, x.shape[axis])
            return x.at[*[slice(None)] * axis, rows].set(part, unique_indices=True)
        return plain_update(x, tuple(items))

    def repeat(self, repeats: Any, x: Any, axis: int, total: Any) -> tuple[Any, Any]:
        """The repeats and the total length that JAX is to be given."""
        if total is not None or not is_traced(repeats):
            return repeats, self.size_if_traced(total)
        if not repeats.ndim and x.ndim:
            return self.size_if_traced(repeats), None
        sizes, length = data_sizes("repeat"), x.shape[axis]

        def count() -> Any:
            counts = jnp.broadcast_to(repeats.ravel(), (length,))
            return sizes.define(counts.sum(), None, is_in_range=False)

        return repeats, sizes.once("repeat", (repeats, length), count)

    def arange(
        self, plain_arange: Callable[..., Any], start: Any, stop: Any, step: Any, dtype: Any
    ) -> Any:
        given = [each for each in (start, stop, step) if each is not None]
        if not any(map(is_traced, given)) or any(map(np.ndim, given)):
            return plain_arange(start, stop, step, dtype)
        dtype = dtype or jnp.result_type(*given)
        if len(given) == 1 and _is_traced_integer(start):
            return plain_arange(size_of(start), None, None, dtype)
        start, stop = (0, start) if stop is None else (start, stop)
        # As in JAX, a range of 16-bit floats is worked out in float32 if it has a step.
        is_narrow = jnp.issubdtype(dtype, np.floating) and jnp.finfo(dtype).bits < 32
        wide = np.float32 if is_narrow and step is not None else dtype
        step = 1 if step is None else step
        if jnp.issubdtype(jnp.result_type(*given), np.integer):
            count = -((jnp.asarray(start).astype(int) - stop) // step)
        else:
            # XLA would turn a division by a constant into a product, which rounds otherwise.
            count = jnp.ceil(jnp.divide(*lax.optimization_barrier((stop - start, step)))).astype(
                int
            )
        # A step of zero is an error, which a negative size is too.
        count = jnp.where(step == 0, -1, jnp.maximum(count, 0))
        steps = jnp.asarray(step).astype(wide) * lax.iota(wide, size_of(count))
        return (jnp.asarray(start).astype(wide) + steps).astype(dtype)


HOOKS = hooks_for(_Answers(), is_wanted=lambda: (sizes := current.get()) and sizes.are_allowed)


def _is_traced_mask(item: Any) -> bool:
    return is_traced(item) and item.dtype == bool and item.ndim > 0


def _is_traced_slice(item: Any) -> bool:
    if type(item) is not slice or is_traced(item.step):
        return False
    bounds = [bound for bound in (item.start, item.stop) if is_traced(bound)]
    return bool(bounds) and all(map(_is_traced_integer, bounds))


def _first_axes(index: Sequence[Any], rank: int) -> list[int]:
    """The axis at which each item of an index begins."""

    def width(item: Any) -> int:
        if item is None or item is ...:
            return 0
        array = jnp.asarray(item) if type(item) in (bool, list) else item
        return array.ndim if getattr(array, "dtype", None) == np.bool_ else 1

    widths = [*map(width, index)]
    widths = [
        rank - sum(widths) if item is ... else n for item, n in zip(index, widths, strict=True)
    ]
    if sum(widths) > rank or min(widths) < 0:
        raise IndexError(f"Too many indices: the array is {rank}-dimensional")
    return np.cumsum([0, *widths[:-1]]).tolist()  # type: ignore[no-any-return]


def _without_masks(idx: Any, shape: tuple[Any, ...]) -> list[Any] | None:
    """The index with positions for each traced mask. None if JAX can take it as it is."""
    index = [*idx] if isinstance(idx, tuple) else [idx]
    if not any(_is_traced_mask(item) or _is_traced_slice(item) for item in index):
        return None
    expanded: list[Any] = []
    for item, axis in zip(index, _first_axes(index, len(shape)), strict=True):
        if not _is_traced_mask(item):
            expanded.append(item)
            continue
        sizes = data_sizes("a boolean index")
        if item.shape == (covered := shape[axis : axis + item.ndim]):
            expanded += true_positions(sizes, item)
        else:
            raise IndexError(
                "boolean index did not match shape of indexed array: "
                f"got {item.shape}, expected {covered}"
            )
    return expanded


def _traced_slices(index: list[Any], rank: int) -> Iterator[tuple[int, int]]:
    """The place in the index of each slice with a traced bound, and its axis."""
    axes = _first_axes(index, rank)
    return ((i, axes[i]) for i, item in enumerate(index) if _is_traced_slice(item))


def suggest_as_size(error: Exception) -> None:
    """Add advice on `sb.as_size` to a JAX error that no hook could prevent."""
    if error.args and errors.wants_a_value(error):
        error.args = (
            f"{error.args[0]}\n\nIn a bucketed function, `sb.as_size(k)` makes a traced integer a "
            "size, and `sb.compress(mask, x)` selects by a traced mask. To index a NumPy array "
            "by either, write `jnp.asarray(table)[...]`.",
            *error.args[1:],
        )
