"""Samples the counts in the background, so that the page can tell "lately" from "ever"."""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .. import overlap, totals
from ..tally import Tally, process_totals, tallies

SAMPLE_SECONDS = 2.0
RECENT_SAMPLES = 30
_SAMPLES = 450


class History:
    """Running totals for the process over 15 minutes, and for each function over one minute."""

    def __init__(self, of_worker: Callable[[], Mapping[str, Any]]) -> None:
        self._of_worker = of_worker
        self._lock = threading.Lock()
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
        with self._lock:
            # While a function is being collected, it is briefly neither alive nor retired.
            self._highest = {k: max(n, self._highest[k]) for k, n in process_totals().items()}
            every = totals.overall()
            seconds = every.seconds - overlap.in_warm_up.seconds
            compiles = {"compiles": every.count, "compile_seconds": seconds}
            return {"time": time.time(), **self._highest, **compiles, **self._of_worker()}
