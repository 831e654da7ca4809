"""Follows what code may read, from a function and its globals, to make a `Snapshot`.

It only reads. Objects are opened by their real type, so none of the user's code runs.
"""

import abc
import array
import contextvars
import functools
import gc
import logging
import operator
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._jax.source import BELOW, USER, owner_of
from ..._jax.watching import is_input_or_output, is_trusted
from ..reach import attributes
from .reads import EVERY_ATTRIBUTE, Key, Path, Reads
from .snapshot import MISSING, Snapshot

# Past these, a check would take about as long as a trace.
_MOST_STEPS = 200_000
_LONGEST_CONTAINER = 500_000
_MOST_BYTES = 2**25

# By `id`, since a class need not be hashable.
_ATOMS = frozenset(map(id, [type(None), bool, bytes, complex, float, int, range, str, object]))
_INERT = (
    *(logging.Handler, types.CodeType, types.FrameType),
    *(
        np.dtype,
        np.number,
        np.bool_,
        np.character,
        np.datetime64,
        np.ufunc,
        type(np.sum),
        type(vars(abc.ABC)["_abc_impl"]),
    ),
    *(types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakSet, weakref.WeakValueDictionary)
_ARRAY_FACTS = ("dtype", "itemsize", "nbytes", "ndim", "shape", "size")
_HIDE_THEIR_STATE = ("_ctypes", "_io", "_queue", "_random", "_socket", "mmap", "sqlite3")
# Their counters only give each new object an identity. Any other counter may be read by someone.
_ONLY_NUMBER_OBJECTS = ("flax.ids",)
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class written in Python has
_OURS = __name__.partition(".")[0]
_METHODS = (types.FunctionType, classmethod, staticmethod)
_FUNCTION_PARTS = [*map(operator.attrgetter, ["__code__", "__defaults__", "__kwdefaults__"])]
_CACHED_FUNCTION = type(functools.cache(abs))

_ignored: list[object] = []


class _CannotFollow(Exception):
    pass


def snapshot_of(function: object, reads: Reads) -> Snapshot | None:
    """None if the function can reach state that cannot be read, such as a random generator's."""
    walk = _Walk(reads)
    try:
        starts = (x for x in reads.globals() if not _is_a_registry(*x, reads.includes_writes))
        walk.run([(function, ()), *starts])
    except _CannotFollow:
        return None
    if walk.has_new_names:
        return snapshot_of(function, reads)
    walk.snapshot.seal()
    return walk.snapshot


class _Walk:
    def __init__(self, reads: Reads) -> None:
        self.snapshot = Snapshot()
        self._reads = reads
        self._waiting: deque[tuple[Any, Path]] = deque()
        self._seen: dict[tuple[int, Path], Any] = {}
        self._bytes = 0
        self.has_new_names = False
        """Whether an `attrgetter` named new attributes, so that the walk must start again."""

    def run(self, starts: list[tuple[Any, Path]]) -> None:
        for value, path in starts:
            self._follow(value, path)
        while self._waiting:
            value, path = self._waiting.popleft()
            if not path or path[0] == EVERY_ATTRIBUTE:
                self._open(value, path)
            elif isinstance(path[0], Key):
                self._subscript(value, path[0].key, path[1:])
            else:
                self._attribute(value, path[0], path[1:])

    def _follow(self, value: Any, path: Path = ()) -> None:
        if id(type(value)) not in _ATOMS and (id(value), path) not in self._seen:
            if len(self._seen) > _MOST_STEPS:
                raise _CannotFollow
            self._seen[id(value), path] = value
            self._waiting.append((value, path))

    def _subscript(self, value: Any, key: Any, rest: Path) -> None:
        if type(value) is dict:
            self._follow(self.snapshot.add_entry(value, key), rest)
        elif type(value) in (list, tuple) and type(key) is int:
            self._follow(self.snapshot.add_reader(functools.partial(_item, key), value), rest)
        else:
            self._follow(value)

    def _attribute(self, value: Any, name: str, rest: Path) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            member = self.snapshot.add_entry(vars(value), name)
            # A test may have put a function of its own into one of JAX's modules.
            is_patched = type(member) is types.FunctionType and not is_trusted(member.__module__)
            is_a_module = issubclass(type(member), types.ModuleType)
            if is_patched or is_a_module or not is_trusted(vars(value).get("__name__")):
                self._follow(member, rest)
        elif kind is np.ndarray and name in _ARRAY_FACTS:
            self.snapshot.add_outline(value)
        else:
            self._follow(value)

    def _open(self, value: Any, path: Path) -> None:
        """Follow all that code may read of an object that it uses in any way."""
        kind = type(value)
        if issubclass(kind, _INERT) or _is_scratch(value):
            return
        if id(value) in self._reads.reflected_on:
            path = (EVERY_ATTRIBUTE,)
        if kind is types.FunctionType:
            self._function(value, path)
        elif issubclass(kind, logging.Logger):  # only its level and `disabled` can affect a trace
            self.snapshot.add_reader(logging.Logger.getEffectiveLevel, value)
            self.snapshot.add_entry(vars(value), "disabled")
        elif issubclass(kind, types.ModuleType):
            if _owner(value) != BELOW and not is_trusted(vars(value).get("__name__")):
                self._namespace(vars(value), value, path)
        elif issubclass(kind, type):
            self._class(value, path)
        elif is_trusted(kind.__module__) and not issubclass(kind, (functools.partial, np.ndarray)):
            self._trusted_object(value)
        else:
            self._instance(value, path)

    def _function(self, function: types.FunctionType, path: Path) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_trusted(module):  # a wrapper, such as `jax.grad` makes
            held = [*gc.get_referents(*function.__closure__ or ()), *vars(function).values()]
            is_ours = str(module).partition(".")[0] == _OURS
            for each in held if is_ours else filter(_may_be_the_users, held):
                self._follow(each)
            return
        if id(code) in self._reads.code:
            for read in _FUNCTION_PARTS:
                self._follow(self.snapshot.add_reader(read, function))
            for name, cell in cells:
                if paths := self._reads.cells.get(name):
                    for contents in self.snapshot.add_whole(cell):
                        self._follow_each(contents, paths)
        self._namespace(vars(function), function, path)

    def _trusted_object(self, value: Any) -> None:
        """An object of JAX's or of this library matters only for the user's objects in it."""
        if type(value) is jax.tree_util.PyTreeDef:
            parts = [*(value.node_data() or ()), *value.children()]
        elif str(type(value).__module__).partition(".")[0] == _OURS:
            is_static = str(type(value).__module__).startswith(f"{_OURS}._engine.arguments")
            parts = [
                attributes(value).get("__wrapped__"),
                is_static and getattr(value, "value", None),
            ]
        elif not jax.tree_util.all_leaves([value]):  # such as a sparse matrix
            parts = [attributes(value)]
        elif callable(value):
            table = attributes(value)
            named = (name for name in [*table] if name in self._reads.attributes)
            parts = [self.snapshot.add_entry(table, name) for name in named]
            parts += filter(callable, table.values())
        else:
            parts = []
        for each in parts:
            self._follow(each)

    def _class(self, cls: type, path: Path) -> None:
        for base in (*cls.__mro__, type(cls)):
            if base is not cls:
                self._follow(base, path)
            elif not (_is_native(base) or is_trusted(base.__module__) or _is_standard(base)):
                (namespace,) = gc.get_referents(vars(base))  # the dict behind the proxy
                self._namespace(namespace, base, path)
                for name, member in namespace.copy().items():
                    if str(name).startswith("__") and type(member) in _METHODS:
                        self._follow(member)  # Python calls it without anyone naming it

    def _instance(self, value: Any, path: Path) -> None:
        kind = type(value)
        self._follow(kind, path)
        if issubclass(kind, threading.local):
            self._follow(self.snapshot.add_reader(attributes, value), path)
            return
        if kind.__dictoffset__:
            # JAX reads a node's fields, and calls NumPy's methods, where we do not watch.
            is_numpys = str(kind.__module__).partition(".")[0] == "numpy"
            is_open = is_numpys or not jax.tree_util.all_leaves([value])
            self._namespace(attributes(value), value, path, is_open)
            self.snapshot.add_reader(attributes, value)
            self.snapshot.add_reader(type, value)
        base = next(each for each in kind.__mro__ if _is_native(each))
        # A base no larger than `object` has no state of its own, as with a `msgspec.Struct`.
        if base.__basicsize__ > object.__basicsize__ and base is not types.SimpleNamespace:
            self._native(value, base, path)
        elif any("__slots__" in vars(each) and each.__slots__ for each in kind.__mro__):  # type: ignore[attr-defined]
            self._slots(value, path)

    def _native(self, value: Any, base: type, path: Path) -> None:
        """An object whose state is not in attributes."""
        package = base.__module__.partition(".")[0]
        if issubclass(base, np.ndarray) and value.dtype.hasobject:
            if value.dtype != object or not value.flags.c_contiguous:
                raise _CannotFollow
            self._follow_all(self.snapshot.add_items(value.reshape(-1)), path)
        elif issubclass(base, np.ndarray | np.generic | bytearray | array.array | memoryview):
            self._bytes += np.asarray(value).nbytes
            if self._bytes > _MOST_BYTES:
                raise _CannotFollow
            self.snapshot.add_buffer(value)
        elif base is contextvars.ContextVar:
            self._follow(self.snapshot.add_reader(value.get, MISSING), path)
        elif base is _CACHED_FUNCTION and _owner(sys.modules.get(value.__module__)) != USER:
            # The cache grows at every trace, which is no change.
            for each in gc.get_referents(value):
                self._follow_all(
                    self.snapshot.add_growing_dict(each) if type(each) is dict else [each]
                )
        elif base in (operator.attrgetter, operator.methodcaller):
            names = (each for each in value.__reduce__()[1] if type(each) is str)
            self.has_new_names |= self._reads.add_names(".".join(names).split("."))
        elif base is functools.partial and _hides_a_call(value) and self._reads.includes_writes:
            raise _CannotFollow
        elif base is weakref.ref:
            self._follow(value(), path)
        elif base is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType):
                self._follow(value.__self__)
        elif "func" in base.__name__.lower() and package not in sys.stdlib_module_names:
            # A compiled function, such as Cython makes, or a compiled wrapper of the user's.
            self._follow_all([*filter(callable, gc.get_referents(value))])
        elif (
            package not in sys.stdlib_module_names
            or package in _HIDE_THEIR_STATE
            or hasattr(base, "__next__")
        ):
            raise _CannotFollow
        else:
            self._follow_all(self.snapshot.add_whole(value), path)

    def _follow_all(self, contents: Sequence[Any], path: Path = ()) -> None:
        if len(contents) > _LONGEST_CONTAINER:
            raise _CannotFollow
        for each in contents:
            self._follow(each, path)

    def _slots(self, value: Any, path: Path) -> None:
        for name, member in (item for each in type(value).__mro__ for item in vars(each).items()):
            if type(member) is types.MemberDescriptorType and (
                paths := self._paths(name, path, not jax.tree_util.all_leaves([value]))
            ):
                is_empty = _slot(member, value) is MISSING
                read = functools.partial(_slot, member) if is_empty else member.__get__
                self._follow_each(self.snapshot.add_reader(read, value), paths)

    def _namespace(
        self, namespace: dict[str, Any], owner: Any, path: Path, is_open: bool = False
    ) -> None:
        """Record a namespace's keys. Follow the attributes that code names, or all if `is_open`."""
        self.snapshot.add_keys(namespace)
        for name in [*namespace]:
            if type(namespace.get(name)) is int and _is_a_librarys(type(owner)):
                if (id(namespace), name) in self._reads.counters:
                    continue
                if type(owner).__module__ in _ONLY_NUMBER_OBJECTS:
                    self.snapshot.possible_counters.add((id(namespace), name))
            if paths := self._paths(name, path, is_open):
                self._follow_each(self.snapshot.add_entry(namespace, name), paths)

    def _paths(self, name: str, path: Path, is_open: bool) -> list[Path]:
        """The paths to follow from an attribute. Code that computes one name may compute the next.

        So a `path` of `EVERY_ATTRIBUTE` is passed on.
        """
        return [*self._reads.attributes.get(name, ()), *([path] if path or is_open else [])]

    def _follow_each(self, value: Any, paths: Any) -> None:
        for path in paths:
            self._follow(value, path)


def ignore(scratch: object) -> None:
    """Leave out of snapshots a library's global that only tracks the call in progress."""
    _ignored.append(scratch)


def _may_be_the_users(held: object) -> bool:
    return callable(held) or type(held) is np.ndarray


def _hides_a_call(partial: Any) -> bool:
    """No watch sees `partial(print, flush=True)` print, since one built-in calls another."""
    return type(partial.func) is types.BuiltinFunctionType and is_input_or_output(partial.func)


def _is_scratch(value: object) -> bool:
    return any(value is each for each in (sys.modules, sys.stdout, sys.stderr, *_ignored))


def _is_a_registry(namespace: dict[str, Any], path: Path, unless_it_counts: bool) -> bool:
    """Whether a path leads to a library's weak table, which changes at each garbage collection.

    One that holds ints may be counting traces, as that of Equinox's `assert_max_traces` does.
    """
    value = namespace.get(path[0].key) if path and type(path[0]) is Key else None  # type: ignore[call-overload]
    is_a_table = unless_it_counts and type(value) is weakref.WeakKeyDictionary
    if is_a_table and int in map(type, attributes(value)["data"].copy().values()):
        return False
    return issubclass(type(value), _WEAK) and owner_of(str(namespace.get("__file__"))) != USER


def _owner(module: object) -> str:
    """`USER`, `BELOW` for Python's own and NumPy's, or the name of an installed library."""
    namespace = attributes(module)
    if file := namespace.get("__file__"):
        return owner_of(str(file))
    return BELOW if namespace.get("__name__") in sys.stdlib_module_names else USER


def _is_standard(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return _owner(module) == BELOW and attributes(module).get(cls.__name__) is cls


def _is_a_librarys(cls: type) -> bool:
    return _owner(sys.modules.get(cls.__module__)) not in (USER, BELOW)


def _is_native(cls: type) -> bool:
    has_own_layout = type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    return has_own_layout or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def _item(index: int, sequence: Any) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else MISSING


def _slot(member: Any, value: Any) -> Any:
    try:
        return member.__get__(value)
    except AttributeError:
        return MISSING
