"""The user's own objects among a call's static values, and in the metadata of its pytrees."""

import enum
import gc
import types
from typing import Any

import jax
import numpy as np

from ..._jax.entering import Statics
from ..._program.jaxprs import parameter_leaves
from ..._program.reach import attributes

_PLAIN = (type(None), bytes, complex, float, int, str, type, enum.Enum, np.dtype, np.generic)
_DEEPEST = 16


def users_objects(tree: Any, statics: Statics) -> list[Any]:
    """All but the numbers, strings and types."""
    found, waiting = [*parameter_leaves(statics)], [tree] if tree else []
    while waiting:
        node = waiting.pop()
        data = node.node_data()
        if data and not issubclass(data[0], dict | list | tuple | type(None)):
            found.append(data)
        waiting += node.children()
    return [each for each in found if not isinstance(each, _PLAIN)]


def are_alike(a: Any, b: Any, depth: int = _DEEPEST) -> bool:
    """Stricter than `==`, which takes 2 for 2.0 and may leave out some of an object's fields."""
    if a is b or type(a) is not type(b) or not depth:
        return a is b
    if isinstance(a, _PLAIN):
        return repr(a) == repr(b) and not isinstance(a, type)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(are_alike, a, b, [depth - 1] * len(a)))
    return are_alike(_contents(a), _contents(b), depth - 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.node_data(), *value.children()]
    if isinstance(value, np.ndarray | jax.Array | types.FunctionType):  # too much to compare
        return [id(value)]
    return [attributes(value), *gc.get_referents(value)]
