"""Makes `x[mask]`, `jnp.arange(k)` and the like trace as people write them.

These hooks are in place only for a second trace, after the first has raised just as `jit` would,
and each changes only the arguments that JAX was about to refuse. Each stands in for a private
helper, so JAX's own function goes on from there, with a symbolic size in place of the tracer.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import hooks
from ..._jax.patches import Original
from ..symbolic.symbols import is_symbol
from .datasize import current, data_sizes, is_traced, size_of
from .selection import slice_positions, sliced, true_positions

# These ask for a concrete array, but need no more of it than a boolean index does.
_SELECTING = ("jnp.compress", "jnp.unique", "union1d", "setdiff1d")
_WANT_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _is_traced_integer(value: Any) -> bool:
    return is_traced(value) and not value.shape and jnp.issubdtype(value.dtype, np.integer)


def _size_if_traced(value: Any, ceiling: Any = None) -> Any:
    return size_of(value, ceiling) if _is_traced_integer(value) else value


def _dimension(original: Original, dim: Any) -> Any:
    if is_traced(dim) and (caller := hooks.Caller()).name == "top_k":
        return original(_top_count(caller))
    return original(_size_if_traced(dim))


def _concrete(original: Original, force: Any, val: Any, context: str = "") -> Any:
    caller = hooks.Caller()
    if caller.name == "bincount" and caller["length"] is None:
        x, minlength = caller["x"], caller["minlength"]
        # JAX takes the larger of `minlength` and what `x` needs, so the first is made the answer.
        if force is operator.index and (is_traced(x) or is_traced(minlength)):
            return _bin_count(x, minlength)
        if force is not operator.index and (is_traced(x) or is_symbol(minlength)):
            return np.zeros(0, int)
    if not is_traced(val):
        return original(force, val, context)
    if caller.name == "nonzero" and caller["size"] is None:
        return _Found(true_positions(data_sizes("nonzero"), caller["mask"]))
    if force in (operator.index, int) and _is_traced_integer(val):
        return size_of(val)
    if force is None and any(name in context for name in _SELECTING):
        return val
    return original(force, val, context)


def _truth(original: Original, aval: Any, tracer: Any) -> Any:
    """Answers the two checks of an argument that JAX writes as an `if` on a traced value."""
    caller = hooks.Caller()
    if caller.name == "top_k" and _is_traced_integer(caller["k"]):
        return _top_count(caller) < 0
    if caller.name == "compress" and caller["size"] is None:
        extra = caller["extra"]  # the part of the condition that lies past the array's end
        return bool(extra.size and size_of(extra.sum(), extra.size))
    return original(aval, tracer)


def _top_count(top_k: hooks.Caller) -> Any:
    return _size_if_traced(top_k["k"], np.shape(top_k["operand"])[top_k["axis"]])


def _bin_count(x: Any, minlength: Any) -> Any:
    sizes = data_sizes("bincount")

    def count() -> Any:
        largest = jnp.maximum(x.astype(int), 0).max(initial=-1)
        needed = jnp.maximum(largest, largest + 1)  # which does not wrap around
        return sizes.define(jnp.maximum(needed, minlength), None, is_in_range=True)

    return sizes.once("bincount", (x, minlength), count) if is_traced(x) else count()


def _get(original: Original, arr: Any, idx: Any, **options: Any) -> Any:
    index = _without_masks(idx, arr.shape)
    if index is None:
        return original(arr, idx, **options)
    for i, axis in _traced_slices(index, arr.ndim):
        arr, index[i] = sliced(data_sizes("a slice"), arr, axis, index[i]), slice(None)
    return original(arr, tuple(index), **options)


def _update(original: Original, x: Any, idx: Any, y: Any, *rest: Any, **options: Any) -> Any:
    index = _without_masks(idx, np.shape(x))
    if index is None:
        return original(x, idx, y, *rest, **options)
    for i, axis in _traced_slices(index, np.ndim(x)):
        # Take the slice out, update that, and put it back.
        x, sizes, bounds, index[i] = jnp.asarray(x), data_sizes("a slice"), index[i], slice(None)
        part = _update(original, sliced(sizes, x, axis, bounds), tuple(index), y, *rest, **options)
        rows = slice_positions(sizes, bounds, x.shape[axis])
        return x.at[*[slice(None)] * axis, rows].set(part, unique_indices=True)
    return original(x, tuple(index), y, *rest, **options)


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


class _Found:
    """The count that `nonzero` is given. It takes our positions to the helper that finds them.

    JAX's own way flattens the mask, and takes paths of its own for the counts 0 and 1.
    """

    def __init__(self, positions: Sequence[jax.Array]) -> None:
        self.positions = iter(positions)

    def __eq__(self, other: object) -> bool:
        """JAX 0.10 has no such helper, but for a count of 0 it calls `zeros` once for each axis."""
        return other == 0


def _nonzero(original: Original, *args: Any, **options: Any) -> Any:
    if type(found := options.get("size")) is _Found:
        return tuple(each.astype(options["dtype"]) for each in found.positions)
    if args and type(args[0]) is _Found:
        return next(args[0].positions)
    return original(*args, **options)


def _repeat(original: Original, repeats: Any, a: Any, *, axis: int, **options: Any) -> Any:
    if (given := options.get("total_repeat_length")) is not None:
        options["total_repeat_length"] = _size_if_traced(given)
    elif is_traced(repeats) and not repeats.ndim and a.ndim:
        repeats = _size_if_traced(repeats)
    elif is_traced(repeats):
        sizes, length = data_sizes("repeat"), a.shape[axis]

        def total() -> Any:
            counts = jnp.broadcast_to(repeats.ravel(), (length,))
            return sizes.define(counts.sum(), None, is_in_range=False)

        options["total_repeat_length"] = sizes.once("repeat", (repeats, length), total)
    return original(repeats, a, axis=axis, **options)


def _arange(
    original: Original, start: Any, stop: Any, step: Any, dtype: Any, **options: Any
) -> Any:
    given = [each for each in (start, stop, step) if each is not None]
    if not any(map(is_traced, given)) or any(map(np.ndim, given)):
        return original(start, stop, step, dtype, **options)
    dtype = dtype or jnp.result_type(*given)
    if len(given) == 1 and _is_traced_integer(start):
        return original(size_of(start), None, None, dtype, **options)
    start, stop = (0, start) if stop is None else (start, stop)
    # As in JAX, a range of 16-bit floats is worked out in float32 if it has a step.
    is_narrow = jnp.issubdtype(dtype, np.floating) and jnp.finfo(dtype).bits < 32
    wide = np.float32 if is_narrow and step is not None else dtype
    step = 1 if step is None else step
    if jnp.issubdtype(jnp.result_type(*given), np.integer):
        count = -((jnp.asarray(start).astype(int) - stop) // step)
    else:
        # XLA would turn a division by a constant into a multiplication, which rounds otherwise.
        count = jnp.ceil(jnp.divide(*lax.optimization_barrier((stop - start, step)))).astype(int)
    # A step of zero is an error, which a negative size is too.
    count = jnp.where(step == 0, -1, jnp.maximum(count, 0))
    steps = jnp.asarray(step).astype(wide) * lax.iota(wide, size_of(count))
    return (jnp.asarray(start).astype(wide) + steps).astype(dtype)


def _with_sizes(original: Original, *args: Any, **options: Any) -> Any:
    """For a helper whose last argument is a shape."""
    *others, shape = args
    return original(*others, jax.tree.map(_size_if_traced, shape), **options)


def _top_k(original: Original, operand: Any, *, k: Any, **params: Any) -> Any:
    return original(operand, k=_size_if_traced(k), **params)


def _slice(original: Original, operand: Any, **params: Any) -> Any:
    for name in ("start_indices", "limit_indices"):
        # JAX reports a wrong number of bounds.
        lengths = itertools.chain(np.shape(operand), itertools.repeat(None))
        params[name] = tuple(map(_size_if_traced, params[name], lengths))
    return original(operand, **params)


HOOKS = hooks.Hooks(
    {
        hooks.DIMENSION: _dimension,
        hooks.CONCRETE: _concrete,
        hooks.TRUTH: _truth,
        hooks.GET: _get,
        hooks.UPDATE: _update,
        hooks.NONZERO: _nonzero,
        hooks.ARANGE: _arange,
        hooks.REPEAT: _repeat,
        hooks.SPLIT: _with_sizes,
        hooks.DRAWS: _with_sizes,
        hooks.SLICE: _slice,
        hooks.TOP_K: _top_k,
    },
    is_wanted=lambda: (sizes := current.get()) and sizes.are_allowed,
)


def suggest_as_size(error: Exception) -> None:
    """Add the way out to an error of JAX's that no hook could prevent."""
    blames_a_tracer = re.search(r"Tracer\W+u?int\d+\[\]|unhashable type: '\w+Tracer'", str(error))
    if error.args and (type(error) in _WANT_A_VALUE or blames_a_tracer):
        error.args = (
            f"{error.args[0]}\n\nIn a bucketed function, `sb.as_size(k)` makes a traced integer a "
            "size, and `sb.compress(mask, x)` selects by a traced mask. To index a NumPy array "
            "by either, write `jnp.asarray(table)[...]`.",
            *error.args[1:],
        )
