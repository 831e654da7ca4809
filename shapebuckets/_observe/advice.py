"""Warnings: each is given once, and says what to change."""

import collections
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping

from .._errors import CacheWarning, Fallback, FallbackWarning
from .._jax.source import caller_level
from .tally import Tally

# A function is in trouble once this many compiles come within twice as many calls.
_STREAK = 16


class Advisor:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._given: dict[str, object] = {}
        self._recent: collections.deque[tuple[int, Mapping[str, int], bool]]
        self._recent = collections.deque(maxlen=_STREAK)

    def fell_back(self, fallback: Fallback) -> None:
        message = (
            f"{self._tally.name} runs at its exact shape, so each new size compiles: {fallback}"
        )
        self._warn_once(fallback.reason, FallbackWarning(message))

    def compiled(
        self, description: Mapping[str, Hashable], varying: Iterable[str], is_fallback: bool
    ) -> None:
        """Note a compile that a call waited for. `varying` names the arguments that vary."""
        calls = sum(row.hits + row.misses for row in self._tally.rows.copy().values())
        self._recent.append((calls, {k: hash(v) for k, v in description.items()}, is_fallback))
        recent = list(self._recent)
        if len(recent) < _STREAK or calls - recent[0][0] > 2 * _STREAK:
            return
        changes = collections.Counter(
            name
            for (_, old, _), (_, new, _) in itertools.pairwise(recent)
            for name in new
            if old.get(name) != new[name]
        )
        culprit, count = (changes.most_common(1) or [("", 0)])[0]
        if count >= _STREAK // 2:
            cause = f"{culprit} keeps changing; name its varying axes in dims, or keep it the same"
        elif sum(fell_back for _, _, fell_back in recent) >= _STREAK // 2:
            cause = f"the size of {', '.join(varying)} keeps changing, and it cannot be bucketed"
        elif self._tally.evictions >= _STREAK // 2:
            cause = (
                f"the size of {', '.join(varying)} spans more buckets than the cache holds; "
                "raise Cache(maxsize=...), or use fewer buckets"
            )
        else:
            return
        message = f"{self._tally.name} compiles on most calls: {cause}"
        self._warn_once("thrashing", CacheWarning(message))

    def _warn_once(self, topic: str, warning: Warning) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:
            warnings.warn(warning, stacklevel=caller_level())
