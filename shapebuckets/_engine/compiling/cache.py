"""The bounded cache of executables. Nothing else keeps an executable alive."""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Final

from ..._observe.tally import Occupancy, Tally
from ..._sizes.ladders import positive
from ..routing.route import Key
from .executable import Executable

_clock = itertools.count()


class CacheEntry:
    """Holds one executable. Warm calls keep the entry, so that eviction can empty it for them."""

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
        self._entries: dict[Key, CacheEntry] = {}
        self._building: weakref.WeakValueDictionary[Key, threading.Lock]
        self._building = weakref.WeakValueDictionary()
        self._dead: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        self._sweep()
        return len(self._entries)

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
        held = collections.Counter(entry.is_exact for entry in self._entries.copy().values())
        return Occupancy(id(self), held[False], held[True], self.maxsize, self.max_fallbacks)

    @property
    def _room(self) -> int:
        return self.maxsize + self.max_fallbacks

    def _keys(self) -> list[Key]:
        return list(self._entries.copy())

    def _entry(self, key: Key) -> CacheEntry | None:
        return self._entries.get(key)

    def _get(self, key: Key) -> Executable | None:
        return entry.executable if (entry := self._entries.get(key)) else None

    def _fetch(
        self, key: Key, build: Callable[[], Executable], tally: Tally, is_exact: bool
    ) -> Executable:
        """Get or build an executable. One thread builds at a time; if it fails, the next tries."""
        with self._lock:
            turn = self._building.setdefault(key, threading.Lock())
        with turn:
            if (entry := self._entry(key)) and (executable := entry.use()):
                return executable
            executable = build()
            self._sweep(wait=True)
            with self._lock:
                self._add(key, CacheEntry(executable, tally, is_exact))
            return executable

    def _add(self, key: Key, entry: CacheEntry) -> None:
        alike = [
            (known, other)
            for known, other in self._entries.items()
            if other.is_exact == entry.is_exact
        ]
        if len(alike) >= (self.max_fallbacks if entry.is_exact else self.maxsize):
            oldest, evicted = min(alike, key=lambda item: item[1].last_used)
            evicted.tally.evictions += 1
            self._drop(oldest)
        self._entries[key] = entry
        entry.tally.executables += 1

    def _drop(self, key: Key) -> None:
        entry = self._entries.pop(key)
        entry.executable = None
        entry.tally.executables -= 1

    def _drop_least_used(self, keys: Iterable[Key]) -> None:
        with self._lock:
            if held := self._entries.keys() & keys:
                self._drop(min(held, key=lambda key: self._entries[key].last_used))

    def _forget(self, signature: int) -> None:
        """Drop a signature's executables.

        The garbage collector calls this, perhaps on a thread that holds the lock, so it cannot
        wait.
        """
        self._dead.append(signature)
        self._sweep()

    def _sweep(self, wait: bool = False) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            while self._dead:
                signature = self._dead.popleft()
                for key in [key for key in self._entries if key.signature == signature]:
                    self._drop(key)
        finally:
            self._lock.release()


SHARED = Cache()
