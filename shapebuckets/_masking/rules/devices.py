"""`shard_map`, its collectives, and the primitives that place an array.

Outside a `shard_map` an axis has all its padding at the end, on the last devices. Inside, each
device must see an equal share of the true rows, so rows move between devices at the border.
"""

from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._jax.meshes import mesh_axes, shard_count
from ..._program.data import scopes
from ..._program.jaxprs import nested
from ..._program.placements import requested
from .. import conditions
from ..moves import aligned, merge, unmerge
from ..operand import Operand
from ..ring import regroup
from ..size import BY_HAND, Dim, Size, Unmaskable, capacity, length, varies
from ..step import Step, require_fixed
from ..table import GUARDS, rule


@rule("device_put layout_constraint pvary reshard sharding_constraint")
def places(step: Step, *operands: Operand, **_: Any) -> list[Operand]:
    results = step.bind(*(x.array for x in operands))
    results = results if step.primitive.multiple_results else [results]
    return [Operand(y, x.shape, x.zero_padded) for x, y in zip(operands, results, strict=True)]


@rule("shard_map", limit="a size that depends on data in its body")
def shard_map(
    step: Step, *operands: Operand, jaxpr: Any, mesh: Any, in_specs: Any, out_specs: Any, **_: Any
) -> Any:
    if scopes.defined(jaxpr):
        raise Unmaskable(
            "each device would find a size of its own", "keep the full shape, and use `jnp.where`"
        )
    checked = [*conditions.assumed(jaxpr)]
    if checked and any(eqn.primitive is lax.while_p for each in nested(jaxpr) for eqn in each.eqns):
        raise Unmaskable(
            "a `while` might not end on a device whose data the rules cannot serve",
            f"move the `while` out of the `shard_map`, or {BY_HAND}",
        )
    manual = tuple(sorted(step.params["newly_manual_axes"]))

    def split_axes(shape: Any, spec: Any) -> list[tuple[int, tuple[str, ...], int]]:
        counts = (shard_count(jax.NamedSharding(mesh, spec), axis) for axis in range(len(shape)))
        found = [(axis, mesh_axes(spec, axis), count) for axis, count in enumerate(counts)]
        return [each for each in found if each[2] > 1 and varies(shape[each[0]])]

    def enter(block: jax.Array, x: Operand, spec: Any) -> Operand:
        for axis, names, count in split_axes(x.shape, spec):
            block = regroup(block, axis, names, block.shape[axis], length(x.shape[axis]) // count)
        return Operand(block, (), x.zero_padded)

    def leave(y: Operand, shape: Any, spec: Any) -> jax.Array:
        block = y.array
        for axis, names, _ in split_axes(shape, spec):
            block = regroup(block, axis, names, length(y.shape[axis]), block.shape[axis])
        return block

    def body(*blocks: jax.Array) -> Any:
        with step.definitions.on_each_device(checked, manual) as breaches:
            results = step.call(jaxpr, [*map(enter, blocks, operands, in_specs)])
        return tuple(map(leave, results, step.shapes, out_specs)), breaches

    options = {"mesh": mesh, "axis_names": {*manual}, "check_vma": step.params["check_vma"]}
    mapped = jax.shard_map(body, in_specs=in_specs, out_specs=(out_specs, jax.P()), **options)
    results, breaches = mapped(*(x.array for x in operands))
    for name, count in breaches.items():
        step.definitions.note(name, count == 0)
    return results


def _guard_shares(equation: _jax.Equation) -> None:
    """Guard that each length outside the `shard_map` is the length inside times the shard count.

    A template guesses the two lengths separately. Comparing them records the guard.
    """
    body = _jax.open_jaxpr(equation.params["jaxpr"])[0]
    inside = [*body.invars, *body.outvars]
    for (whole, sharding), part in zip(requested(equation), inside, strict=True):
        shapes = (getattr(each.aval, "shape", ()) for each in (whole, part))
        for axis, (total, share) in enumerate(zip(*shapes, strict=True)):
            bool(total == share * shard_count(sharding, axis))


def _guard_divisibility(equation: _jax.Equation) -> None:
    """Guard on whether each sharded length divides by its shard count.

    A size that does not divide then gets JAX's own error, and each capacity divides as the true
    lengths do.
    """
    for variable, sharding in requested(equation):
        for axis, total in enumerate(getattr(variable.aval, "shape", ())):
            bool(total % shard_count(sharding, axis))


GUARDS["shard_map"] = _guard_shares
GUARDS["jit"] = _guard_divisibility


@rule("pbroadcast pmax pmin ppermute psum psum_invariant")
def position_by_position(step: Step, x: Operand, *, axes: Any = (), **_: Any) -> Operand:
    """Every device has its padding in the same places, so garbage meets only garbage."""
    mapped = (x.shape[axis] for axis in axes if type(axis) is int)
    require_fixed(mapped, "an axis of a `vmap`", "reduce over that axis outside the `vmap`")
    return Operand(step.bind(x.array), step.shape, x.zero_padded)


@rule("all_gather all_gather_invariant")
def all_gather(
    step: Step, x: Operand, *, all_gather_dimension: int, axis_size: int, tiled: bool, **_: Any
) -> Any:
    axis, gathered = all_gather_dimension, step.bind(x.array)
    return _closed_up(gathered, axis, axis_size, x.shape[axis]) if tiled else gathered


@rule("reduce_scatter")
def reduce_scatter(
    step: Step, x: Operand, *, scatter_dimension: int, axis_size: int, tiled: bool, **_: Any
) -> Any:
    axis = scatter_dimension
    if not tiled:
        return step.bind(aligned(x, [axis_size], [axis]).array)
    return step.bind(_in_shares(x.array, axis, axis_size, step.shape[axis]))


@rule("all_to_all")
def all_to_all(
    step: Step,
    x: Operand,
    *,
    axis_name: Any,
    axis_index_groups: Any,
    split_axis: int,
    concat_axis: int,
    **_: Any,
) -> Any:
    count = len(axis_index_groups[0]) if axis_index_groups else lax.axis_size(axis_name)
    whole = x.shape[split_axis]
    share = whole.sizes.resolve(whole.expr // count) if isinstance(whole, Size) else whole // count
    exchanged = step.bind(_in_shares(x.array, split_axis, count, share))
    piece = share if concat_axis == split_axis else x.shape[concat_axis]
    return _closed_up(exchanged, concat_axis, count, piece)


def _in_shares(array: jax.Array, axis: int, count: int, share: Dim) -> jax.Array:
    """Give each of `count` equal parts of an axis its own padding."""
    if not varies(share):
        return array
    return lax.collapse(unmerge(array, axis, (count, share)), axis, axis + 2)


def _closed_up(array: jax.Array, axis: int, count: int, share: Dim) -> jax.Array:
    """The inverse of `_in_shares`."""
    if not varies(share):
        return array
    shape = (*array.shape[:axis], count, capacity(share), *array.shape[axis + 1 :])
    return merge(lax.reshape(array, shape), axis, (count, share))
