"""A route says which program serves a call: a signature's variant, in one bucket."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import jax

from .._errors import Fallback
from .._methods import Instance, Variant
from .._observe.tally import Count, Rungs, Tally
from .._sizes.region import Bucket, Guard, all_hold
from .._tracing.trace import Refusal
from .cache import Key
from .executable import Batch, Executable
from .signature import Signature


@dataclass(eq=False, slots=True)
class Route:
    """Which program serves a call."""

    signature: Signature
    sizes: Mapping[str, int]
    variant: Variant
    bucket: Bucket
    refusals: tuple[Refusal, ...] = ()
    """Why the methods before this variant's own could not serve."""
    instance: Instance | None = None
    """For a template: what the trace at these sizes found."""
    batch: Batch | None = None
    data_sizes: Mapping[str, int] = field(default_factory=dict)
    """Values that earlier runs of this call found, against the assumptions of their variants."""
    _charge: tuple[int, list[Count]] | None = field(default=None, init=False)

    @property
    def key(self) -> Key:
        return Key(self.signature.serial, self.variant.serial, self.bucket, self.batch)

    @property
    def is_exact(self) -> bool:
        return not self.variant.method.pads

    @property
    def fallback(self) -> Fallback | None:
        """Why it runs at its exact shape, unless that is because nothing in it varies."""
        return self.refusals[-1].fallback if self.refusals and self.is_exact else None

    @property
    def rungs(self) -> Rungs:
        return () if self.is_exact else self.bucket.rungs

    @property
    def all_sizes(self) -> Mapping[str, int]:
        return {**self.sizes, **self.instance.free_sizes} if self.instance else self.sizes

    @property
    def guards(self) -> list[Guard]:
        """Other sizes in the bucket take this route if they pass these, or else a template's."""
        refused = (guard for refusal in self.refusals for guard in refusal.guards)
        return [*refused, *(() if self.instance else self.variant.guards), *self.bucket.growth]

    @property
    def can_batch(self) -> bool:
        signature = self.signature
        is_spread = any(len(each.device_set) > 1 for each in signature.placements if each)
        if is_spread or signature.in_host_memory:
            return False
        return self.variant.can_batch and self.variant not in signature.unbatchable

    def batched(self, batch: Batch) -> "Route":
        fields = self.signature, self.sizes, self.variant, self.bucket, self.refusals, self.instance
        return Route(*fields, batch)

    def charge(self, tally: Tally) -> tuple[int, list[Count]]:
        """A call's elements of data, and the counts besides its bucket's that it adds one to."""
        if self._charge is None:
            counts = [*tally.size_counts(self.sizes), tally.method_count(self.variant.method.name)]
            if self.refusals and (fallback := self.fallback):
                counts.append(tally.fallback_count(fallback))
            self._charge = self.signature.elements(self.sizes), counts
        return self._charge

    def padded_inputs(self) -> list[jax.ShapeDtypeStruct]:
        lengths, signature = dict(self.bucket.rungs), self.signature
        return [
            jax.ShapeDtypeStruct(x.shape_at(lengths), x.dtype, weak_type=x.weak_type, sharding=on)
            for x, on in zip(signature.inputs, signature.placements, strict=True)
        ]


def smallest_valid(
    route: Route, compiled: Iterable[tuple[Route, Executable]]
) -> tuple[Route, Executable] | None:
    """The route in the smallest of these buckets that can serve it, with its executable."""
    needed = {**dict(route.bucket.capacities), **route.all_sizes}
    valid = [
        (dataclasses.replace(route, bucket=other.bucket), executable)
        for other, executable in compiled
        if (other.variant, other.batch) == (route.variant, route.batch)
        and not route.is_exact
        and all(needed.get(name, math.inf) <= n for name, n in other.bucket.lengths)
        and all_hold(other.bucket.growth, route.sizes)
    ]

    def cost(candidate: tuple[Route, Executable]) -> tuple[int, int]:
        bucket = candidate[0].bucket
        return math.prod(n or 1 for _, n in bucket.rungs), sum(n for _, n in bucket.capacities)

    return min(valid, key=cost, default=None)
