"""When one shape is *hot*, and deserves an executable with no padding and no masks.

`Adaptive` and the process-wide mode both promote shapes by this rule.
"""

import math
from dataclasses import dataclass

from ..routing.route import Route
from .prices import COST_OF_MASKS

EARLY = 1 / 8
"""The share of a compile that a shape must lose, where waiting any longer is unlikely to help."""


def padding(route: Route) -> float:
    """The share of a call's bucket that is not its data."""
    return 1 - math.prod(route.sizes[name] / rung for name, rung in route.rungs if rung)


def loss_per_call(route: Route, seconds: float) -> float:
    """How much of a call's time in its bucket an executable of its own would save."""
    return seconds * max(padding(route), COST_OF_MASKS)


def is_hot(lost_seconds: float, compile_seconds: float) -> bool:
    """Compiling once the loss equals a compile costs at most twice the best possible."""
    return lost_seconds > compile_seconds


class Credit:
    """The seconds that the mode may risk on first buckets, which pay only if more sizes come.

    It starts at half a second. Each exact compile adds a quarter of its estimated time, and each
    compile that is avoided adds all of it. So a program with few shapes loses little.
    """

    def __init__(self) -> None:
        self.seconds = 0.5

    def note_exact_compile(self, seconds: float) -> None:
        self.seconds += seconds / 4

    def take(self, seconds: float, must: bool) -> bool:
        if is_taken := must or seconds <= self.seconds:
            self.seconds -= seconds
        return is_taken


@dataclass
class Preparation:
    """A server's terms: every bucket is compiled before the traffic, so no shape is ever hot."""

    longest: int
    """The greatest size that a request may have."""
    is_over: bool = False


class Traffic:
    """How the shapes of one family come and go."""

    def __init__(self, credit: Credit, preparation: Preparation | None = None) -> None:
        self.credit, self.preparation = credit, preparation
        self.calls = self.shapes = self.proved_hot = 0
        self._calls_at_newest_shape = 0

    def note_new_shape(self) -> None:
        self.shapes += 1
        self._calls_at_newest_shape = self.calls + 1

    @property
    def favours_exact_shapes(self) -> bool:
        """Whether a shape that has come back will probably keep coming, so it is promoted early.

        That is so once no new shape has come for long, as with the layers of a model. It is also so
        if many shapes have turned out to be hot, as when a solver takes one problem after another.
        """
        only_repeats = self.calls > 5 * self._calls_at_newest_shape
        return only_repeats or self.proved_hot > EARLY * self.shapes


class Standing:
    """What the calls of one shape have lost by having no executable of their own."""

    __slots__ = ("_compile", "_traffic", "calls", "loss", "lost")

    def __init__(self, traffic: Traffic, compile_seconds: float, loss: float = 0.0) -> None:
        self._traffic, self._compile = traffic, compile_seconds
        self.calls, self.lost = 0, 0.0
        self.loss = loss
        """The seconds that each call loses."""
        traffic.note_new_shape()

    def note_call(self) -> None:
        if not self.calls and self._traffic.calls:  # the family's first call paid for a compile
            self._traffic.credit.seconds += self._compile
        self._traffic.calls += 1
        self.calls += 1
        self.lost += self.loss

    @property
    def is_hot(self) -> bool:
        if self.lost < EARLY * self._compile or self._traffic.preparation:
            return False
        return is_hot(self.lost, self._compile) or self._traffic.favours_exact_shapes

    def note_promotion(self) -> None:
        """The shape may still come back, from another function or a new closure.

        An executable for one of those may never run again, so each promotion doubles the wait.
        """
        self._traffic.proved_hot += is_hot(self.lost, self._compile)
        self._traffic.credit.seconds -= self._compile + self.lost
        self.lost, self._compile = 0.0, 2 * self._compile
