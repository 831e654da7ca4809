"""The bounded store of executables."""

import collections
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeAlias

import cachetools

from .._observe.tally import Occupancy
from .._sizes.ladders import positive
from .executable import Executable

Key: TypeAlias = tuple[int, Hashable]
"""The serial number of a signature, and one of its programs."""


class _Shelf(cachetools.LRUCache[Key, Executable]):
    def add(self, key: Key, executable: Executable) -> None:
        if len(self) >= self.maxsize:
            # Warm calls only stamp their executable, to need no lock. Catch the order up now.
            for used, _ in sorted(self.items(), key=lambda item: item[1].last_used):
                self[used]
        self[key] = executable
        executable.tally.executables += 1

    def popitem(self) -> tuple[Key, Executable]:
        key, executable = super().popitem()
        executable.tally.evictions += 1
        executable.release()
        return key, executable


class Cache:
    """Holds up to `maxsize` executables, dropping the least recently used. Functions may share it.

    Programs for one exact shape are kept apart, up to `max_fallbacks`, so that they cannot push
    warm buckets out.
    """

    def __init__(self, maxsize: int = 256, *, max_fallbacks: int = 64) -> None:
        self._buckets = _Shelf(positive("Cache: maxsize", maxsize))
        self._fallbacks = _Shelf(positive("Cache: max_fallbacks", max_fallbacks))
        self._building: dict[Key, Future[Executable]] = {}
        self._dead: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()

    @property
    def maxsize(self) -> int:
        return int(self._buckets.maxsize)

    @property
    def max_fallbacks(self) -> int:
        return int(self._fallbacks.maxsize)

    def __len__(self) -> int:
        self._sweep()
        return len(self._buckets) + len(self._fallbacks)

    def __repr__(self) -> str:
        return f"Cache(maxsize={self.maxsize}, max_fallbacks={self.max_fallbacks})"

    def clear(self) -> None:
        """Drop every executable."""
        with self._lock:
            self._dead.extend({serial for serial, _ in (*self._buckets, *self._fallbacks)})
        self._sweep(wait=True)

    def _occupancy(self) -> Occupancy:
        held = len(self._buckets), len(self._fallbacks)
        return Occupancy(id(self), *held, self.maxsize, self.max_fallbacks)

    def _fetch(self, key: Key, build: Callable[[], Executable], is_fallback: bool) -> Executable:
        """Build outside the lock, and once, however many threads ask."""
        shelf = self._fallbacks if is_fallback else self._buckets
        mine: Future[Executable] = Future()
        with self._lock:
            if key in shelf:
                return shelf[key]
            pending = self._building.setdefault(key, mine)
        if pending is not mine:
            return pending.result()
        try:
            executable = build()
            self._sweep(wait=True)
            with self._lock:
                shelf.add(key, executable)
            mine.set_result(executable)
            return executable
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._building[key]

    def _forget(self, serial: int) -> None:
        """The garbage collector calls this, perhaps on a thread that holds the lock."""
        self._dead.append(serial)
        self._sweep()

    def _sweep(self, wait: bool = False) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            while self._dead:
                serial = self._dead.popleft()
                for shelf in (self._buckets, self._fallbacks):
                    for key in [key for key in shelf if key[0] == serial]:
                        shelf.pop(key).release()
        finally:
            self._lock.release()


SHARED = Cache()
