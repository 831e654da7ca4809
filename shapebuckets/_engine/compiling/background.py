"""Compiles on a background thread, one job at a time."""

import collections
import logging
import threading
from collections.abc import Callable, Hashable

from ..._observe import ledger
from ..._observe.tally import Tally

_log = logging.getLogger("shapebuckets")
_MOST_FAILURES = 1024

_lock = threading.Lock()
_queue: collections.deque[Callable[[], None]] = collections.deque()
_worker: threading.Thread | None = None


class Background:
    """One function's jobs. A job that is waiting, running or has failed is not taken again."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._waiting: set[Hashable] = set()
        self._failed: collections.deque[Hashable] = collections.deque(maxlen=_MOST_FAILURES)

    def would_take(self, key: Hashable) -> bool:
        return key not in self._waiting and key not in self._failed

    def submit(self, key: Hashable, what: str, job: Callable[[], object]) -> None:
        if not self.would_take(key):
            return
        self._waiting.add(key)
        ledger.note_use(self._tally)

        def run() -> None:
            try:
                job()
            except Exception:
                self._failed.append(key)
                self._tally.background_failures += 1
                _log.exception("%r: compiling %s in the background failed", self._tally.name, what)
            finally:
                self._waiting.discard(key)

        _enqueue(run)


def _enqueue(job: Callable[[], None]) -> None:
    global _worker
    with _lock:
        _queue.append(job)
        if _worker is None:
            # Not a daemon: Python must wait for the thread, since exiting in mid-compile aborts.
            _worker = threading.Thread(target=_work, name="shapebuckets-compile", daemon=False)
            _worker.start()


def _work() -> None:
    global _worker
    while True:
        _queue.popleft()()
        with _lock:
            if not _queue or not threading.main_thread().is_alive():
                _worker = None
                return


def wait() -> None:
    """Return once nothing is left to compile."""
    while worker := _worker:
        worker.join()
