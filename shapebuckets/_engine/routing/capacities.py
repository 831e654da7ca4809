"""Capacities for the sizes that a call's arguments do not show, and what to do when one is wrong.

Such a size either depends on the data, or is a length in a template that has no formula. A data
size starts with the capacity that it last had. The program reports the true value, and a call that
overflowed the capacity runs again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..._errors import Fallback, SizeError
from ..._masking import conditions
from ..._masking.data_sizes import Limit, is_monotonic
from ..._observe.tally import Rungs
from ..._program import idioms
from ..._sizes.ladders import DEFAULT, Ladders
from ..._sizes.region import Bucket, Guard
from ..methods import Binding, Variant

# A size with a ceiling starts with the ceiling as its capacity, up to this limit on memory.
_MOST_AT_FIRST = 2**20
# The next power of two does not fit the int32 in which the program keeps a size.
_MOST_EVER = 2**30
# A capacity shrinks once this many calls in a row have used at most `1 / _SHRINK_RATIO` of it.
_CALLS_BEFORE_SHRINKING = 8
_SHRINK_RATIO = 4
_SMALL_CAPACITY = 64
# Once a size overflows, later sizes come from truncated data and may be far too large. A later size
# gets more capacity only if it is at most this many times the first. Growing them together saves
# one more run for each.
_PLAUSIBLE_RATIO = 16


@dataclasses.dataclass
class WrongGuess(Exception):
    """A run's results are invalid: a data size overflowed, or broke an assumption of the trace."""

    overflowed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    unexpected: Mapping[str, int] = dataclasses.field(default_factory=dict)
    source: str = ""
    breach: Fallback | None = None
    """Set if the sizes were right, but the data broke a rule's condition."""

    @property
    def fallback(self) -> Fallback:
        return self.breach or idioms.fallback("data-dependent size", self.source)


def read_report(
    limits: Mapping[str, Limit],
    assumptions: Sequence[Guard],
    known: Mapping[str, int],
    report: Sequence[Sequence[int]],
) -> dict[str, int]:
    """The `known` sizes plus the data sizes, whose least and greatest values are in `report`."""
    sizes, ranges = dict(known), {}
    # Check the sizes in the order they were defined: after a wrong guess, the rest may be garbage.
    for (name, limit), (low, high) in zip(limits.items(), report, strict=True):
        if low > high:  # it is made in a loop or a branch that never ran
            continue
        sizes[name], ranges[name] = high, range(low, high + 1)
        if limit.can_overflow and high > limit.capacity:
            later = zip(limits.items(), report, strict=True)
            raise WrongGuess(
                {
                    other: most
                    for (other, its), (_, most) in later
                    if its.can_overflow and its.capacity < most <= _PLAUSIBLE_RATIO * high
                }
            )
        for guard in assumptions:
            if name in guard.expr.variables and guard.expr.variables <= sizes.keys():
                _require(guard, sizes, ranges)
    return sizes


def _require(guard: Guard, sizes: Mapping[str, int], ranges: Mapping[str, range]) -> None:
    names = [name for name in ranges if name in guard.expr.variables]
    if all(len(ranges[name]) == 1 for name in names):
        cases = [{name: sizes[name] for name in names}]
    elif is_monotonic(guard, names):
        cases = [{names[0]: ranges[names[0]][end]} for end in (0, -1)]
    else:  # a loop made several values, and those between the extremes are not known
        raise WrongGuess(source=guard.source)
    for case in cases:
        if not guard.holds({**sizes, **case}):
            if breach := conditions.fallback(names[0], guard.source):
                raise WrongGuess(breach=breach)
            raise WrongGuess(unexpected=case, source=guard.source)


class Capacities:
    """For one signature: the capacities that each variant has in each bucket."""

    def __init__(self) -> None:
        self._of: defaultdict[Rungs, dict[Variant, Rungs]] = defaultdict(dict)
        self._latest: dict[str, int] = {}
        """The latest capacity of each size with no ceiling, for a new bucket or variant."""
        self._small_values: dict[tuple[Variant, Rungs, str], list[int]] = {}

    def choose(
        self,
        variant: Variant,
        binding: Binding,
        rungs: Rungs,
        ladders: Ladders,
        learns_below_ceilings: bool,
    ) -> Rungs:
        chosen = dict(self._of[rungs].get(variant, ()))
        for name, size in binding.free_sizes.items():
            if size > chosen.setdefault(name, max(binding.largest[name], size, DEFAULT.min)):
                chosen[name] = 2 * size
        for name, has_ceiling in variant.learned.items():
            if not has_ceiling:
                chosen.setdefault(name, self._latest.get(name) or ladders.rung(name, 1))
            elif learns_below_ceilings:
                chosen.setdefault(name, _MOST_AT_FIRST)
            else:
                chosen.pop(name, None)
        self._of[rungs][variant] = tuple(chosen.items())
        return self._of[rungs][variant]

    def latest(self, names: Sequence[str]) -> list[int]:
        return [self._latest[name] for name in names if name in self._latest]

    def keep(self, variant: Variant, bucket: Bucket) -> bool:
        """Start the next call from this bucket's capacities. Return whether they have changed."""
        before, self._of[bucket.rungs][variant] = (
            self._of[bucket.rungs].get(variant),
            bucket.capacities,
        )
        self._latest |= {
            n: each for n, each in bucket.capacities if variant.learned.get(n) is False
        }
        return before != bucket.capacities

    def shrunk(
        self,
        variant: Variant,
        bucket: Bucket,
        limits: Mapping[str, Limit],
        values: Mapping[str, int],
        ladders: Ladders,
    ) -> Bucket | None:
        """Note a run's values, and give a smaller bucket if this one has long been too large."""
        smaller = {}
        for name, _ in bucket.capacities:
            if name in limits and name in values:
                recent = self._small_values.pop(key := (variant, bucket.rungs, name), [])
                if max(values[name] * _SHRINK_RATIO, _SMALL_CAPACITY + 1) > limits[name].capacity:
                    continue
                if len(recent := [*recent, values[name]]) < _CALLS_BEFORE_SHRINKING:
                    self._small_values[key] = recent
                else:
                    smaller[name] = max(recent)
        return resized(variant, bucket, smaller, ladders) if smaller else None


def resized(
    variant: Variant, bucket: Bucket, values: Mapping[str, int], ladders: Ladders
) -> Bucket:
    """The bucket with the least capacities that hold these data sizes."""
    capacities = dict(bucket.capacities)
    for i, (name, value) in enumerate(values.items()):
        if variant.learned[name]:  # the function's ladder is for its dimensions, and may be short
            capacities[name] = DEFAULT.rung(max(value, 1))
        elif value > _MOST_EVER:
            if i == 0:
                raise SizeError(f"a size that depends on the data is over {_MOST_EVER}, the limit")
        elif ladders.holds(name, value):
            capacities[name] = ladders.rung(name, max(value, 1))
        elif i == 0:  # a later value may come from truncated data
            raise SizeError(
                f"a size that depends on the data is {value}, past the last bucket, "
                f"{ladders[name].max}; extend `buckets`"
            )
    return bucket._replace(capacities=tuple(capacities.items()))
