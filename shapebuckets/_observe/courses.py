"""`Course`: what the compiles of one call in the source have shown."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import EMPTY_ARRAY, Fallback
from .._program import idioms
from .changes import ABSORBED, MOST_VALUES, Aspect, History
from .outlines import Outlines
from .sightings import EXACT_BY_CHOICE, ModeBucket, Sighting

# The mode leaves two shapes of a program to JAX, and the smallest sizes may have another program.
_MOST_NEW_IN_A_ROW = 4
# A large program is left to JAX for this many shapes.
_MOST_NEW_OF_ONE_OUTLINE = 5
_CHANGING = idioms.fallback(idioms.CHANGING_PROGRAM, "")


@dataclass
class Course(History):
    """The compiles of one call in the source, such as one of a line's eager operations."""

    outlines: Outlines = field(default_factory=Outlines)
    is_under_the_mode: bool = False
    buckets: Counter[str] = field(default_factory=Counter)
    dimensions: Mapping[str, str] = field(default_factory=dict)
    """Those of the latest bucket."""
    fallbacks: Counter[Fallback] = field(default_factory=Counter)
    """Why the mode left compiles to JAX."""
    new_in_a_row: int = 0
    """The number of shapes that the mode has taken for new, since it last made a bucket."""

    def note(self, sighting: Sighting) -> None:
        reason = sighting.reason
        self.is_under_the_mode = reason is not None
        if sighting.outline:
            self.outlines.add(sighting.outline)
        if isinstance(reason, Fallback):
            count_up(self.fallbacks, reason, 1)
        elif isinstance(reason, ModeBucket):
            count_up(self.buckets, reason.bucket, 1)
            self.dimensions, self.new_in_a_row = sighting.dimensions, 0
        self.new_in_a_row += reason == EXACT_BY_CHOICE

    def obstacle(self) -> Fallback | None:
        """Why buckets do not stop the compiles, or would not. One empty array is no obstacle."""
        for fallback, count in self.fallbacks.most_common():
            if count > 1 or fallback != EMPTY_ARRAY:
                return fallback
        return self.outlines.obstacle() or self.changing_program()

    def changing_program(self) -> Fallback | None:
        """Set if the mode keeps taking the call's programs for unrelated ones."""
        known, aspects = self.outlines.changing_program(), {each.aspect for each in self.series}
        is_long = self.new_in_a_row > (_MOST_NEW_IN_A_ROW if known else _MOST_NEW_OF_ONE_OUTLINE)
        is_unexplained = aspects and aspects <= ABSORBED | {Aspect.STATIC}
        if is_long and is_unexplained and not self.is_mostly_reordered:
            return known or _CHANGING
        return None


def count_up(counter: Counter[Any], key: Hashable, count: int) -> None:
    """A full counter takes no new key."""
    if key in counter or len(counter) < MOST_VALUES:
        counter[key] += count
