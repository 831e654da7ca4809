"""Warnings: each is given once, and says what to change."""

import collections
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .._errors import CacheWarning, Fallback, FallbackWarning
from .._jax.source import caller_level
from .tally import Tally

# A function is in trouble once this many compiles come within twice as many calls.
_STREAK = 16
# The dashboard names a cause sooner, but two changes may only be a few settings in turn.
_FEWEST_SIGNS = 3


class _Compile(NamedTuple):
    calls: int
    """How many came before it."""
    description: Mapping[str, int]
    is_fallback: bool


class Advisor:
    """Works out why one function keeps compiling, for its warnings and for the dashboard."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._given: dict[str, object] = {}
        self._recent: collections.deque[_Compile] = collections.deque(maxlen=_STREAK)

    def fell_back(self, fallback: Fallback) -> None:
        message = (
            f"{self._tally.name} runs at its exact shape, so each new size compiles: {fallback}"
        )
        self._warn_once(fallback.reason, FallbackWarning(message))

    def compiled_when_forbidden(self) -> None:
        message = (
            f'{self._tally.name} compiled although on_miss is "raise", because it was called under '
            "grad, jvp or vmap; to forbid that, bucket the transformed function and warm it up"
        )
        self._warn_once("forbidden", CacheWarning(message))

    def compiled(
        self, description: Mapping[str, Hashable], varying: Iterable[str], is_fallback: bool
    ) -> None:
        """Note a compile that a call waited for. `varying` names the arguments that vary."""
        calls = sum(row.hits + row.misses for row in self._tally.rows.copy().values())
        hashes = {name: hash(value) for name, value in description.items()}
        self._recent.append(_Compile(calls, hashes, is_fallback))
        recent = list(self._recent)
        cause = self._tally.recompile_cause = self._cause(recent, ", ".join(varying))
        if cause and len(recent) == _STREAK and calls - recent[0].calls <= 2 * _STREAK:
            message = f"{self._tally.name} compiles on most calls: {cause}"
            self._warn_once("thrashing", CacheWarning(message))

    def _cause(self, recent: Sequence[_Compile], varying: str) -> str | None:
        """What explains half of these compiles, the last among them."""
        enough = max(len(recent) // 2, _FEWEST_SIGNS)
        changes = [
            [name for name, value in new.description.items() if old.description.get(name) != value]
            for old, new in itertools.pairwise(recent)
        ]
        counts = collections.Counter(itertools.chain(*changes))
        for culprit, count in counts.most_common():
            if count >= enough and culprit in changes[-1]:
                fix = "name its varying axes in dims, or keep it the same"
                return f"{culprit} keeps changing; {fix}"
        if recent[-1].is_fallback and sum(each.is_fallback for each in recent) >= enough:
            return f"the size of {varying} keeps changing, and it cannot be bucketed"
        if self._tally.evictions >= enough:
            return (
                f"the size of {varying} spans more buckets than the cache holds; "
                "raise Cache(maxsize=...), or use fewer buckets"
            )
        return None

    def _warn_once(self, topic: str, warning: Warning) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:
            warnings.warn(warning, stacklevel=caller_level())
