"""What matters about each array in a call."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ... import _jax
from ..._jax.devices import own_layout
from ..._jax.meshes import committed_sharding
from ..._sizes.spec import Axes
from ..transfers.padded import Padded, held_array

_WIDE = frozenset(map(np.dtype, [np.float64, np.int64, np.uint64, np.complex128]))
_reading_refs = threading.Lock()


def fingerprints(leaves: Iterable[Any]) -> list[Any]:
    """A cache key for each leaf. Leaves with equal keys are handled alike."""
    return _jax.fingerprints(leaves, _fingerprint)


def fingerprints_without_sizes(leaves: Sequence[Any], axes: Mapping[int, Axes]) -> list[Any]:
    """Fingerprints with each varying axis known by its name."""
    found = fingerprints(leaves)
    found += own_layouts(leaves, axes).items()
    for i, names in axes.items():
        array = held_array(leaves[i])
        is_weak = getattr(array, "weak_type", False)
        place = array.sharding if type(array) is jax.ShapeDtypeStruct else placement(array)
        found[i] = named_shape(leaves[i].shape, names), array.dtype, is_weak, place
    return found


def own_layouts(leaves: Sequence[Any], axes: Mapping[int, Axes]) -> dict[int, Any]:
    """The non-default device layouts, by leaf. Padding resets a varying leaf to the default."""
    return {i: own for i, own in enumerate(map(own_layout, leaves)) if own and i not in axes}


def _fingerprint(leaf: Any) -> Any:
    return (
        (leaf._shape, loose_fingerprint(leaf)) if type(leaf) is Padded else loose_fingerprint(leaf)
    )


def loose_fingerprint(leaf: Any) -> Any:
    """The key of a leaf that `_jax.fingerprints` cannot do. It ignores a `Padded`'s true shape."""
    kind = type(leaf)
    if kind is Padded:
        buffer = leaf._live_buffer()
        if type(buffer) is _jax.ArrayImpl and not buffer.committed:
            return leaf._axes, buffer.aval
        return leaf._axes, loose_fingerprint(buffer)
    if kind is _jax.ArrayImpl:
        return leaf.aval, leaf.sharding
    if isinstance(leaf, jax.Array | np.ndarray | jax.Ref):
        return kind, jax.typeof(leaf), placement(leaf)
    if kind is jax.ShapeDtypeStruct:
        return leaf
    return kind, getattr(leaf, "shape", None), getattr(leaf, "dtype", None)


def named_shape(shape: tuple[int, ...], axes: Axes | None) -> tuple[str | int, ...]:
    return tuple([name or size for name, size in zip(axes, shape, strict=True)]) if axes else shape


def aval(leaf: Any, owner: str) -> _jax.Aval:
    if is_too_wide(leaf):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return _jax.ShapedArray(leaf.shape, dtype, held_array(leaf).weak_type)
    if isinstance(leaf, Padded):
        return leaf._aval()
    try:
        return jax.typeof(leaf)
    except TypeError as error:
        raise TypeError(
            f"{owner} is a {type(leaf).__name__}, which JAX cannot take as an array; "
            "pass a numeric array or scalar, or list the argument in static_argnames. For a tree "
            "that mixes arrays with other values, such as an Equinox model, use sb.filter_bucketed"
        ) from error


def struct(aval: _jax.Aval) -> jax.ShapeDtypeStruct:
    is_ref = isinstance(aval, jax.ref.AbstractRef)
    options = {"weak_type": aval.weak_type, "is_ref": is_ref, "sharding": _mesh_type(aval)}
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, **options)


def _mesh_type(aval: _jax.Aval) -> Any:
    return None if aval.sharding.mesh.empty else aval.sharding


def typed_sharding(leaf: Any) -> Any:
    """What `jax.typeof` shows of a leaf's placement, if it is on a mesh."""
    return _mesh_type(jax.typeof(held_array(leaf)))


def is_too_wide(leaf: Any) -> bool:
    """Whether a leaf is a 64-bit JAX array while x64 is off. An executable will not narrow it."""
    array = held_array(leaf)
    return type(array) is _jax.ArrayImpl and array.dtype in _WIDE and not jax.enable_x64.value


def placement(leaf: Any) -> jax.sharding.Sharding | None:
    """Where a leaf must stay, if it is committed."""
    return committed_sharding(held_array(leaf))


def is_deleted(leaf: Any) -> bool:
    """Whether a leaf's buffer has been deleted, as by a donation."""
    array = held_array(leaf)
    return isinstance(array, jax.Array) and array.is_deleted()


def copy_if_ref(leaf: Any) -> Any:
    """Copy a leaf if it is a `Ref`, so that a run of our own leaves the user's `Ref` unchanged."""
    if type(leaf) is not jax.Ref:
        return leaf
    with _reading_refs:  # even a read donates the buffer, which a second reader would find deleted
        return jax.new_ref(leaf[...])


def is_host_memory(sharding: jax.sharding.Sharding | None) -> bool:
    return getattr(sharding, "memory_kind", None) == "pinned_host"
