"""`Losses`: the time that went to anything other than computing results."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(kw_only=True)
class Losses:
    """Compiles, loads and traces are timed. The rest is estimated; see `tuning/meter.py`."""

    compiles: int = 0
    loads: int = 0
    """The executables that came from the disk cache. They are not among the `compiles`."""
    traces: int = 0
    compile_seconds: float = 0.0
    load_seconds: float = 0.0
    trace_seconds: float = 0.0
    padding_seconds: float = 0.0
    transfer_seconds: float = 0.0
    repadding_seconds: float = 0.0
    """What it would take to pad the trimmed results again, for another call. It is no loss."""
    useful_seconds: float = 0.0
    """What the padded calls would have taken at their own shapes. It is no loss."""

    @property
    def seconds(self) -> float:
        timed = self.compile_seconds + self.load_seconds + self.trace_seconds
        return timed + self.padding_seconds + self.transfer_seconds

    def add(self, other: "Losses") -> None:
        for name, amount in vars(other).items():
            vars(self)[name] += amount

    def times(self, count: float) -> "Losses":
        return Losses(**{name: amount * count for name, amount in vars(self).items() if amount})

    @classmethod
    def total(cls, parts: Iterable["Losses"]) -> "Losses":
        total = cls()
        for part in parts:
            total.add(part)
        return total
