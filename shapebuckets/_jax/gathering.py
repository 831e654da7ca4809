"""Makes eager indexing by arrays one jitted call, under the process-wide mode.

JAX runs `x[indices]` or `x[mask]` as about seven operations: it wraps the negative indices round,
reshapes them and gathers. At a new size each would need a bucket or a compile of its own.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import config

from . import ArrayImpl, flatten, outside_any_trace, patches, versions
from .devices import current_mesh
from .dispatching import hide_from_tracebacks
from .guards import results_are_checked
from .hooks import Hooks
from .meshes import is_spread
from .source import standing_for

with contextlib.suppress(ImportError):  # then its feature is off
    from jax._src.numpy import indexing

_ARRAY, _WHOLE_AXIS = "array", ":"
_INDEX_DTYPES = frozenset(map(np.dtype, [np.int32, np.int64]))


def intercepting(is_wanted: Callable[[], object]) -> Hooks:
    return Hooks({versions.GATHER: _gather}, lambda: outside_any_trace() and is_wanted())


def _gather(
    original: patches.Original, array: Any, leaves: Any, treedef: Any, **options: Any
) -> Any:
    pattern = tuple([_spelled(each.index) for each in treedef.unflatten(leaves).indices])
    is_plain = options["fill_value"] is None and options.get("out_sharding") is None
    # A flag such as `unique_indices` may be an array, which cannot be a static argument.
    is_plain = is_plain and all(each.__hash__ for each in options.values())
    if is_plain and False not in pattern and _is_ordinary(array) and not _is_special():
        return _jitted(original)(pattern, (*options.items(),), array, *leaves)
    return original(array, leaves, treedef=treedef, **options)


@functools.cache
def _jitted(original: patches.Original) -> Any:
    def gather(pattern: tuple[Any, ...], options: Any, array: Any, *indices: Any) -> Any:
        rest = iter(indices)
        index = [
            next(rest) if x == _ARRAY else slice(None) if x == _WHOLE_AXIS else x for x in pattern
        ]
        leaves, treedef = flatten(indexing.NDIndexer.from_raw_indices((*index,), array.shape))
        return original(array, leaves, treedef=treedef, **dict(options))

    return jax.jit(standing_for(original, gather), static_argnums=(0, 1))


def _spelled(index: Any) -> Any:
    """One part of an index as a static value, or False if the call is left to JAX.

    An int or a slice's bound would be a constant, so each value would need a compile.
    """
    if index is None or index is Ellipsis:
        return index
    if type(index) is slice:
        return index.start is index.stop is index.step is None and _WHOLE_AXIS
    is_on_host = type(index) is np.ndarray and index.size > 0
    is_array = (is_on_host or _is_ordinary(index)) and index.dtype in _INDEX_DTYPES
    return is_array and (not is_on_host or _survives_narrowing(index)) and _ARRAY


def _survives_narrowing(index: np.ndarray) -> bool:
    """JAX reads the sign of a NumPy index before it narrows that to 32 bits."""
    return bool((index.astype(np.int32) == index).all())


def _is_ordinary(array: Any) -> bool:
    """An empty result uses no argument, so a `jit` would not put it on their device."""
    return type(array) is ArrayImpl and 0 not in array.shape and not is_spread(array)


def _is_special() -> object:
    """Whether a setting makes a jitted call behave otherwise than its operations."""
    checks_bounds = config.error_checking_behavior_oob.value != "ignore"
    return checks_bounds or results_are_checked() or current_mesh()


hide_from_tracebacks(__file__)
