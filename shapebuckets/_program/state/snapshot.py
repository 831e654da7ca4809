"""`Snapshot`: a flat record of the places that a function could read, and of what each held."""

import gc
import hashlib
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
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
        self._outlined: list[Any] = []
        self._readers: list[Callable[[Any], Any]] = []
        self._owners: list[Any] = []
        self._buffers: list[Any] = []
        self._frozen: list[Any] = []
        """The contents of tuples, which are compared between snapshots but need no second read."""
        self._places: set[Hashable] = set()
        self._values: list[Any] = []
        self._facts: list[Any] = []
        self.possible_counters: set[tuple[int, Any]] = set()
        """The ints that a trace may change unnoticed, by the `id` of their dict and their key."""

    def add_entry(self, table: dict[Any, Any], key: Any) -> Any:
        """Record one entry of a dict. Return its value, or `MISSING`."""
        if self._is_new("entry", id(table), key):
            self._dicts.append(table)
            self._keys.append(key)
        return dict.get(table, key, MISSING)

    def add_keys(self, table: dict[Any, Any]) -> None:
        if self._is_new("keys", id(table)):
            self.add_items(table.keys())

    def add_items(self, view: Any) -> list[Any]:
        """Record and return the items of a live view of a container, such as `dict.keys()`."""
        self._sized.append(view)
        if len(view):
            self._views.append(view)
        return [*view]

    def add_growing_dict(self, table: dict[Any, Any]) -> list[Any]:
        """Record and return the values of a dict that may grow, but must keep the values it has."""
        values, unchanged = [*table.values()], object()

        def read(table: dict[Any, Any]) -> object:
            now = [*table.values()]
            return len(now) >= len(values) and all(map(operator.is_, now, values)) and unchanged

        if values:
            self.add_reader(read, table)
        return values

    def add_outline(self, array: np.ndarray) -> None:
        """For an array of which only the shape and the dtype are read."""
        self._outlined.append(array)

    def add_whole(self, holder: Any) -> list[Any]:
        """Record and return the contents of a container, or of any other built-in object."""
        contents = gc.get_referents(holder)
        if not self._is_new("whole", id(holder)):
            return contents
        if type(holder) is tuple:
            self._frozen += len(holder), *contents
            return contents
        self._wholes.append(holder)
        for base in OrderedDict, dict:  # the collector does not show keys that are strings
            if issubclass(type(holder), base):
                self._views.append(base.keys(holder))
                break
        if type(holder) in _CONTAINERS:
            self._sized.append(holder)
        return contents

    def add_reader(self, read: Callable[[Any], Any], owner: Any) -> Any:
        """Record and return `read(owner)`. A later `AttributeError` counts as a change."""
        value = read(owner)
        if self._is_new(read, id(owner)):
            self._readers.append(read)
            self._owners.append(owner)
        return value

    def add_buffer(self, buffer: Any) -> None:
        """For an array, which may be edited in place."""
        self._buffers.append(buffer)

    def seal(self) -> None:
        self._values, self._facts = self._read_values(), self._read_facts()
        self._places.clear()

    def holds(self) -> bool:
        """Whether every place has the very object that it had, and every array the same bytes."""
        now = self._read_values()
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
        ours, theirs = ([*each._values, *each._frozen] for each in (self, other))
        outlines = [(len(x._values), len(x._frozen), x._keys, x._facts) for x in (self, other)]
        if outlines[0] != outlines[1] or not all(map(_is_alike, ours, theirs)):
            return False
        # Containers are alike if their types are, so also check that the same places share one.
        return _sharing(ours) == _sharing(theirs)

    def _is_new(self, *place: Hashable) -> bool:
        """Several paths may lead to one place, which is read only once."""
        is_new = place not in self._places
        self._places.add(place)
        return is_new

    def _read_values(self) -> list[Any]:
        values = [*map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING))]
        values += gc.get_referents(*self._wholes)
        values += itertools.chain(*self._views)
        try:
            values += map(operator.call, self._readers, self._owners)
        except AttributeError:  # a slot has been emptied
            values.append(object())
        return values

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
