"""Finds in Python's bytecode what a function may read.

A *path* is a run of attributes and constant subscripts: `self.stats["scale"].x` has the path
`.stats ["scale"] .x`. What stands at the end of a path may be used in any way. The objects before
it are used only to get there. An instruction that is not known here ends the path, which is safe.
"""

import builtins
import dis
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from ..._jax.watching import Watch


class Key(NamedTuple):
    """A step of a path, as in `[key]` or `.get(key)`. Any other step is an attribute's name."""

    key: Hashable


EVERY_ATTRIBUTE = "*"
"""The last step of a path in code that computes the names of attributes."""
Path = tuple[str | Key, ...]

_ATTRIBUTES = ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBALS = ("LOAD_FROM_DICT_OR_GLOBALS", "LOAD_GLOBAL", "LOAD_NAME")
_CALLS = ("CALL", "PRECALL")
_NO_EFFECT = ("EXTENDED_ARG", "NOP", "PUSH_NULL")
_BY_NAME = ("getattr", "hasattr")
_REFLECTIVE = frozenset(["__dict__", "__getattribute__", "attrgetter", "eval", "exec", "vars"])
_SETTING = frozenset(["__setattr__", "delattr", "setattr"])
_LONGEST_TEST = 12  # in instructions
_ENVIRON_FILE = os.getenv.__code__.co_filename


class _CodeReads(NamedTuple):
    globals: list[Path]
    cells: list[Path]
    attributes: list[Path]
    """Paths that may start at any object, since a local variable may hold anything.

    Attributes that are part of a global's path are left out.
    """
    imports: list[str]
    reflects: bool


class Reads:
    """What all the code that has been watched may read. Paths are kept by their first step."""

    def __init__(self, includes_writes: bool = False) -> None:
        """With `includes_writes`, a place that the code assigns to counts as one that it reads."""
        self.includes_writes = includes_writes
        self.code: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.cells: defaultdict[Any, dict[Path, None]] = defaultdict(dict)
        self.attributes: defaultdict[Any, dict[Path, None]] = defaultdict(dict)
        self.reflected_on: set[int] = set()
        self._imported: set[str] = set()
        self.counters: set[tuple[int, Any]] = set()
        """The ints that a trace has changed, by the `id` of their dict and their key.

        Flax numbers its modules, so one function's trace would seem a change to every other.
        """

    def add(self, watch: Watch) -> None:
        self.reflected_on = watch.reflected_on
        self._imported |= watch.imported
        for code, namespace in watch.code:
            self.code[id(code)] = code, namespace
            found = _of(code, self.includes_writes)
            attributes = [*found.attributes]
            for path in found.globals:
                attributes += _attributes_along(_past_modules(namespace, path))
            for table, paths in (self.cells, found.cells), (self.attributes, attributes):
                for path in paths:
                    table[path[0]][path[1:]] = None

    def add_names(self, names: Iterable[str]) -> bool:
        """Add attributes that are read where no bytecode shows it. Return whether any is new."""
        new = [name for name in names if () not in self.attributes[name]]
        for name in new:
            self.attributes[name][()] = None
        return bool(new)

    def globals(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """The paths that start at a global or an import, each with the dict that it starts in."""
        yield from ((sys.modules, (Key(name),)) for name in self._imported)
        for code, namespace in self.code.values():
            found = _of(code, self.includes_writes)
            if code.co_filename == _ENVIRON_FILE:
                yield vars(os), (Key("environ"),)
            if not namespace:
                continue
            if ("sys", "modules") in found.globals:  # mostly to find its own module
                yield sys.modules, (Key(namespace.get("__name__")),)
            for name, *rest in found.globals:
                yield namespace, (Key(name), *rest)
                if name not in namespace:
                    yield vars(builtins), (Key(name), *rest)
            if ("globals",) in found.globals or ("eval",) in found.globals:
                yield namespace, ()
            for name in found.imports:
                yield from ((sys.modules, (Key(each),)) for each in _modules(name, namespace))


def reflects(code: CodeType) -> bool:
    """Whether `code` may read an attribute that it does not name, as `vars(x)` does."""
    return _of(code).reflects


def reflects_or_sets(code: CodeType) -> bool:
    """As `reflects`, counting code that sets such an attribute too."""
    return _of(code, True).reflects


@functools.lru_cache(maxsize=4096)
def asks_for_int(code: CodeType) -> bool:
    """Whether it has a test like `type(n) is int`, which a symbol fails without leaving a guard."""
    if not {"type", "int"} <= {*code.co_names}:
        return False
    steps = [*dis.get_instructions(code)]
    places = [(x.argval, i) for i, x in enumerate(steps) if x.opname in _GLOBALS]
    types, ints = ([i for name, i in places if name == wanted] for wanted in ("type", "int"))
    return any(0 < later - i <= _LONGEST_TEST for i in types for later in ints)


def _modules(name: str, namespace: dict[str, Any]) -> Iterator[str]:
    """All that an import of `name` may give, whether it is relative or not."""
    yield from (name, name.partition(".")[0])
    package = str(namespace.get("__package__") or "")
    while package:
        yield f"{package}.{name}".rstrip(".")
        package = package.rpartition(".")[0]


@functools.lru_cache(maxsize=4096)
def _of(code: CodeType, includes_writes: bool = False) -> _CodeReads:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    found = _CodeReads([], [], [], [], reflects=False)
    does_reflect = not _REFLECTIVE.isdisjoint(code.co_names)
    does_reflect |= includes_writes and not _SETTING.isdisjoint(code.co_names)
    is_after_a_global = False
    for i, step in enumerate(steps):
        name = step.argval
        is_after_a_global = step.opname in _GLOBALS or (is_after_a_global and _is_a_dot(step))
        if step.opname in _ATTRIBUTES:
            if not is_after_a_global or name == "get":
                found.attributes.append((name, *_path(steps, i + 1)))
        elif step.opname == "IMPORT_NAME":
            found.imports.append(name)
        elif step.opname.startswith("LOAD") and step.opname.endswith("DEREF"):
            found.cells.append((name, *_path(steps, i + 1)))
        elif step.opname in _GLOBALS:
            found.globals.append((name, *_path(steps, i + 1)))
            if name in _BY_NAME:
                if attribute := _named_attribute(steps, i + 1):
                    found.attributes.append((attribute,))
                elif holder := _global_argument(steps, i + 1):  # as in `getattr(jnp, name)`
                    found.globals.append((*holder, EVERY_ATTRIBUTE))
                else:
                    does_reflect = True
        elif step.opname == "MATCH_CLASS":
            does_reflect = True
        elif includes_writes and step.opname.startswith(("DELETE_", "STORE_")):
            places = {"ATTR": found.attributes, "DEREF": found.cells, "GLOBAL": found.globals}
            places.get(step.opname.partition("_")[2], []).append((name,))
    if not does_reflect:
        return found
    paths = ([*each, *((*path, EVERY_ATTRIBUTE) for path in each)] for each in found[:3])
    return _CodeReads(next(paths), next(paths), next(paths), found.imports, reflects=True)


def _path(steps: Sequence[dis.Instruction], i: int) -> Iterator[str | Key]:
    while True:
        step, after = steps[i], steps[i + 1 : i + 2]
        if step.opname in _ATTRIBUTES and step.argval == "get" and _is_last_argument(steps, i + 1):
            yield Key(after[0].argval)
            return
        if _is_a_dot(step):
            yield step.argval
            i += 1
        elif _is_key(step) and (after[0].opname == "BINARY_SUBSCR" or after[0].argrepr == "[]"):
            yield Key(step.argval)
            i += 2
        else:
            return


def _named_attribute(steps: Sequence[dis.Instruction], i: int) -> str | None:
    """The name in `getattr(x.y, "name")`, given where `x` is loaded. None if it is computed."""
    if not steps[i].opname.startswith("LOAD"):
        return None
    i += 1
    while steps[i].opname == "LOAD_ATTR":
        i += 1
    return str(steps[i].argval) if _is_last_argument(steps, i) else None


def _global_argument(steps: Sequence[dis.Instruction], i: int) -> Path:
    """The path `x.y` in `getattr(x.y, z.name)`, if `x` is a global and nothing else is computed."""
    call = next(k for k in range(i, len(steps)) if not steps[k].opname.startswith("LOAD"))
    starts = [k for k in range(i, call) if not _is_a_dot(steps[k])]
    is_simple = steps[call].opname in _CALLS and steps[call].arg == len(starts) == 2
    if not (is_simple and steps[i].opname in _GLOBALS):
        return ()
    return tuple(each.argval for each in steps[i : starts[1]])


def _past_modules(namespace: dict[str, Any], path: Path) -> Path:
    """A global's path past any modules, so `jax.random` is not taken for `self.random`."""
    value, rest = namespace.get(str(path[0])), path[1:]
    while rest and type(rest[0]) is str and rest[0] in _members(value):
        value, rest = _members(value)[rest[0]], rest[1:]
    return rest


def _members(value: object) -> dict[str, Any]:
    return vars(value) if type(value) is ModuleType else {}


def _attributes_along(path: Path) -> list[Path]:
    return [
        path[i:] for i, step in enumerate(path) if type(step) is str and step != EVERY_ATTRIBUTE
    ]


def _is_a_dot(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_last_argument(steps: Sequence[dis.Instruction], i: int) -> bool:
    """Whether step `i` loads a constant as a call's last argument, but for a constant default."""
    if not _is_key(steps[i]):
        return False
    return steps[i + 2 if steps[i + 1].opname in _CONSTANTS else i + 1].opname in _CALLS


def _is_key(step: dis.Instruction) -> bool:
    return step.opname in _CONSTANTS and type(step.argval) in (int, str)
