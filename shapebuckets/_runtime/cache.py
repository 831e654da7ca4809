"""The bounded store of executables, which is their only owner."""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Final, NamedTuple

from .._observe.tally import Occupancy, Tally
from .._sizes.ladders import positive
from .._sizes.region import Bucket
from .executable import Batch, Executable

_clock = itertools.count()


class Key(NamedTuple):
    """Names an executable. Serial numbers stand for the first two, to keep neither alive."""

    signature: int
    variant: int
    bucket: Bucket
    batch: Batch | None


class Slot:
    """An executable's place in the cache. Others keep the slot, which eviction empties."""

    __slots__ = ("executable", "is_exact", "last_used", "tally")

    def __init__(self, executable: Executable, tally: Tally, is_exact: bool) -> None:
        self.executable: Executable | None = executable
        self.tally = tally
        self.is_exact = is_exact
        self.last_used = next(_clock)

    def use(self) -> Executable | None:
        self.last_used = next(_clock)  # a stamp, so that a warm call needs no lock
        return self.executable


class Cache:
    """Holds up to `maxsize` executables, dropping the least recently used. Functions may share it.

    Programs for one exact shape are kept apart, up to `max_fallbacks`, so that they cannot push
    warm buckets out.
    """

    def __init__(self, maxsize: int = 256, *, max_fallbacks: int = 64) -> None:
        self.maxsize: Final = positive("Cache: maxsize", maxsize)
        self.max_fallbacks: Final = positive("Cache: max_fallbacks", max_fallbacks)
        self._slots: dict[Key, Slot] = {}
        self._building: weakref.WeakValueDictionary[Key, threading.Lock]
        self._building = weakref.WeakValueDictionary()
        self._dead: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        self._sweep()
        return len(self._slots)

    def __repr__(self) -> str:
        return f"Cache(maxsize={self.maxsize}, max_fallbacks={self.max_fallbacks})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Executables stay in their process, so a copy is empty."""
        return functools.partial(Cache, max_fallbacks=self.max_fallbacks), (self.maxsize,)

    def clear(self) -> None:
        """Drop every executable."""
        self._dead.extend({key.signature for key in self._keys()})
        self._sweep(wait=True)

    def _occupancy(self) -> Occupancy:
        held = collections.Counter(slot.is_exact for slot in self._slots.copy().values())
        return Occupancy(id(self), held[False], held[True], self.maxsize, self.max_fallbacks)

    def _keys(self) -> list[Key]:
        return list(self._slots.copy())

    def _slot(self, key: Key) -> Slot | None:
        return self._slots.get(key)

    def _get(self, key: Key) -> Executable | None:
        return slot.executable if (slot := self._slots.get(key)) else None

    def _fetch(
        self, key: Key, build: Callable[[], Executable], tally: Tally, is_exact: bool
    ) -> Executable:
        """Build once, however many threads ask. If that thread fails, the next tries for itself."""
        with self._lock:
            turn = self._building.setdefault(key, threading.Lock())
        with turn:
            if (slot := self._slot(key)) and (executable := slot.use()):
                return executable
            executable = build()
            self._sweep(wait=True)
            with self._lock:
                self._add(key, Slot(executable, tally, is_exact))
            return executable

    def _add(self, key: Key, slot: Slot) -> None:
        alike = [item for item in self._slots.items() if item[1].is_exact == slot.is_exact]
        if len(alike) >= (self.max_fallbacks if slot.is_exact else self.maxsize):
            oldest, evicted = min(alike, key=lambda item: item[1].last_used)
            evicted.tally.evictions += 1
            self._drop(oldest)
        self._slots[key] = slot
        slot.tally.executables += 1

    def _drop(self, key: Key) -> None:
        slot = self._slots.pop(key)
        slot.executable = None
        slot.tally.executables -= 1

    def _forget(self, signature: int) -> None:
        """The garbage collector calls this, perhaps on a thread that holds the lock."""
        self._dead.append(signature)
        self._sweep()

    def _sweep(self, wait: bool = False) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            while self._dead:
                signature = self._dead.popleft()
                for key in [key for key in self._slots if key.signature == signature]:
                    self._drop(key)
        finally:
            self._lock.release()


SHARED = Cache()


def remember(table: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    """For a table that only saves time: it is read with no lock, and emptied when it is full."""
    if len(table) >= most:
        table.clear()
    table[key] = value
