"""`Snapshot`: a flat record of the places that a function could read, and of what each held."""

import gc
import hashlib
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

MISSING = object()
_NUMBERS_AND_TEXT = (bool, bytes, complex, float, int, str)
_CONTAINERS = (dict, frozenset, list, set, tuple, deque)
_BYTES_WORTH_HASHING = 2**12

_outline = operator.attrgetter("shape", "dtype")


class Snapshot:
    """Each kind of place has its own lists, so that a check is a few loops that run in C."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._sized: list[Any] = []
        self._wholes: list[Any] = []
        self._views: list[Any] = []
        self._instances: list[Any] = []
        self._outlined: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._buffers: list[Any] = []
        self._values: list[Any] = []
        self._facts: list[Any] = []
        self.possible_counters: set[tuple[int, Any]] = set()
        """The ints that a trace may change unnoticed, by the `id` of their dict and their key."""

    def add_entry(self, table: dict[Any, Any], key: Any) -> Any:
        """Record one entry of a dict. Return its value, or `MISSING`."""
        self._dicts.append(table)
        self._keys.append(key)
        return dict.get(table, key, MISSING)

    def add_items(self, view: Iterable[Any]) -> list[Any]:
        """Record and return the items of a live view of a container, such as `dict.keys()`."""
        self._sized.append(view)
        self._views.append(view)
        return [*view]

    def add_growing_dict(self, table: dict[Any, Any]) -> list[Any]:
        """Record and return the values of a dict that may grow, but must keep the values it has."""
        values, unchanged = [*table.values()], object()

        def read() -> object:
            now = [*table.values()]
            return len(now) >= len(values) and all(map(operator.is_, now, values)) and unchanged

        self._readers += [read] * bool(values)
        return values

    def add_class_of(self, instance: Any) -> None:
        self._instances.append(instance)

    def add_outline(self, array: np.ndarray) -> None:
        """For an array of which only the shape and the dtype are read."""
        self._outlined.append(array)

    def add_whole(self, holder: Any) -> list[Any]:
        """Record and return the contents of a container, or of any other built-in object."""
        self._wholes.append(holder)
        for base in OrderedDict, dict:  # the collector does not show keys that are strings
            if issubclass(type(holder), base):
                self._views.append(base.keys(holder))
                break
        if type(holder) in _CONTAINERS:
            self._sized.append(holder)
        return gc.get_referents(holder)

    def add_reader(self, read: Callable[[], Any]) -> Any:
        self._readers.append(read)
        return read()

    def add_buffer(self, buffer: Any) -> None:
        """For an array, which may be edited in place."""
        self._buffers.append(buffer)

    def seal(self) -> None:
        self._values, self._facts = [*self._read_values()], self._read_facts()

    def holds(self) -> bool:
        """Whether every place has the very object that it had, and every array the same bytes."""
        now = [*self._read_values()]
        return (
            len(now) == len(self._values)
            and all(map(operator.is_, now, self._values))
            and self._read_facts() == self._facts
        )

    def changed_ints(self) -> Iterator[tuple[int, Any]]:
        """The `id` of the dict and the key of each entry that has another int now."""
        for table, key, before in zip(self._dicts, self._keys, self._values, strict=False):
            if type(before) is int and dict.get(table, key) is not before:
                yield id(table), key

    def forgive_counters(self) -> set[tuple[int, Any]]:
        """Take the `possible_counters` that have changed as unchanged, and return them."""
        changed = self.possible_counters.intersection(self.changed_ints())
        for i, (table, key) in enumerate(zip(self._dicts, self._keys, strict=True)):
            if changed and (id(table), key) in changed:
                self._values[i] = dict.get(table, key, MISSING)
        return changed

    def equals(self, other: "Snapshot") -> bool:
        """Whether two snapshots have equal values, even if some were replaced by equal objects."""
        outlines = [(len(each._values), each._keys, each._facts) for each in (self, other)]
        if outlines[0] != outlines[1] or not all(map(_is_alike, self._values, other._values)):
            return False
        # Containers are alike if their types are, so also check that the same places share one.
        return _sharing(self._values) == _sharing(other._values)

    def _read_values(self) -> Iterator[Any]:
        return itertools.chain(
            map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING)),
            gc.get_referents(*self._wholes),
            *self._views,
            map(type, self._instances),
            map(operator.call, self._readers),
        )

    def _read_facts(self) -> list[Any]:
        return [
            *map(len, self._sized),
            *map(_outline, self._outlined),
            *map(_contents, self._buffers),
        ]


def _is_alike(a: Any, b: Any) -> bool:
    """A shallow comparison. The contents of containers and arrays are recorded separately."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in _NUMBERS_AND_TEXT or isinstance(a, np.generic):
        return repr(a) == repr(b)  # which tells -0.0 from 0.0
    return type(a) in _CONTAINERS


def _sharing(values: list[Any]) -> list[int]:
    """For each container, the position at which it first occurs."""
    first: dict[int, int] = {}
    return [first.setdefault(id(x), i) for i, x in enumerate(values) if type(x) in _CONTAINERS]


def _contents(buffer: Any) -> object:
    array = np.asarray(buffer)
    if array.nbytes < _BYTES_WORTH_HASHING:
        return array.shape, array.dtype, array.tobytes()
    return array.shape, array.dtype, hashlib.sha256(array.ravel("K").view(np.uint8).data).digest()
