"""`Sampler`: counts calls cheaply, and says when one is worth pricing.

A sample stands for all the calls since the one before. The calls since the latest sample are
charged at its price and to its line, whenever the ledger is read.
"""

import math
import random

from .losses import Losses

# The gaps between samples, in estimated seconds of calls. A sample runs on cold caches and takes
# about 0.2 ms, so the gaps grow with the time that has been counted.
_SHORTEST_GAP, _LONGEST_GAP = 0.01, 1.0
_GAP_PER_COUNTED_SECOND = 1 / 16
# With even gaps, a loop that calls from two lines could be sampled at one of them alone.
_jitter = random.Random(0)


class Sampler:
    """Its owner takes each call off `calls_left`, and takes a sample if none is left."""

    __slots__ = ("__weakref__", "_each", "_mark", "_seconds", "account", "calls_left")

    def __init__(self) -> None:
        self.calls_left: float = 1
        self.account: Losses | None = None
        """The losses of the line that had the latest sample."""
        self._mark: float = 1
        """What `calls_left` was when calls were last charged."""
        self._each = Losses()
        self._seconds = 0.0
        """The time of all the calls until the next sample."""

    def restart(self, each: Losses, seconds: float) -> Losses:
        """Take what one call loses and how long it runs. Return the uncharged calls' losses."""
        calls, self._each = self._mark - self.calls_left, each
        gap = min(max(self._seconds * _GAP_PER_COUNTED_SECOND, _SHORTEST_GAP), _LONGEST_GAP)
        self.calls_left = self._mark = math.ceil(_jitter.uniform(0.5, 1.5) * gap / seconds)
        self._seconds += self._mark * seconds
        return each.times(calls)

    def settle(self) -> None:
        """Charge the calls since the latest sample."""
        if self.account is not None:
            left = self.calls_left
            calls, self._mark = self._mark - left, left
            self.account.add(self._each.times(calls))

    __del__ = settle
