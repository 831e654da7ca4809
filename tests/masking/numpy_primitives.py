"""Eager JAX with NumPy behind its common primitives, so that a new shape compiles nothing.

Any other primitive runs in XLA as usual. A mistake here costs only time, as long as `jit` settles
each disagreement.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax._src import ad_util, lax_reference
from jax._src.array import ArrayImpl


def windows(array_shape, indices, shape, window_axes, indexed_axes, batch_axes, sizes):
    """For a gather or a scatter: each window's place in `shape`, its slices, and if it fitted."""
    outer = [axis for axis in range(len(shape)) if axis not in window_axes]
    for position in np.ndindex(indices.shape[:-1]):
        starts, place = [0] * len(array_shape), [slice(None)] * len(shape)
        for axis, start in zip(indexed_axes, indices[position].tolist(), strict=True):
            starts[axis] = start
        for axis, of_indices in batch_axes:
            starts[axis] = position[of_indices]
        for axis, i in zip(outer, position, strict=True):
            place[axis] = i
        moved = [max(min(s, n - w), 0) for s, n, w in zip(starts, array_shape, sizes, strict=True)]
        slices = tuple(slice(s, s + w) for s, w in zip(moved, sizes, strict=True))
        yield tuple(place), slices, moved == starts


def gather(x, indices, *, shape, dimension_numbers, slice_sizes, mode, fill_value, **_):
    dims, result = dimension_numbers, np.zeros(shape, x.dtype)
    batch = [*zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)]
    axes = dims.offset_dims, dims.start_index_map, batch
    for place, slices, fits in windows(x.shape, indices, shape, *axes, slice_sizes):
        is_filled = mode == lax.GatherScatterMode.FILL_OR_DROP and not fits
        result[place] = fill_value if is_filled else x[slices].reshape(result[place].shape)
    return result


def scatter(combine, x, indices, updates, *, dimension_numbers, mode, **_):
    dims, result = dimension_numbers, x.copy()
    batch = [*zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)]
    lengths = (updates.shape[axis] for axis in dims.update_window_dims)
    single = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(x.ndim)]
    axes = dims.update_window_dims, dims.scatter_dims_to_operand_dims, batch
    for place, slices, fits in windows(x.shape, indices, updates.shape, *axes, sizes):
        if fits or mode == lax.GatherScatterMode.CLIP:
            result[slices] = combine(result[slices], np.reshape(updates[place], sizes))
    return result


def window_at(x, starts, sizes):
    starts = np.clip(starts, 0, np.subtract(x.shape, sizes))
    return tuple(map(slice, starts, starts + sizes))


def updated(x, update, *starts, **_):
    result = x.copy()
    result[window_at(x, starts, update.shape)] = update
    return result


def accumulated(function, x, *, axis, reverse, **_):
    turned = functools.partial(np.flip, axis=axis if reverse else ())
    return turned(function.accumulate(turned(x), axis))


def sort(*arrays, dimension, num_keys, **_):
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return [np.take_along_axis(each, order, dimension) for each in arrays]


def broadcast(x, *, shape, broadcast_dimensions, **_):
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def plain(function):
    return lambda *arrays, **_: function(*arrays)


def like_lax(name, *parameters):
    return lambda *arrays, **given: getattr(lax_reference, name)(
        *arrays, *(given[each] for each in parameters)
    )


ELEMENTWISE = "abs add div eq ge gt le lt max min mul ne neg rem sign sub floor ceil"
IMPLEMENTATIONS = {
    **{name: like_lax(name) for name in ELEMENTWISE.split()},
    "and": plain(np.bitwise_and),
    "or": plain(np.bitwise_or),
    "not": plain(np.invert),
    "round": plain(np.rint),
    "le_to": plain(np.less_equal),
    "lt_to": plain(np.less),
    "xor": plain(np.bitwise_xor),
    "real": plain(np.real),
    "integer_pow": lambda x, y, **_: x**y,
    "convert_element_type": plain(lambda x: x),
    "select_n": plain(lambda which, *cases: np.choose(which, cases)),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": broadcast,
    "reshape": lambda x, shape, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        shape
    ),
    "squeeze": lambda x, shape, **_: x.reshape(shape),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *arrays, dimension, **_: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis, **_: np.stack(arrays, axis),
    "unstack": lambda x, axis, **_: [*np.moveaxis(x, axis, 0)],
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "tile": lambda x, reps, **_: np.tile(x, reps),
    "slice": like_lax("slice", "start_indices", "limit_indices", "strides"),
    "pad": like_lax("pad", "padding_config"),
    "dot_general": like_lax("dot_general", "dimension_numbers"),
    "dynamic_slice": lambda x, *starts, shape, **_: x[window_at(x, starts, shape)],
    "dynamic_update_slice": updated,
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reduce_max": lambda x, axes, **_: x.max(axes),
    "reduce_min": lambda x, axes, **_: x.min(axes),
    "reduce_and": lambda x, axes, **_: x.all(axes),
    "reduce_or": lambda x, axes, **_: x.any(axes),
    "argmin": lambda x, axes, **_: x.argmin(*axes),
    "cumsum": functools.partial(accumulated, np.add),
    "cummin": functools.partial(accumulated, np.minimum),
    "sort": sort,
    "top_k": lambda x, k, **_: (-np.sort(-x)[:k], np.argsort(-x, stable=True)[:k]),
    "gather": gather,
    "scatter": functools.partial(scatter, lambda old, new: new),
    "scatter_add": functools.partial(scatter, np.add),
    "scatter_max": functools.partial(scatter, np.maximum),
}
PRIMITIVES = {getattr(lax, f"{name}_p"): each for name, each in IMPLEMENTATIONS.items()}
PRIMITIVES[ad_util.add_jaxvals_p] = plain(np.add)


def run(primitive, *arrays, **params):
    types, _ = primitive.abstract_eval(*map(jax.typeof, arrays), **params)
    if not primitive.multiple_results:
        params["shape"] = types.shape
    with np.errstate(all="ignore"):
        results = PRIMITIVES[primitive](*map(np.asarray, arrays), **params)
        if primitive.multiple_results:
            return [*map(as_jax, results, types)]
        return as_jax(results, types)


def as_jax(result, aval):
    array = jax.device_put(np.array(result).astype(aval.dtype))
    return ArrayImpl(aval, array.sharding, [array], committed=False) if aval.weak_type else array


@contextlib.contextmanager
def eagerly():
    with jax.disable_jit(), contextlib.ExitStack() as stack:
        for primitive in PRIMITIVES:
            stack.enter_context(
                mock.patch.object(primitive, "impl", functools.partial(run, primitive))
            )
        yield
