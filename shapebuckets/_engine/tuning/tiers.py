"""When one shape is *hot*, and deserves an executable with no padding and no masks.

`Adaptive` and the process-wide mode both promote shapes by this rule.
"""

import math

from ..routing.route import Route

# Masks slow a program by about this much, even with no padding.
_COST_OF_MASKS = 0.1


def padding(route: Route) -> float:
    """The share of a call's bucket that is not its data."""
    return 1 - math.prod(route.sizes[name] / rung for name, rung in route.rungs if rung)


def loss_per_call(route: Route, seconds: float) -> float:
    """How much of a call's time in its bucket an executable of its own would save."""
    return seconds * max(padding(route), _COST_OF_MASKS)


def is_hot(lost_seconds: float, compile_seconds: float) -> bool:
    """Compiling once the loss equals a compile costs at most twice the best possible."""
    return lost_seconds > compile_seconds
