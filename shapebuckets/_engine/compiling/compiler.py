"""`Compiler`: the executable of a route."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from ..._errors import CannotMask
from ..._jax.guards import own_transfers
from ..._masking.program import MaskedProgram, Program
from ..._observe import compiles
from ..._observe.tally import Tally, label
from ..._observe.warm_up import is_warming_up
from ..routing.definition import Definition
from ..routing.route import Route, smallest_valid
from ..routing.signature import Signature
from ..tuning.promises import price_of
from .cache import Cache
from .executable import Executable, Outline, Source
from .inline import runs_inline

Counted = Callable[[], AbstractContextManager[None]]
Build = Callable[[Source, Signature, Counted], Executable]
"""Compiles a source. It must wrap each XLA compile in a separate `with counted():`."""


def build_whole(source: Source, signature: Signature, counted: Counted) -> Executable:
    with counted():
        return source.compile(signature.donated)


class Owner(NamedTuple):
    """The function that an executable is named after, and the tally that counts its compile."""

    name: str
    tally: Tally


class Compiler:
    """Masks, compiles and caches. For a route that cannot be masked it raises `CannotMask`."""

    def __init__(self, definition: Definition, cache: Cache, build: Build = build_whole) -> None:
        self.cache = cache
        self._definition = definition
        self._build = build
        self._outlines: weakref.WeakKeyDictionary[Signature, dict[Hashable, Outline]]
        self._outlines = weakref.WeakKeyDictionary()

    def is_compiled(self, route: Route) -> bool:
        return self.cache._get(route.key) is not None

    def promoted(self, route: Route) -> Route | None:
        """The route to the executable that `Adaptive` compiled for exactly these sizes, if any."""
        tight = route.tightened() if self._definition.ladders.budget else None
        return tight if tight and self.is_compiled(tight) else None

    def ready(self, route: Route, is_warmed: bool) -> tuple[Route, Executable | None]:
        """The route to take, and its executable if that is compiled already.

        After a warm-up, or if `on_miss` is "raise", an executable with the same rungs and more
        capacity for data sizes may serve instead.
        """
        for each in self.promoted(route), route:
            if each and (entry := self.cache._entry(each.key)) and (executable := entry.use()):
                return each, executable
        is_unwelcome = is_warmed or self._definition.policy.on_miss == "raise"
        if route.variant.learned and is_unwelcome:
            larger = self.larger(route)
            if larger and larger[0].rungs == route.rungs:
                return larger
        return route, None

    def larger(self, route: Route) -> tuple[Route, Executable] | None:
        """The smallest warm bucket that is valid for a call."""
        found = smallest_valid(route, (each for each, _ in self.compiled_routes(route.signature)))
        executable = found and self.cache._get(found.key)
        return (found, executable) if found and executable else None

    def compiled_routes(self, signature: Signature) -> Iterator[tuple[Route, Executable]]:
        """Each executable of a signature, with its route at the largest sizes of its bucket."""
        variants = {v.serial: v for m in self._definition.methods for v in signature.variants(m)}
        for key in self.cache._keys():
            if key.variant in variants and (executable := self.cache._get(key)):
                sizes, variant = dict(key.bucket.rungs), variants[key.variant]
                yield Route(signature, sizes, variant, key.bucket, batch=key.batch), executable

    def compile_batch(self, route: Route) -> Executable | None:
        try:
            return self.compile(route)
        except (CannotMask, NotImplementedError):  # the latter for a primitive that `vmap` refuses
            route.signature.unbatchable.add(route.variant)
            return None

    def compile(self, route: Route, owner: Owner | None = None) -> Executable:
        """Get or compile a route's executable. `owner` defaults to the engine's own function."""
        signature, traced = route.signature, route.variant.trace
        name, tally = owner or (self._definition.name, self._definition.tally)
        counted = functools.partial(
            compiles.counted, tally, route.rungs, signature.axes, signature.paths
        )

        def build() -> Executable:
            # A variant with no trace runs the function's Python during this compile. If the
            # executable may serve later calls, watch which state that Python reads.
            is_for_later = not traced and (route.variant.method.pads or is_warming_up())
            with signature.contexts(), own_transfers():
                with signature.freshness.watching(is_for_later):
                    executable = self._build(self.source(route, name), signature, counted)
                if route.rungs and not signature.is_of_a_family:
                    tally.row(route.rungs).price = price_of(route)
                if is_for_later:
                    signature.freshness.trust(route.variant)
                has_fixed_sizes = traced.has_fixed_sizes if traced else route.is_exact
                if self._definition.returns == "padded" and route.sizes and has_fixed_sizes:
                    axes = signature.varying_axes(route.sizes, executable.outputs)
                    return dataclasses.replace(executable, out_axes=axes)
                return executable

        return self.cache._fetch(route.key, build, tally, route.fallback is not None)

    def source(self, route: Route, name: str = "") -> Source:
        signature, program = route.signature, route.variant.program(route.bucket)
        rungs = route.bucket.rungs + ((("slots", route.batch.slots),) if route.batch else ())
        name = name or self._definition.name
        return Source(
            program,
            signature.subject.function,
            f"{name}[{label(rungs)}]" if rungs else name,
            _padded_inputs(route, program),
            route.batch,
            signature.compiler_options,
            runs_inline(route, program, self._definition.returns),
            out_shardings=signature.out_shardings,
        )

    def outline(self, route: Route) -> Outline:
        """What a route's program does. Nothing is compiled."""
        outlines = self._outlines.setdefault(route.signature, {})
        is_per_bucket = route.is_exact or route.variant.method.shows_padding
        key = route.variant.serial, route.bucket if is_per_bucket else None
        if key not in outlines:
            outlines[key] = self.source(route).outline()
        outline, binding = outlines[key], route.binding
        return outline._replace(
            out_tree=binding.out_tree or outline.out_tree,
            has_effects=outline.has_effects or bool(binding.callbacks),
        )


def _padded_inputs(route: Route, program: Program) -> list[jax.ShapeDtypeStruct]:
    signature = route.signature
    if not (signature.is_of_a_family and isinstance(program, MaskedProgram)):
        return route.padded_inputs()
    # A length such as `n0 - n1` is not greatest when every size is at its rung.
    return [
        program.padded_type(each).update(weak_type=each.weak_type, sharding=sharding)
        for each, sharding in zip(signature.inputs, signature.formats, strict=True)
    ]
