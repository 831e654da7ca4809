"""What is kept for arguments that have been served, so that the next such call decides nothing."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _jax
from .._sizes.region import Checklist
from .._tables import remember
from .arguments.examples import FlatMapCall
from .arguments.leaves import named_shape
from .compiling.cache import CacheEntry
from .compiling.executable import Executable
from .plan import Plan
from .routing.route import Route
from .transfers.padded import Padded

MOST_SHAPES = 4096
_MOST_FINGERPRINTS = 2**18  # over all warm calls, so that a large tree of weights gets fewer

Shapes = Mapping[int, tuple[int, ...]]
"""The true shape of each `Padded`, by its index among the leaves."""


def keep(table: dict[Any, Any], key: tuple[Any, ...], warm: "WarmCall") -> None:
    remember(table, key, warm, min(MOST_SHAPES, _MOST_FINGERPRINTS // len(key)))


class WarmRoute:
    """The route of arguments that were served before, and the other sizes that may take it.

    A `Padded` has a new true size on nearly every call, so it is known by its capacity, and one
    entry serves every size that the executable is valid for. `places` maps each position in the
    call that may hold a `Padded` to its index in `leaves`. All other leaves must keep their shapes.
    """

    def __init__(
        self,
        route: Route,
        leaves: Sequence[Any],
        places: Mapping[int, int],
        given_sizes: Sequence[str] = (),
    ) -> None:
        self.route = route
        axes, lengths = route.signature.axes, dict(route.bucket.rungs)
        padded = {i: index for i, index in places.items() if type(leaves[index]) is Padded}
        self.padded = [*padded.values()]
        may_change = not (route.is_exact or route.is_for_one_size) and all(
            leaves[index].capacity == route.signature.inputs[i].shape_at(lengths)
            for i, index in padded.items()
        )
        alike: dict[tuple[str | int, ...], list[int]] = {}
        for i, index in padded.items():
            shape = named_shape(leaves[index].shape, axes.get(i) if may_change else None)
            alike.setdefault(shape, []).append(index)
        known = {*given_sizes, *(n for i, names in axes.items() if i not in padded for n in names)}

        self._twins = [(first, other) for first, *others in alike.values() for other in others]
        """Pairs of leaves that must have the same shape, as in a decoder's cache."""
        self._reads: list[tuple[int, int, str]] = []
        """The leaf and the axis that give each size."""
        self._checks: list[tuple[int, int, Any]] = []
        """Axes that must equal a size, by its name, or a fixed length."""
        for shape, (index, *_) in alike.items():
            for axis, name in enumerate(shape):
                if isinstance(name, str) and name not in known:
                    known.add(name)
                    self._reads.append((index, axis, name))
                elif isinstance(name, str) or axis in leaves[index]._axes:
                    self._checks.append((index, axis, name))
        self._guards = Checklist(route.guards if self._reads else ())

    def route_for(self, leaves: Sequence[Any]) -> Route | None:
        route = self.route_at({index: leaves[index]._shape for index in self.padded})
        return route if route is self.route or (route and route.is_still_valid()) else None

    def route_at(self, shapes: Shapes) -> Route | None:
        route = self.route
        sizes = {**route.sizes}
        for index, axis, name in self._reads:
            sizes[name] = shapes[index][axis]
        for index, other in self._twins:
            if shapes[index] != shapes[other]:
                return None
        for index, axis, expected in self._checks:
            if shapes[index][axis] != sizes.get(expected, expected):
                return None
        if sizes == route.sizes:
            return route
        if not self._guards.passes(sizes):
            return None
        return Route(route.signature, sizes, route.variant, route.bucket, route.refusals)


class WarmCall:
    """A call's plan, and its executable's place in the cache. It has a route for each example."""

    _seen: tuple[Shapes, Shapes] = {}, {}
    """The shapes of the last two calls."""
    _expected: tuple[Shapes, Plan | None] = {}, None

    def __init__(self, plan: Plan, entry: CacheEntry, examples: Sequence[WarmRoute]) -> None:
        self.plan = plan
        self.entry = entry
        self.context = _jax.jit_key()
        self.padded = tuple([index for example in examples for index in example.padded])
        self._examples = examples if self.padded else ()  # there may be thousands with none

    def plan_for(self, leaves: Sequence[Any], executable: Executable) -> Plan | None:
        shapes = {index: leaves[index]._shape for index in self.padded}
        self._seen = self._seen[1] or shapes, shapes
        expected, plan = self._expected
        if shapes != expected:
            plan = self._plan_at(shapes, executable)
        for route in plan.examples if plan and plan is not self.plan else ():
            if not route.is_still_valid():
                return None
        return plan

    def look_ahead(self, executable: Executable) -> None:
        """While the device is busy, plan for each `Padded` to grow as much as it last did."""
        if not executable.size_arguments.are_only_sizes:  # a formula may fail at a guessed size
            return
        before, now = self._seen
        shapes = {index: _grown(before[index], shape) for index, shape in now.items()}
        if shapes != self._expected[0]:
            self._expected = shapes, self._plan_at(shapes, executable)

    def _plan_at(self, shapes: Shapes, executable: Executable) -> Plan | None:
        routes = []
        for example in self._examples:
            if (route := example.route_at(shapes)) is None:
                return None
            routes.append(route)
        return self.plan if routes == [self.plan.route] else self.plan.at(routes, executable)


class WarmBatch(WarmCall):
    """A `WarmCall` for a `map` that ran as one batch, such as a decode step of several caches."""

    def __init__(self, plan: Plan, entry: CacheEntry, whole: FlatMapCall) -> None:
        self._places, examples = whole.places(), []
        for slot, route in enumerate(plan.examples):
            own = [x.start + slot * x.step if type(x) is slice else x for x in self._places]
            examples.append(WarmRoute(route, whole.leaves, dict(enumerate(own))))
        super().__init__(plan, entry, examples)

    def batched(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves as a plan takes them, with a list where the examples differ."""
        return [leaves[place] for place in self._places]


@functools.lru_cache(maxsize=256)  # a decoder's cache has many leaves, mostly of one shape
def _grown(before: tuple[int, ...], now: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([new + max(new - old, 0) for old, new in zip(before, now, strict=True)])
