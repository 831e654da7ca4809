"""Finds the objects that a function can reach: its closure, the globals that it names, and so on.

It only reads. Objects are opened by their real type, so none of the user's code runs.
"""

import gc
import logging
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._jax.callers import JAX_PACKAGES

# The search is bounded by counts and not by time, so that its result does not depend on load.
_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 500_000

# By `id`, since a class need not be hashable.
_ATOMS = frozenset(map(id, [type(None), bool, int, float, complex, str, bytes, range]))
# A logger leads to every other logger, and a frame to the whole stack.
_DEAD_ENDS = (logging.Logger, logging.Handler, types.FrameType, np.generic, jax.core.Tracer)
_NO_ATTRIBUTES: dict[str, Any] = {}  # always the same one, since a snapshot compares identities
_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def reachable(root: object) -> Collection[Any]:
    """`root` and the nearest objects that it leads to, but for plain numbers and strings."""
    seen: dict[int, Any] = {}
    waiting: deque[Any] = deque()
    names: set[str] = set()
    namespaces: dict[int, dict[str, Any]] = {}

    def follow(values: Iterable[Any]) -> None:
        for value in values:
            if (
                id(type(value)) not in _ATOMS
                and id(value) not in seen
                and len(seen) < _MOST_OBJECTS
            ):
                waiting.append(seen.setdefault(id(value), value))

    follow([root])
    while waiting:
        while waiting:
            value = waiting.popleft()
            is_function = type(value) is types.FunctionType
            namespace = value.__globals__ if is_function else attributes(value)
            if (is_function or issubclass(type(value), types.ModuleType)) and _is_users(namespace):
                namespaces[id(namespace)] = namespace
                names.update(_names_in(value.__code__) if is_function else ())
            follow(_parts(value))
        # Only the globals that some code names, since a module soon leads to all of its package.
        follow(each.get(name) for each in (*namespaces.values(), sys.modules) for name in names)
    return [*(namespaces | seen).values()]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    module = str(kind.__module__)
    if kind is types.FunctionType:
        return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)
    if issubclass(kind, type):
        is_users = _is_users(attributes(sys.modules.get(value.__module__)))
        return (*vars(value).values(), *value.__bases__) if is_users else ()
    if kind is jax.tree_util.PyTreeDef:
        return *(value.node_data() or ()), *(each for each in value.children() if each.node_data())
    if issubclass(kind, np.ndarray):
        return value.flat if kind is np.ndarray and value.dtype == object else ()
    if issubclass(kind, (*_DEAD_ENDS, types.ModuleType)):
        return ()
    if kind in (dict, list, tuple, set, deque):
        return gc.get_referents(value) if len(value) <= _LONGEST_CONTAINER else ()
    if _package(module) == _PACKAGE and not module.startswith(f"{_PACKAGE}._engine.arguments"):
        return [attributes(value).get("__wrapped__")]  # our own caches are full of symbols
    parts = [attributes(value), *gc.get_referents(value)]
    if _package(module) in JAX_PACKAGES:  # of a `jit` or a `custom_vjp`, only the user's functions
        return filter(callable, (*parts[0].values(), *parts)) if callable(value) else ()
    return parts


def attributes(value: object) -> dict[str, Any]:
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES
    return found if type(found) is dict else _NO_ATTRIBUTES


def _is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's globals are the user's, and not those of an installed library."""
    package, file = _package(namespace.get("__name__")), namespace.get("__file__")
    if package in (_PACKAGE, *JAX_PACKAGES):
        return False
    if not isinstance(file, str):
        return package not in sys.stdlib_module_names
    return not (file.startswith(_STANDARD_LIBRARY) or "-packages" in file)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
