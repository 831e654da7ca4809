"""A `Family`: the calls whose programs have one skeleton, and the templates fitted to them."""

import dataclasses
import math
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from ..._engine.compiling.cache import Cache
from ..._engine.methods import Instance, Variant
from ..._engine.methods.symbolic import masked
from ..._engine.methods.template import Templates, serves
from ..._engine.routing.route import Route
from ..._engine.routing.signature import Signature
from ..._errors import Fallback
from ..._jax import resident
from ..._masking.table import add_guards, prepare
from ..._program.templates.skeleton import Parts
from ..._program.templates.template import Template
from ..._program.trace import ArrayType, Subject
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket

_METHOD = Templates()
# Most programs see one shape, or one more for a last short batch. They must pay nothing.
_EXACT_SIGHTINGS = 2
_MOST_TEMPLATES = 16
_MOST_LENGTHS = 32
_FEWEST_BUCKETS_TO_JUDGE = 32
# Small arrays may be padded freely, since that costs next to nothing.
_SMALL_BYTES = 2**20
_MOST_GROWTH = 8
_BYTES_COPIED_PER_SECOND = 1e9
_LEAST_COMPILE_SECONDS = 0.01

_copies: dict[int, jax.Array] = {}

TOO_VARIED = Fallback(
    "too many lengths",
    "its lengths vary in so many ways that nearly every call would need a bucket of its own; "
    "pad the inputs to a few shapes, or give the function `sb.bucketed` with its dimensions",
)
TOO_LARGE = Fallback(
    "large arrays",
    "padding them would cost more than the compile does; install the mode with finer `buckets`",
)
PAST_THE_LADDER = Fallback("ladder", "a length is past the last bucket; extend `buckets`")


class Family:
    """Every length that has differed within it is a dimension, or a formula of those."""

    def __init__(
        self,
        placements: Sequence[Any],
        layouts: Mapping[int, Any],
        donated: Sequence[int],
        zeros: tuple[int, ...],
        cache: Cache,
        sightings: int,
    ) -> None:
        """`sightings` counts the calls of its program that had another skeleton."""
        self.compile_seconds = _LEAST_COMPILE_SECONDS
        """The longest that JAX has taken to compile one of them."""
        self.quickest_compile_seconds = 0.0
        self.nbytes = 0
        """Those of the NumPy constants that it keeps."""
        self._placements, self._donated, self._cache = placements, donated, cache
        self._layouts, self._zeros = layouts, zeros
        self._lock = threading.Lock()
        self._template: Template | None = None
        self._signatures: dict[Variant, Signature] = {}
        self._sightings = sightings
        self._buckets: set[Any] = set()

    def route(self, parts: Parts, ladders: Ladders) -> Route | Fallback | None:
        """None for a call that is to be compiled exactly, because the family is new."""
        with self._lock:
            self._sightings += 1
            if self._sightings <= _EXACT_SIGHTINGS:
                self._fit(parts)
                return None
            if len(self._buckets) > max(self._sightings / 2, _FEWEST_BUCKETS_TO_JUDGE):
                return TOO_VARIED
            variants = [each for each in reversed(self._signatures) if serves(each, {}, parts)]
            variants = variants or self._new_variant(parts)
            found = [self._place(variant, parts, ladders) for variant in variants]
            ready = (
                each for each in found if isinstance(each, Route) and self._cache._get(each.key)
            )
            if isinstance(chosen := next(ready, found[0] if found else TOO_VARIED), Route):
                self._buckets.add(chosen.key)
            return chosen

    def _fit(self, parts: Parts) -> Template:
        # A device array that a function closes over is an argument, so that we keep none alive.
        passed = [i for i in parts.passable if isinstance(parts.constants[i], jax.Array)]
        self._template = Template({}, parts, self._template, passed=passed)
        self.nbytes = self._template.nbytes
        return self._template

    def _new_variant(self, parts: Parts) -> list[Variant]:
        assert self._template
        if len(self._signatures) >= _MOST_TEMPLATES or self._template.width(parts) > _MOST_LENGTHS:
            return []
        template = self._fit(parts)
        if not template.agrees_with({}, parts):  # a length with no formula is negative
            return []
        traced = template.symbolic_trace({}, parts, add_guards)
        traced = dataclasses.replace(traced, is_one_step=True, zero_inputs=self._zeros)
        variant = dataclasses.replace(masked(_METHOD, traced, set()), template=template)
        inputs = [*map(ArrayType.of, traced.jaxpr.in_avals)]
        subject = Subject(_no_python, inputs, (), prepare)
        signature = Signature(subject, self._placements, self._donated, layouts=self._layouts)
        signature.round_rungs_for(variant)
        self._signatures[variant] = signature
        weakref.finalize(signature, self._cache._forget, signature.serial).atexit = False
        return [variant]

    def _place(self, variant: Variant, parts: Parts, ladders: Ladders) -> Route | Fallback:
        template: Template = variant.template
        signature, sizes = self._signatures[variant], template.free_sizes(parts)
        if not all(ladders.holds(name, size) for name, size in sizes.items()):
            return PAST_THE_LADDER
        assert variant.trace
        arrays = [x for x in (*signature.inputs, *variant.trace.outputs) if x.varies]
        rungs, true = dict(signature.rungs(ladders, sizes)), _bytes(arrays, sizes)
        if _bytes(arrays, rungs) > _SMALL_BYTES:
            # Three colour channels must not become eight, in an image that is large already.
            rungs |= {name: size for name, size in sizes.items() if size < ladders.rung(name, 1)}
            most = min(_MOST_GROWTH * true, self.compile_seconds * _BYTES_COPIED_PER_SECOND)
            if _bytes(arrays, rungs) > max(most, _SMALL_BYTES):
                return TOO_LARGE
        bucket = Bucket(tuple(rungs.items()))
        instance = Instance(
            variant, {}, {}, [*map(_own, template.arguments(parts))], parts.out_tree, parts.handles
        )
        route = Route(signature, sizes, variant, bucket, instance=instance)
        return signature.unmaskable.get((variant, bucket), route)


def _own(constant: Any) -> Any:
    """JAX builds a closed-over array into its executable, so the program may delete it afterwards.

    One copy serves every shape, and goes when the original does.
    """
    if not isinstance(constant, jax.Array):
        return constant
    if id(constant) not in _copies:
        _copies[id(constant)] = resident.copy(constant)
        weakref.finalize(constant, _copies.pop, id(constant), None).atexit = False
    return resident.alive(_copies[id(constant)])


def _bytes(arrays: Iterable[ArrayType], lengths: Mapping[str, int]) -> int:
    return sum(abs(math.prod(x.shape_at(lengths))) * x.dtype.itemsize for x in arrays)


def _no_python(*_arguments: Any) -> None:
    """JAX has traced the function already, so the mode never calls it."""
