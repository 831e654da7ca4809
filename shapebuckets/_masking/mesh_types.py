"""On a mesh, an array's type says how it is sharded and whether it differs between devices.

The rules ignore those types. JAX would refuse most of what a rule does to an axis that an explicit
mesh splits. So rules run with the mesh's axes made automatic, and each result gets its type back.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax

from .. import _jax


def splitting_mesh(avals: Iterable[_jax.Aval]) -> Any:
    """The explicit mesh that splits one of these types. Partial sums cannot be made automatic."""
    shardings = [aval.sharding for aval in avals if isinstance(aval, _jax.ShapedArray)]
    if any(each.spec.unreduced or each.spec.reduced for each in shardings):
        return None
    return next((each.mesh for each in shardings if any(each.spec.partitions)), None)


def with_auto_axes(
    mesh: Any, function: Callable[..., Any], arrays: Sequence[Any], avals: Sequence[_jax.Aval]
) -> list[jax.Array]:
    """`function(*arrays)`, where XLA places each value. The results are sharded as `avals` are."""
    shardings = [jax.NamedSharding(mesh, aval.sharding.spec) for aval in avals]
    with jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes
        return [*jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*arrays)]


def typed_like(array: Any, aval: _jax.Aval) -> Any:
    """`array`, with the sharding of `aval` and differing between the same devices."""
    if aval.sharding.mesh.empty or not isinstance(array, jax.Array):
        return array
    own = jax.typeof(array)
    if own.sharding.spec.partitions != aval.sharding.spec.partitions:
        array = jax.sharding.reshard(array, aval.sharding)
    return _varying_over(array, aval.manual_axis_type.varying)


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Inside `shard_map` a primitive's operands must all differ between the same devices."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return [*arrays]
    axes = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))
    return [_varying_over(x, axes) for x in arrays]


def _varying_over(array: Any, axes: frozenset[str]) -> Any:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array
