"""The warm path for `Padded` arguments, whose true sizes are new on nearly every call."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._arguments.leaves import named_shape
from .._padded import Padded
from .._sizes.region import Guard, all_hold
from .._sizes.spec import Axes
from .plan import Plan


class Follower:
    """Stands for one plan at every size that its executable is valid for."""

    def __init__(self, plan: Plan, leaves: Sequence[Any], given_sizes: Sequence[str]) -> None:
        self._plan = plan
        route, rooms = plan.route, plan.executable.rooms
        padded = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) is Padded}
        self._guards: Sequence[Guard] = ()
        axes: Mapping[int, Axes] = {}
        if (
            route.variant
            and route.bucket
            and all(x.capacity == rooms[i] for i, x in padded.items())
        ):
            self._guards = (*route.variant.guards, *route.bucket.growth)
            axes = route.signature.axes
        # Each axis is a dimension's name, or a length that must stay as it is.
        self._shapes = [(i, named_shape(x.shape, axes.get(i))) for i, x in padded.items()]
        others = (names for i, names in route.signature.axes.items() if i not in padded)
        pinned = {*given_sizes, *(name for names in others for name in names)}
        free = {name for _, shape in self._shapes for name in shape} - pinned
        self._pinned = {name: size for name, size in route.sizes.items() if name not in free}

    def plan_for(self, leaves: Sequence[Any]) -> Plan | None:
        sizes = self._pinned.copy()
        for i, expected in self._shapes:
            for name, size in zip(expected, leaves[i]._shape, strict=True):
                if size != (sizes.setdefault(name, size) if type(name) is str else name):
                    return None
        if sizes == self._plan.route.sizes:
            return self._plan
        return self._plan.at(sizes) if all_hold(self._guards, sizes) else None
