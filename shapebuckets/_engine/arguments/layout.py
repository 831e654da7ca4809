"""Which axes of which arrays vary, and by which name."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from ..._errors import SizeError
from ..._sizes.ladders import Ladders
from ..._sizes.spec import Axes, Spec
from .call import Call, Parameters, Roles

_USE_MAP = ". For a list of examples of different lengths, use `f.map(sb.each(examples))`"


@dataclass(frozen=True, eq=False)
class Layout:
    """The argument, path and spec of each leaf, for one tree structure of arguments."""

    arguments: tuple[str, ...]
    """The argument that holds each leaf."""
    paths: tuple[str, ...]
    """How the user would write each leaf, such as `batch['image']`."""
    specs: Mapping[int, Spec]


def layout_of(roles: Roles, tree: Any, specs: Mapping[str, Any]) -> Layout:
    arguments: list[str] = []
    paths: list[str] = []
    found: list[Spec | None] = []
    for name, value in zip(roles.dynamic, tree.unflatten(range(tree.num_leaves)), strict=True):
        keys = [key for key, _ in jax.tree.leaves_with_path(value)]
        arguments += [name] * len(keys)
        paths += [name + jax.tree_util.keystr(key) for key in keys]
        found += spec_of_each_leaf(specs.get(name), value, repr(name)) if keys else []
    by_leaf = {i: spec for i, spec in enumerate(found) if spec}
    return Layout(tuple(arguments), tuple(paths), by_leaf)


class Dims(Protocol):
    """Says which axes vary."""

    names: Sequence[str]

    def specs(self, roles: Roles, /) -> dict[str, Any]:
        """The tree of specs of each argument."""

    def axes(self, key: Hashable, layout: Layout, leaves: Sequence[Any], /) -> dict[int, Axes]:
        """The axis names of each leaf that has a varying axis. `key` is the call's structure."""


class DeclaredDims(Dims):
    """The user's `dims`."""

    def __init__(self, dims: Any, parameters: Parameters) -> None:
        if not isinstance(dims, Mapping):
            raise TypeError(
                f'dims must map parameter names to specs, as in {{"x": "n, _"}}, not {dims!r}'
            )
        parameters.require(dims, "dims")
        if not_arrays := dims.keys() & {*parameters.static, *parameters.sizes}:
            raise ValueError(f"{min(not_arrays)!r} is static or a size; take it out of dims")
        self._parameters = parameters
        self._specs = {name: parse_tree(spec, repr(name)) for name, spec in dims.items()}
        self.names = [*dict.fromkeys([*names_in([*self._specs.values()]), *parameters.sizes])]

    def specs(self, roles: Roles) -> dict[str, Any]:
        specs, group = self._specs, self._parameters.group
        return {name: specs.get(name, specs.get(group(name))) for name in roles.dynamic}

    def axes(self, _key: Hashable, layout: Layout, leaves: Sequence[Any]) -> dict[int, Axes]:
        # A list of Python numbers is not a tree with scalars in it: it was meant as an array.
        over_arrays = {id(spec) for i, spec in layout.specs.items() if hasattr(leaves[i], "shape")}
        found = {}
        for i, spec in layout.specs.items():
            match = type(spec).axes if id(spec) in over_arrays else Spec.axes
            if any(axes := match(spec, np.shape(leaves[i]), layout.paths[i])):
                found[i] = axes
        return found


def read_sizes(
    layout: Layout, axes: Mapping[int, Axes], call: Call, ladders: Ladders
) -> dict[str, int]:
    sizes, given, leaves = call.sizes, call.form.roles.sizes, call.leaves
    for i, names in axes.items():
        for axis, (name, size) in enumerate(zip(names, leaves[i].shape, strict=True)):
            if name and sizes.setdefault(name, size) != size:
                first = _first(name, axes)
                is_ragged = i != first and layout.arguments[i] == layout.arguments[first]
                raise SizeError(
                    f"{name} is {sizes[name]} in {_origin(name, layout, axes, given)}, but {size} "
                    f"in axis {axis} of {layout.paths[i]}, whose shape is {leaves[i].shape}; "
                    "pass equal lengths, or give the axes different names" + _USE_MAP * is_ragged
                )
    for name, size in sizes.items():
        if not ladders.holds(name, size):
            raise SizeError(
                f"{name} is {size} in {_origin(name, layout, axes, given)}, past the last "
                f"bucket, {ladders[name].max}; shorten the input, or extend `buckets`"
            )
    return sizes


def _origin(name: str, layout: Layout, axes: Mapping[int, Axes], given: Sequence[str]) -> str:
    """Where a dimension's size was read from."""
    if name in given:
        return f"the argument {name}"
    i = _first(name, axes)
    return f"axis {axes[i].index(name)} of {layout.paths[i]}"


def _first(name: str, axes: Mapping[int, Axes]) -> int:
    """The index of the first leaf that has the dimension `name`."""
    return next(i for i, names in axes.items() if name in names)


def parse_tree(specs: Any, owner: str) -> Any:
    return jax.tree.map(lambda text: Spec.parse(text, owner), specs)


def names_in(specs: Any) -> list[str]:
    return list(dict.fromkeys(name for spec in jax.tree.leaves(specs) for name in spec.names))


class _TreeSpec(Spec):
    """One spec for all the leaves of a tree. It skips scalars, such as Adam's `count`."""

    def axes(self, shape: Sequence[int], owner: str) -> Axes:
        return super().axes(shape, owner) if shape else ()


def spec_of_each_leaf(specs: Any, value: Any, owner: str) -> list[Spec | None]:
    """Spread a prefix tree of specs over the leaves of `value`. A dict may leave keys out."""
    if specs is None or isinstance(specs, Spec):
        if specs is not None and not jax.tree_util.all_leaves([value]):
            specs = _TreeSpec(specs.text, specs.items)
        return [specs] * len(jax.tree.leaves(value))
    children, tree = _children(value)
    if isinstance(specs, dict) and children and all(map(_has_a_name, children)):
        names = [getattr(key, "key", getattr(key, "name", None)) for key in children]
        if unknown := [name for name in specs if name not in names]:
            raise ValueError(
                f"the specs of {owner} name the key {unknown[0]!r}, but its keys are {names}; "
                "use one of those"
            )
        parts = [*map(specs.get, names)]
    else:
        parts_by_key, prefix = _children(specs)
        if prefix != tree:
            raise ValueError(
                f"the specs of {owner} have the structure {prefix}, which is not a prefix of its "
                f"own, {jax.tree.structure(value)}; mirror it, with None for the parts that are "
                "fixed"
            )
        parts = [*parts_by_key.values()]
    return [
        spec
        for part, (key, child) in zip(parts, children.items(), strict=True)
        for spec in spec_of_each_leaf(part, child, f"{owner}{key}")
    ]


def _children(node: Any) -> tuple[dict[Any, Any], Any]:
    """One level of a tree: the children by their keys, and the structure that holds them."""
    pairs, tree = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    return {path[0]: child for path, child in pairs if path}, tree


def _has_a_name(key: Any) -> bool:
    return isinstance(key, jax.tree_util.DictKey | jax.tree_util.GetAttrKey)
