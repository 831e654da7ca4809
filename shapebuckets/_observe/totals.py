"""Counts of every compile in the process. Unlike the ledger's rows, they only grow."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from .tally import OTHER, Count, Tally

MOST_LINES = 128
_LONGEST_LABEL = 200


class Cause(enum.StrEnum):
    """Why a compile happened. Each compile has exactly one cause."""

    WARM_UP = enum.auto()
    BUCKETED = enum.auto()
    """A compile of a bucketed function, or one made during its fallback."""
    FIRST = enum.auto()
    REPEAT = enum.auto()
    """Plain JAX has compiled this function, or this line's operation, before."""
    MODE_NEW = enum.auto()
    """The process-wide mode leaves a program's first two shapes to JAX."""
    MODE_BUCKET = enum.auto()
    MODE_HOT = enum.auto()
    MODE_UNMASKED = enum.auto()


@dataclass
class Total:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


class Line(NamedTuple):
    function: str
    where: str


by_cause = {cause: Total() for cause in Cause}
recompiles = {Line(OTHER, OTHER): Total()}
"""Recompiles by line. First compiles are left out, so a program's setup does not fill this."""
absorbable = Total()
"""The recompiles in plain JAX that the process-wide mode would have avoided."""
served = Total()
"""The compiles that JAX would have made for the shapes that the mode has served."""
padded_round_trips = Count()
"""The arrays that left an accelerator so that an `sb.Padded` could be made or unpadded."""


def note_recompile(line: Line, seconds: float) -> None:
    line = Line(*(text[-_LONGEST_LABEL:] for text in line))
    has_room = line in recompiles or len(recompiles) <= MOST_LINES
    recompiles.setdefault(line if has_room else Line(OTHER, OTHER), Total()).add(seconds)


def note_served(tally: Tally, compile_seconds: float) -> None:
    """Count a shape that the mode serves for the first time.

    `compile_seconds` estimates the time saved: JAX took that long for another shape of the program.
    """
    tally.is_automatic = True
    served.add(compile_seconds)


def overall() -> Total:
    return _sum(*Cause)


def avoided() -> Total:
    """The compiles that the mode avoided, less those of its buckets and of promoted shapes."""
    spent = _sum(Cause.MODE_BUCKET, Cause.MODE_HOT)
    return Total(served.count - spent.count, served.seconds - spent.seconds)


def _sum(*causes: Cause) -> Total:
    parts = [by_cause[cause] for cause in causes]
    return Total(sum(each.count for each in parts), sum(each.seconds for each in parts))
