"""Where an array is, and what its sharding says about each of its axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax

Shape = tuple[int, ...]


def mesh_axes(spec: Any, axis: int) -> tuple[str, ...]:
    """The axes of the mesh that split one axis of an array, the slowest first."""
    entry = spec.partitions[axis] if axis < len(spec.partitions) else None
    return () if entry is None or entry is jax.P.UNCONSTRAINED else tuple(jax.tree.leaves(entry))


def shard_count(sharding: Any, axis: int) -> int:
    if not isinstance(sharding, jax.NamedSharding):
        return 1
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding.spec, axis))


def fitted(sharding: Any, shape: Sequence[int]) -> Any:
    """As XLA does for a result, give up the axes of the mesh that do not divide a length."""
    if all(length % shard_count(sharding, axis) == 0 for axis, length in enumerate(shape)):
        return sharding
    entries = []
    for axis, length in enumerate(shape):
        names = mesh_axes(sharding.spec, axis)
        while length % math.prod(sharding.mesh.shape[name] for name in names):
            names = names[:-1]
        entries.append(names or None)
    while entries and entries[-1] is None and not sharding.mesh.explicit_axes:
        entries.pop()  # as JAX spells the sharding that XLA chose
    return sharding.update(spec=jax.P(*entries))


def devices_of(shardings: Iterable[Any]) -> frozenset[Any]:
    """An abstract mesh names none."""
    known = (each for each in shardings if isinstance(each, jax.sharding.Sharding))
    concrete = (
        s for s in known if not isinstance(getattr(s, "mesh", 0), jax.sharding.AbstractMesh)
    )
    return frozenset(device for each in concrete for device in each.device_set)


def is_spread(array: Any) -> bool:
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_concrete and array.sharding.num_devices > 1


def committed_sharding(array: Any) -> jax.sharding.Sharding | None:
    """Where an array must stay, if it is committed."""
    return array.sharding if isinstance(array, jax.Array | jax.Ref) and array.committed else None


def placed(array: Any, **shardings: Any) -> Any:
    return jax.jit(_identity, **shardings)(array)


def _identity(array: Any) -> Any:
    return array
