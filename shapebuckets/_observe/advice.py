"""Warnings: each is given once, and says what to change."""

import collections
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._errors import CacheWarning, Fallback, FallbackWarning, LostUpdateWarning, PaddingWarning
from .._jax.source import caller_level
from .._program.trace import ArrayType
from .._sizes.expr import variables
from .._sizes.ladders import PowersOfTwo
from . import fixes, ledger
from .changes import Aspect, Differences, Facts, differences
from .sightings import of_signature
from .tally import Rungs, Tally, label
from .warm_up import is_warming_up

# A function is in trouble once this many compiles come within twice as many calls.
_STREAK = 16
# The dashboard names a cause after this many changes. Two could be just a few settings in turn.
_FEWEST_OCCURRENCES = 3
# A cause that lies in an argument's structure is plain after fewer compiles.
_SHORT_STREAK = 8
# With this many arrays in a list, each with its own dimension, there are too many buckets to warm.
_RAGGED_FROM = 3
_USE_MAP = "to run a function on each array of a list, call `f.map(sb.each(arrays))`"
_MOST_GROWTH = 8
_LARGE_BYTES = 2**24


class _Compile(NamedTuple):
    calls: int
    """The number of calls before this compile."""
    changed: Differences
    """What changed since the previous compile."""
    is_fallback: bool


class Advisor:
    """Works out why one function keeps compiling, for its warnings and for the dashboard."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._given: dict[str, object] = {}
        self._recent: collections.deque[_Compile] = collections.deque(maxlen=_STREAK)
        self._latest: Facts = ()
        self._lost_update: str | None = None

    def fell_back(self, fallback: Fallback) -> None:
        self._tally.fallback_count(fallback)  # so that it is known after a warm-up, with no call
        message = (
            f"{self._tally.name} runs at its exact shape, so each new size compiles: {fallback}"
        )
        self._warn_once(fallback.reason, FallbackWarning(message))

    def note_lost_update(self, argument: str, value: Any) -> None:
        """This is called in a trace, which would swallow a warning that is raised as an error."""
        way_out = "return the new value"
        if any(map(_is_from_nnx, jax.tree.leaves(value, is_leaf=_is_from_nnx))):
            way_out = "for Flax NNX, decorate it with `shapebuckets.nnx.bucketed`"
        self._lost_update = (
            f"{self._tally.name} changes its argument {argument!r} in place, and the change is "
            f"lost, since it is given a copy; {way_out}"
        )

    def report_lost_update(self) -> None:
        if self._lost_update:
            self._warn_once("lost update", LostUpdateWarning(self._lost_update))

    def pads(self, arrays: Iterable[ArrayType], sizes: Mapping[str, int], rungs: Rungs) -> None:
        """Note a call that pads several dimensions. `arrays` are its arguments and results."""
        varying = [x for x in arrays if x.varies]
        known = [x for x in varying if all(variables(n) <= sizes.keys() for n in x.shape)]
        true, padded = (_bytes(known, lengths) for lengths in (sizes, {**sizes, **dict(rungs)}))
        if padded >= _LARGE_BYTES and padded > _MOST_GROWTH * true > 0:
            is_default = all(type(self._tally.ladders[name]) is PowersOfTwo for name in sizes)
            finer = ", such as sb.PowersOfTwo(min=1, steps=4)," if is_default else ","
            message = (
                f"padding {self._tally.name} from {label(tuple(sizes.items()))} to {label(rungs)} "
                f"multiplies its memory by {padded / true:.1f}, to {padded / 2**20:.0f} MiB; use "
                f"finer buckets{finer} or name fewer dimensions"
            )
            self._warn_once("padding", PaddingWarning(message))

    def compiled_in_trace(self, source: str) -> None:
        message = (
            f"{self._tally.name} compiles while a new size is traced, at {source}: operations "
            "under `jax.ensure_compile_time_eval` compile for each shape; compute that value "
            "with NumPy, or outside that context"
        )
        self._warn_once("in trace", CacheWarning(message))

    def compiled(
        self,
        facts: Facts,
        varying: Iterable[str],
        sizes: Mapping[str, int],
        is_fallback: bool,
    ) -> None:
        """Note a compile that a call waited for. `varying` names the arguments that vary."""
        ledger.explain(of_signature(self._tally, facts), is_fallback)
        # Warm-up calls are not counted, so the function would seem to compile on every call.
        if is_warming_up():
            return
        calls = sum(row.hits + row.misses for row in self._tally.rows.copy().values())
        changed, self._latest = differences(self._latest or facts, facts), facts
        self._recent.append(_Compile(calls, changed, is_fallback))
        recent, varying = list(self._recent), list(varying)
        in_structure = _cause_in_structure(recent, varying, sizes)
        cause = in_structure or self._cause(recent, ", ".join(varying))
        self._tally.recompile_cause = cause
        streak = _SHORT_STREAK if in_structure else _STREAK
        if cause and len(recent) >= streak and calls - recent[-streak].calls <= 2 * _STREAK:
            message = f"{self._tally.name} compiles on most calls: {cause}"
            self._warn_once("thrashing", CacheWarning(message))

    def _cause(self, recent: Sequence[_Compile], varying: str) -> str | None:
        """A cause that explains at least half of these compiles, including the latest."""
        enough = max(len(recent) // 2, _FEWEST_OCCURRENCES)
        changes = [[*dict.fromkeys(topic.subject for topic in each.changed)] for each in recent]
        counts = collections.Counter(itertools.chain(*changes))
        for culprit, count in counts.most_common():
            if count >= enough and culprit in changes[-1]:
                latest = (each for each in recent[-1].changed.items() if each[0].subject == culprit)
                topic, (_, value) = next(latest)
                fix = fixes.for_an_argument(topic, value)
                fix += f"; {_USE_MAP}" if _list_of(culprit) else ""
                return f"{culprit} keeps changing; {fix}"
        if recent[-1].is_fallback and sum(each.is_fallback for each in recent) >= enough:
            known = self._tally.fallbacks.copy().values()
            way_out = "".join(f", because of {fallback}" for fallback, _ in [*known][-1:])
            return f"the size of {varying} keeps changing, and it cannot be bucketed{way_out}"
        if self._tally.evictions >= enough:
            return (
                f"the size of {varying} spans more buckets than the cache holds; "
                "raise Cache(maxsize=...), or use fewer buckets"
            )
        return None

    def _warn_once(self, topic: str, warning: Warning) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:
            warnings.warn(warning, stacklevel=caller_level())


def _cause_in_structure(
    recent: Sequence[_Compile], varying: Sequence[str], sizes: Mapping[str, int]
) -> str | None:
    """A cause that naming more axes would not remove."""
    if len(recent) <= _FEWEST_OCCURRENCES:
        return None
    aspects = [
        {t.subject: t.aspect for t in each.changed if t.aspect in (Aspect.COUNT, Aspect.TREE)}
        for each in recent
    ]
    for name in aspects[-1]:
        changes = [each[name] for each in aspects if name in each]
        if len(changes) >= max(len(recent) // 2, _FEWEST_OCCURRENCES):
            if Aspect.COUNT in changes:
                return f"the number of arrays in {name} keeps changing; {_USE_MAP}"
            return (
                f"the static part of {name} keeps changing, such as a shape or a Python number "
                "that it stores; pass arrays, and build the rest inside the function"
            )
    lists = collections.Counter(filter(None, map(_list_of, varying)))
    for name, count in lists.most_common(1):
        if min(count, len(sizes)) >= _RAGGED_FROM:
            return f"each mix of lengths in {name} is a bucket of its own; {_USE_MAP}"
    return None


def _list_of(path: str) -> str | None:
    """The list that a path such as `xs[3]` leads into."""
    match = re.match(r"(.*)\[\d+\]", path)
    return match[1] if match else None


def _bytes(arrays: Iterable[ArrayType], lengths: Mapping[str, int]) -> int:
    return sum(x.bytes_at(lengths) for x in arrays)


def _is_from_nnx(node: Any) -> bool:
    return any(kind.__module__.startswith("flax.nnx") for kind in type(node).__mro__)
