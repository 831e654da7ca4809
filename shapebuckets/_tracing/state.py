"""Watches the Python state that a function can reach, to see what a trace changes and undo it.

    snapshot = Snapshot(function)
    ...  # trace it
    snapshot.restore(snapshot.changes())

Objects are told apart by identity and opened by their real type, so none of the user's code runs.
"""

import functools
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
from .places import (
    Attributes,
    Cell,
    Change,
    Elements,
    Globals,
    Items,
    Members,
    Place,
    Slots,
    Values,
    slots_of,
)

# Counts and not a clock bound the time, so that a busy machine sees what an idle one does.
_MOST_OBJECTS = 20_000
_MOST_ENTRIES = 500_000
_LARGEST_ARRAY = 1024

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
# A logger leads to every other logger, and their caches say nothing about the function.
_IGNORED = (logging.Logger, logging.Handler, np.generic, np.dtype, jax.core.Tracer)
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Snapshot:
    """The state that `function` can reach, as it is now. The nearest state is recorded first."""

    def __init__(self, function: object) -> None:
        walk = _Walk(function)
        self._places = walk.places
        self.code = walk.code
        """The user's code that was reached."""
        self.is_complete = walk.is_complete
        """False if there was too much state to record it all."""

    def changes(self) -> tuple[Change, ...]:
        """The entries that have been rebound, added or removed since."""
        return tuple(change for place in self._places for change in place.changes())

    @staticmethod
    def restore(changes: Iterable[Change]) -> None:
        """Undo these entries and no others, since another thread may use the same container."""
        for change in reversed([*changes]):
            change.place.undo(change)


def reachable(value: object) -> Collection[Any]:
    """`value` and the objects that it leads to, but for plain numbers and strings."""
    return _Walk(value).seen.values()


class _Walk:
    """A breadth-first search for the places that hold state."""

    def __init__(self, root: object) -> None:
        self.places: list[Place] = []
        self.seen: dict[int, Any] = {}
        self.code: list[types.CodeType] = []
        self.is_complete = True
        self._queue: deque[Any] = deque()
        self._entries = 0
        self._home = _home_package(root)
        self._names: set[str] = set()
        self._modules: list[dict[str, Any]] = []
        self._watched_names: dict[int, set[str]] = {}
        self._follow([root])
        while self._queue:
            while self._queue:
                self._visit(self._queue.popleft())
            for module in self._modules:  # any code that was found may name a module's attribute
                self._watch_globals(module, self._names)

    def _follow(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) not in _ATOMS and id(value) not in self.seen:
                if len(self.seen) >= _MOST_OBJECTS:
                    self.is_complete = False
                    return
                self.seen[id(value)] = value
                self._queue.append(value)

    def _has_budget(self, entries: int) -> bool:
        if self._entries + entries > _MOST_ENTRIES:
            self.is_complete = False
            return False
        self._entries += entries
        return True

    def _watch(self, place: Place) -> None:
        self.places.append(place)
        self._follow(place.contents())

    def _watch_globals(self, namespace: dict[str, Any], names: set[str]) -> None:
        watched = self._watched_names.setdefault(id(namespace), set())
        if new := names - watched:
            watched |= new
            self._watch(Globals(namespace, sorted(new)))

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            # Through its modules, an installed package soon leads to all of itself.
            if self._is_users(namespace := _attributes(value)) and not _is_installed(namespace):
                self._modules.append(namespace)
        elif issubclass(kind, type):
            if self._is_users(_attributes(sys.modules.get(value.__module__))):
                self._watch(Attributes(value))
            self._follow(value.__bases__)
        elif kind is jax.tree_util.PyTreeDef:
            self._follow(value.node_data() or ())
            self._follow(child for child in value.children() if child.node_data())
        elif not issubclass(kind, _IGNORED):
            self._visit_container(value)
            if kind not in (dict, list, tuple):
                self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in map(Cell, function.__closure__ or ()):
            if _package(function.__globals__.get("__name__")) in (_PACKAGE, *JAX_PACKAGES):
                self._follow(cell.contents())
            else:
                self._watch(cell)
        self._follow([function.__defaults__, function.__kwdefaults__, vars(function)])
        if self._is_users(function.__globals__):
            code = [*_with_inner_code(function.__code__)]
            names = {name for each in code for name in each.co_names}
            self.code += code
            self._names |= names
            self._watch_globals(function.__globals__, names)
            self._follow(map(sys.modules.get, names))  # for an `import` in the function's body

    def _visit_container(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            array = np.asarray(value)
            if array.size <= _LARGEST_ARRAY and array.flags.writeable:
                self._watch(Values(array))
        elif issubclass(kind, dict) and self._has_budget(dict.__len__(value)):
            self._watch(Items(value))
        for base, place in ((list, Elements), (deque, Elements), (set, Members)):
            if issubclass(kind, base) and self._has_budget(base.__len__(value)):
                self._watch(place(value, base))
        for frozen in (tuple, frozenset):
            if issubclass(kind, frozen) and self._has_budget(frozen.__len__(value)):
                self._follow(frozen.__iter__(value))

    def _visit_instance(self, value: Any) -> None:
        kind, attributes = type(value), _attributes(value)
        for base in kind.__mro__:
            self._follow(getattr(value, name) for name in _LINKS.get(base, ()))
        module = str(kind.__module__)
        if (
            _package(module) in JAX_PACKAGES
        ):  # of `jit` or `custom_vjp`, only the functions are the user's
            in_slots = Slots(value, slots_of(kind)).contents() if callable(value) else ()
            self._follow(filter(callable, (*attributes.values(), *in_slots)))
        elif _package(module) == _PACKAGE and not module.startswith(f"{_PACKAGE}._arguments"):
            self._follow([attributes.get("__wrapped__")])  # our own caches change all the time
        else:
            self._follow([kind, attributes])
            if slots := slots_of(kind):
                self._watch(Slots(value, slots))

    def _is_users(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module's globals are the user's, and not those of an installed library."""
        package, file = _package(namespace.get("__name__")), namespace.get("__file__")
        if package in (_PACKAGE, *JAX_PACKAGES):
            return False
        if not isinstance(file, str):
            return package not in sys.stdlib_module_names
        if _is_installed(namespace):
            return package == self._home
        return not file.startswith(_STANDARD_LIBRARY)


def _home_package(function: object) -> str:
    """The package that defines the function. It is the user's, even if it is installed."""
    for _ in range(sys.getrecursionlimit()):  # `__wrapped__` may lead in a circle
        if issubclass(type(function), functools.partial):
            function = function.func  # type: ignore[attr-defined]
        elif type(function) is types.MethodType:
            function = function.__self__
        elif "__wrapped__" in _attributes(function):
            function = _attributes(function)["__wrapped__"]
        else:
            break
    return _package(
        (function if type(function) is types.FunctionType else type(function)).__module__
    )


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    file = str(namespace.get("__file__"))
    return "site-packages" in file or "dist-packages" in file


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _attributes(value: object) -> dict[str, Any]:
    base = threading.local if issubclass(type(value), threading.local) else object
    try:
        attributes = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner_code(constant)
