"""Samples the counts in the background, so that the page can tell "lately" from "ever"."""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .. import overlap
from ..tally import Tally, hold_during_forks, process_totals, tallies
from .lost import spent_in_all

SAMPLE_SECONDS = 2.0
RECENT_SAMPLES = 30
_SAMPLES = 450

READING = threading.RLock()
"""Held while the counts are read. A fork waits for it, or the child would find their locks held."""
hold_during_forks(READING)


class History:
    """Running totals for the process over 15 minutes, and for each function over one minute."""

    def __init__(self, of_worker: Callable[[], Mapping[str, Any]]) -> None:
        self._of_worker = of_worker
        self._highest = process_totals()
        self._samples = collections.deque([self._sample()], maxlen=_SAMPLES)
        # The first is empty, so that calls made just before the history began count as recent.
        self._by_function: collections.deque[Mapping[Tally, Mapping[str, float]]]
        self._by_function = collections.deque([{}], maxlen=RECENT_SAMPLES)
        self._closed = threading.Event()
        threading.Thread(target=self._record, name="shapebuckets-history", daemon=True).start()

    @property
    def recent_seconds(self) -> float:
        return SAMPLE_SECONDS * RECENT_SAMPLES

    def samples(self) -> list[dict[str, Any]]:
        """The stored samples, followed by one taken now."""
        return [*self._samples.copy(), self._sample()]

    def recent(self, tally: Tally) -> dict[str, float]:
        """How much each of a function's totals has grown in `recent_seconds`."""
        before = self._by_function[0].get(tally, {})
        return {key: total - before.get(key, 0) for key, total in tally.totals().items()}

    def close(self) -> None:
        self._closed.set()

    def _record(self) -> None:
        while not self._closed.wait(SAMPLE_SECONDS):
            self._samples.append(self._sample())
            self._by_function.append(weakref.WeakKeyDictionary({t: t.totals() for t in tallies()}))

    def _sample(self) -> dict[str, Any]:
        with READING:
            # While a function is being collected, it is briefly neither alive nor retired.
            self._highest = {k: max(n, self._highest[k]) for k, n in process_totals().items()}
            spent = spent_in_all()
        # Parallel compiles and loads are taken to overlap alike.
        summed = spent.compile_seconds + spent.load_seconds
        share_waited = 1 - overlap.in_warm_up.seconds / summed if summed else 1
        compiles = {
            "compiles": spent.compiles,
            "loads": spent.loads,
            "compile_seconds": spent.compile_seconds * max(share_waited, 0),
        }
        return {"time": time.time(), **self._highest, **compiles, **self._of_worker()}
