"""Gives a call of Equinox's `filter_jit` the names that its user wrote.

Equinox jits a wrapper whose one static argument is `(function, first argument, the rest)`. Each
part is a pair of a tree and its leaves, with None in place of every array. The arrays are passed
beside it, under names such as `dynamic_nodonate['rest'][13]`.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from .._jax.compiling import Compiling, positional_names
from .._jax.source import Place, definition_of

_ARRAY = re.compile(r"dynamic_\w+\['(\w+)'\]\[(\d+)\]")


def see_through_filter_jit(compiling: Compiling) -> Place:
    """Rename the call's arguments, and return where its function is defined.

    If Equinox has changed its wrapper, or the function is a module, the names stay as they are.
    """
    try:
        ((function,), _), first, rest = compiling.static["static"]
        positional, named = rest[1].children()
        trees = [first[1], *positional.children()][:-1]  # Equinox adds a None at the end
        names = positional_names(inspect.signature(function), len(trees))
        arguments = dict(
            zip([*names, *named.node_data()[1]], trees + named.children(), strict=True)
        )
        paths = [
            name if tree.node_data() is None else f"{name}[leaf {i}]"
            for name, tree in arguments.items()
            for i in range(tree.num_leaves)
        ]
        leaves = dict(zip(paths, [*first[0], *rest[0]], strict=True))
    except (AttributeError, KeyError, TypeError, ValueError):
        return Place()
    by_part = {"first": paths[: len(first[0])], "rest": paths[len(first[0]) :]}

    def renamed(arrays: Mapping[str, Any]) -> dict[str, Any]:
        found = ((_ARRAY.fullmatch(name), name, x) for name, x in arrays.items())
        return {by_part[at[1]][int(at[2])] if at else name: x for at, name, x in found}

    compiling.arrays, compiling.inputs = renamed(compiling.arrays), renamed(compiling.inputs)
    compiling.placements, compiling.trees = renamed(compiling.placements), arguments
    compiling.static = {path: leaf for path, leaf in leaves.items() if leaf is not None}
    return definition_of(function)
