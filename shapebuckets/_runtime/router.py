"""Finds a call's signature, sizes and bucket."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from .. import _jax
from .._arguments import leaves as leaf_facts
from .._arguments.call import Call
from .._arguments.form import Parameters
from .._arguments.inference import InferredDims
from .._arguments.layout import DeclaredDims, Layout, layout_of, origin, read_sizes
from .._errors import Fallback, SizeError
from .._observe.tally import Rungs
from .._padded import Padded
from .._sizes.expr import Expr, evaluate
from .._sizes.ladders import Ladders
from .._sizes.region import Bucket, Guard
from .cache import Cache
from .executable import Batch
from .signature import Signature, Variant

_MOST_LAYOUTS = 256


@dataclass(slots=True)
class Route:
    """Which program serves a call."""

    signature: Signature
    sizes: Mapping[str, int]
    variant: Variant | None = None
    """None if the call runs at its exact shape."""
    bucket: Bucket | None = None
    fallback: Fallback | None = None
    """Why it runs at its exact shape, unless that is because nothing in it varies."""
    batch: Batch | None = None

    @property
    def key(self) -> Hashable:
        if self.variant is None:
            return tuple(self.sizes.items())
        return self.variant.serial, self.bucket, self.batch

    @property
    def lengths(self) -> Mapping[str, int]:
        """The padded length of each dimension."""
        return dict(self.bucket.rungs) if self.bucket else self.sizes

    @property
    def can_batch(self) -> bool:
        spread = (len(each.device_set) > 1 for each in self.signature.placements if each)
        return bool(self.variant and self.variant.can_batch) and not any(spread)

    @property
    def label(self) -> Rungs:
        return self.bucket.rungs if self.bucket else ()


class Router:
    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        dims: DeclaredDims | InferredDims,
        ladders: Ladders,
        cache: Cache,
        grows: bool,
        signature_type: Callable[..., Signature],
    ) -> None:
        self._function = function
        self._parameters = parameters
        self.dims = dims
        self.ladders = ladders
        self.cache = cache
        self._grows = grows
        self._signature_type = signature_type
        self._layouts: dict[Hashable, Layout] = {}
        self.signatures: dict[Hashable, Signature] = {}
        self._aliases: dict[Hashable, Signature] = {}
        """The signatures again, by keys that are quick to make but differ for NumPy and JAX."""
        self._lock = threading.Lock()

    def identify(
        self, call: Call, fingerprints: Sequence[Hashable] = ()
    ) -> tuple[Signature, dict[str, int]]:
        structure = call.form.slots, call.tree
        layout = self._layouts.get(structure)
        if layout is None:
            layout = layout_of(call.form.slots, call.tree, self.dims.specs(call.form.slots))
            remember(self._layouts, structure, layout, _MOST_LAYOUTS)
        axes = self.dims.axes(structure, layout, call.leaves)
        given = dict(zip(call.form.slots.sizes, call.given_sizes, strict=True))
        sizes = read_sizes(layout, axes, call.leaves, given)
        for name, size in sizes.items():
            if not self.ladders.holds(name, size):
                raise SizeError(
                    f"{name} is {size} in {origin(name, layout, axes, given)}, past the last "
                    f"bucket, {self.ladders[name].max}; shorten the input, or extend `buckets`"
                )

        quick = list(fingerprints or leaf_facts.fingerprints(call.leaves))
        for i, names in axes.items():
            quick[i] = leaf_facts.fingerprint_without_sizes(call.leaves[i], names)
        alias = structure, call.static, _jax.trace_context(), *quick
        signature = self._aliases.get(alias)
        if signature is None:
            signature = self._signature(call, layout, axes)
            remember(self._aliases, alias, signature, self._most_signatures)
        return signature, sizes

    @property
    def _most_signatures(self) -> int:
        return 2 * (self.cache.maxsize + self.cache.max_fallbacks)

    def _signature(self, call: Call, layout: Layout, axes: Mapping[int, Any]) -> Signature:
        avals = [*map(leaf_facts.aval, call.leaves, layout.paths)]
        placements = [*map(leaf_facts.placement, call.leaves)]
        description: dict[str, Hashable] = {"JAX's settings": _jax.trace_context()}
        description |= zip([*call.form.slots.static, "the instance"], call.static, strict=False)
        description |= zip(call.form.slots.dynamic, call.tree.children(), strict=True)
        for i, (path, aval) in enumerate(zip(layout.paths, avals, strict=True)):
            shape = leaf_facts.named_shape(aval.shape, axes.get(i))
            facts = shape, aval.dtype, aval.weak_type, placements[i]
            description[path] = description.get(path), facts
        key = call.form.slots, *description.items()
        with self._lock:
            if key not in self.signatures:
                if len(self.signatures) >= self._most_signatures:
                    self.signatures = {k: s for k, s in self.signatures.items() if s.live()}
                    self._aliases.clear()
                donated = [
                    i for i, a in enumerate(layout.arguments) if a in self._parameters.donated
                ]
                function = call.flat_function(self._function)
                signature = self._signature_type(
                    function, layout, axes, avals, placements, donated, description
                )
                weakref.finalize(signature, self.cache._forget, signature.serial).atexit = False
                self.signatures[key] = signature
            return self.signatures[key]

    def route(self, signature: Signature, sizes: Mapping[str, int], leaves: Sequence[Any]) -> Route:
        if signature.runs_plain(sizes):
            return Route(signature, sizes)
        rungs = {name: self.rung(signature, name, size) for name, size in sizes.items()}
        variant = signature.known_variant(sizes) or signature.variant(sizes, tuple(rungs.items()))
        growth = self._make_room(signature, variant, sizes, leaves, rungs) if self._grows else ()
        bucket = Bucket(tuple(rungs.items()), growth)
        if fallback := variant.fallback or variant.unmaskable.get(bucket):
            return Route(signature, sizes, fallback=fallback)
        return Route(signature, sizes, variant, bucket)

    def rung(self, signature: Signature, name: str, size: int) -> int:
        return self.fitted(signature, name, self.ladders.rung(name, size))

    @staticmethod
    def fitted(signature: Signature, name: str, rung: int) -> int:
        return rung + -rung % signature.shards.get(name, 1)

    def _make_room(
        self,
        signature: Signature,
        variant: Variant,
        sizes: Mapping[str, int],
        leaves: Sequence[Any],
        rungs: dict[str, int],
    ) -> tuple[Guard, ...]:
        """Give a dimension that grows the rung of its output, so that both fit one buffer."""
        guards = []
        for name, grown in variant.growth.items():
            carriers = (i for i, names in signature.axes.items() if name in names)
            # Of the two parts of `n + m`, only the one that stays on the device should get room.
            kept = all(size.variables == {name} for size in grown) or any(
                i in signature.donated or type(leaves[i]) is Padded for i in carriers
            )
            needed = max(evaluate(size, sizes) for size in grown)
            if kept and needed > sizes[name] > 0 and self.ladders.holds(name, needed):
                rungs[name] = self.rung(signature, name, needed)
                guards += [_at_most(size, rungs[name]) for size in grown]
        return tuple(guards)


@functools.lru_cache(maxsize=256)
def _at_most(size: Expr, rung: int) -> Guard:
    return Guard(cast(Expr, rung - size), operator.ge)


def remember(table: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    """Add to a table that is read without a lock. Its entries are cheap to make again."""
    if len(table) >= most:
        table.clear()
    table[key] = value
