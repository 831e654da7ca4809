"""A warm-up compiles in several threads, so the sum of its compiles is longer than it took."""

import threading
import time
from collections import deque

_MOST_SPANS = 256


class Overlaps:
    """Finds how much of each piece of work ran beside earlier pieces."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()
        self._busy: deque[tuple[float, float]] = deque(maxlen=_MOST_SPANS)
        """The start and the end of each span in which something ran, the oldest first."""

    def add(self, seconds: float) -> float:
        """Note work that has just ended. Return the part of its time that was already counted."""
        with self._lock:
            end = time.perf_counter()
            start = earliest = end - seconds
            overlap = 0.0
            while self._busy and self._busy[-1][1] > start:
                since, until = self._busy.pop()
                overlap += until - max(since, start)
                earliest = min(earliest, since)
            self._busy.append((earliest, end))
            self.seconds += overlap
            return overlap


in_warm_up = Overlaps()
