"""`in_shardings` and `out_shardings`.

Each becomes a small `jit` at the function's start or end. So JAX checks the shardings and writes
their error messages, and masking treats them like the shardings of any inner `jit`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.layout import Format, Layout, with_layout_constraint

from ..._jax import flatten
from ..._jax.devices import current_mesh
from ..._jax.meshes import placed
from .leaves import is_host_memory


@dataclass(frozen=True, eq=False)
class Shardings:
    """The two options, each a prefix tree."""

    given_in: Any = None
    given_out: Any = None

    def __post_init__(self) -> None:
        for option, given in (("in_shardings", self.given_in), ("out_shardings", self.given_out)):
            for each in jax.tree.leaves(given):
                if not isinstance(each, jax.sharding.Sharding | jax.P | Format):
                    raise TypeError(
                        f"{option} may hold shardings, partition specs, formats and None, "
                        f"not {each!r}"
                    )

    def of_leaves(self, tree: Any, skipped: int) -> list[Any]:
        """A sharding or None for each leaf of the traced arguments after the first `skipped`."""
        if self.given_in is None:
            return [None] * tree.num_leaves
        given = tuple(self.given_in) if type(self.given_in) is list else self.given_in
        arguments = tree.unflatten(range(tree.num_leaves))[skipped:]
        return [*map(_sharding, _for_each_leaf(given, arguments, "in_shardings"))]

    def of_outputs(self, tree: Any) -> list[Any]:
        """A sharding or None for each leaf of a result. A leaf given a `Format` gets None."""
        given = _for_each_leaf(
            self.given_out, tree.unflatten(range(tree.num_leaves)), "out_shardings"
        )
        return [None if isinstance(each, Format) else _sharding(each) for each in given]

    def on_entry(self, leaves: Sequence[Any], shardings: Sequence[Any]) -> Sequence[Any]:
        if self.given_in is None:
            return leaves
        pairs = zip(leaves, shardings, strict=True)
        return [x if each is None else placed(x, in_shardings=each) for x, each in pairs]

    def on_exit(self, result: Any) -> Any:
        if self.given_out is None:
            return result
        leaves, tree = flatten(result)
        given = _for_each_leaf(self.given_out, result, "out_shardings")
        return tree.unflatten(map(_as_result, leaves, given))


def _as_result(array: Any, given: Any) -> Any:
    if (sharding := _sharding(given)) is not None:
        if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes:
            # On explicit axes, the type sets the placement.
            array = jax.sharding.reshard(array, sharding)
        array = placed(array, out_shardings=sharding)
        if is_host_memory(sharding):
            array = jax.device_put(array, jax.memory.Space.Host)
    has_layout = isinstance(given, Format) and isinstance(given.layout, Layout)
    return with_layout_constraint(array, given.layout) if has_layout else array


def _for_each_leaf(prefix: Any, tree: Any, option: str) -> list[Any]:
    found: list[Any] = []

    def spread(given: Any, part: Any) -> None:
        found.extend([given] * len(jax.tree.leaves(part)))

    try:
        jax.tree.map(spread, prefix, tree, is_leaf=lambda each: each is None)
    except ValueError:
        what = "the result" if option == "out_shardings" else "the tuple of traced arguments"
        raise ValueError(
            f"{option} must be a tree prefix of {what}, which is {jax.tree.structure(tree)}, "
            f"but it is {prefix}"
        ) from None
    return found


def _sharding(given: Any) -> Any:
    if isinstance(given, Format):
        return _sharding(given.sharding)
    if not isinstance(given, jax.P):
        return given
    if (mesh := current_mesh()) is None:
        raise RuntimeError(
            f"the sharding {given} needs a mesh; call the function inside `jax.set_mesh(mesh)`, "
            "or give a `jax.NamedSharding`"
        )
    return jax.NamedSharding(mesh, given)
