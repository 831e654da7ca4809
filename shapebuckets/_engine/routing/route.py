"""A route says which program serves a call: a signature's variant, in one bucket."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ..._errors import Fallback
from ..._observe.events import Event
from ..._observe.tally import Rungs, Tally, label
from ..._program.trace import Refusal
from ..._sizes.bounds import bounds
from ..._sizes.region import Bucket, Guard, all_hold, verdict
from .. import processes
from ..methods import NOTHING_BOUND, Binding, Variant
from .signature import Signature


class Batch(NamedTuple):
    """`slots` examples in one run, each with its own sizes and its own `mapped` leaves."""

    slots: int
    mapped: tuple[int, ...]
    separate: frozenset[int] = frozenset()
    """The mapped leaves that are not stacked, but passed as an array for each slot."""
    separate_results: bool = False

    @property
    def is_stacked(self) -> bool:
        return not (self.separate or self.separate_results)


class Key(NamedTuple):
    """Names an executable. It holds serial numbers, so it keeps no signature or variant alive."""

    signature: int
    variant: int
    bucket: Bucket
    batch: Batch | None


@dataclass(eq=False, slots=True)
class Route:
    """Which program serves a call."""

    signature: Signature
    sizes: Mapping[str, int]
    variant: Variant
    bucket: Bucket
    refusals: tuple[Refusal, ...] = ()
    """Why the methods tried before this variant's method could not serve the call."""
    binding: Binding = NOTHING_BOUND
    batch: Batch | None = None
    data_sizes: Mapping[str, int] = field(default_factory=dict)
    """The data sizes that earlier runs of this call found, where they broke an assumption."""
    _event: Event | None = field(default=None, init=False)

    @property
    def key(self) -> Key:
        return Key(self.signature.serial, self.variant.serial, self.bucket, self.batch)

    @property
    def is_exact(self) -> bool:
        return not self.variant.method.pads

    @property
    def is_for_one_size(self) -> bool:
        """Whether other sizes need a trace of their own, though they may share its executable."""
        return self.variant.method.traces_each_size

    @property
    def fallback(self) -> Fallback | None:
        """Why the call runs at its exact shape. None if it is bucketed, or has nothing to pad."""
        return self.refusals[-1].fallback if self.refusals and self.is_exact else None

    @property
    def rungs(self) -> Rungs:
        return self.bucket.rungs if self.variant.method.pads else ()

    @property
    def all_sizes(self) -> Mapping[str, int]:
        free = self.binding.free_sizes
        return {**self.sizes, **free} if free else self.sizes

    @property
    def guards(self) -> list[Guard]:
        """The guards that other sizes in the bucket must pass to take this route.

        A template's own guards are left out, since each size is matched to a template by its trace.
        """
        refused = (guard for refusal in self.refusals for guard in refusal.guards)
        own = () if self.is_for_one_size else self.variant.guards
        ranges = {name: (min(rung, 1), rung) for name, rung in self.bucket.rungs}
        pattern = self.variant.patterns.guards(self.sizes) if self.variant.patterns else []
        pattern = [g for g in pattern if not verdict(g.relation, bounds(g.expr, ranges))]
        return [*refused, *own, *self.bucket.guards, *pattern]

    @property
    def devices(self) -> frozenset[Any]:
        return self.signature.devices | self.variant.spread.devices

    @property
    def can_batch(self) -> bool:
        signature = self.signature
        if len(self.devices) > 1 or signature.has_host_leaves:
            return False
        return self.variant.can_batch and self.variant not in signature.unbatchable

    def is_still_valid(self) -> bool:
        """Whether the variant is still true at these sizes, for routes that skip the `Router`."""
        freshness = self.signature.freshness
        if freshness.has_served(self.variant, self.sizes):
            return True
        if is_true := not freshness.is_stale(self.variant, self.sizes):
            freshness.note_call(self.variant, self.sizes)
        return is_true

    def agree_with_peers(self, function: str) -> bool:
        """Check that the other processes of the mesh chose this bucket. False if there are none."""
        if peers := processes.of(self.devices):
            bucket = f"the bucket {label(self.bucket.lengths)}" if self.rungs else "no bucket"
            processes.agree(peers, f"{function} at the sizes {dict(self.sizes)}, in {bucket}")
        return bool(peers)

    def batched(self, batch: Batch) -> "Route":
        fields = self.signature, self.sizes, self.variant, self.bucket, self.refusals, self.binding
        return Route(*fields, batch)

    def tightened(self) -> "Route":
        """This route, with a bucket that holds exactly these sizes and so needs no masks."""
        bucket = self.bucket._replace(rungs=tuple(self.sizes.items()), is_tight=True)
        return dataclasses.replace(self, bucket=bucket)

    def event(self, tally: Tally) -> Event:
        """The event to record for a call that takes this route."""
        if self._event is None:
            method, fallback = self.variant.method.name, self.fallback if self.refusals else None
            elements = self.signature.elements(self.sizes)
            self._event = Event("call", tally, self.rungs, self.sizes, method, fallback, elements)
        return self._event

    def padded_inputs(self) -> list[jax.ShapeDtypeStruct]:
        lengths, signature = dict(self.bucket.lengths), self.signature
        pairs = zip(signature.inputs, signature.formats, strict=True)
        return [each.struct_at(lengths, sharding) for each, sharding in pairs]


def smallest_valid(route: Route, others: Iterable[Route]) -> Route | None:
    """`route`, moved to the smallest bucket among `others` that can serve it. None if none can."""
    needed = {**dict(route.bucket.capacities), **route.all_sizes}
    valid = [
        other.bucket
        for other in others
        if (other.variant, other.batch) == (route.variant, route.batch)
        and not route.is_exact
        and all(needed.get(name, math.inf) <= n for name, n in other.bucket.lengths)
        and all_hold(other.bucket.guards, route.sizes)
    ]

    def cost(bucket: Bucket) -> tuple[int, int]:
        return math.prod(n or 1 for _, n in bucket.rungs), sum(n for _, n in bucket.capacities)

    return dataclasses.replace(route, bucket=min(valid, key=cost)) if valid else None
