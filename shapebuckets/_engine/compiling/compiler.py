"""`Compiler`: the executable of a route."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..._errors import CannotMask
from ..._jax.guards import own_transfers
from ..._observe import compiles
from ..._observe.tally import label
from ..._observe.warm_up import is_warming_up
from ..._program.concrete import needs_data
from ..._program.data.datasize import JAX_REFUSALS
from ..arguments.call import Call
from ..routing.route import Route, smallest_valid
from ..routing.router import Router
from ..routing.signature import Signature
from .cache import Cache
from .executable import Executable, Outline, Source
from .inline import runs_inline

Counted = Callable[[], AbstractContextManager[None]]
Build = Callable[[Source, Signature, Counted], Executable]
"""Compiles a source. Each compile that it makes is to be in a `counted()` of its own."""


def build_whole(source: Source, signature: Signature, counted: Counted) -> Executable:
    with counted():
        return source.compile(signature.donated)


class Compiler:
    """Masks, compiles and caches. A route that cannot be masked goes back to the `Router`."""

    def __init__(self, router: Router, cache: Cache, build: Build = build_whole) -> None:
        self.cache = cache
        self._router = router
        self._definition = router.definition
        self._build = build
        self._outlines: weakref.WeakKeyDictionary[Signature, dict[Hashable, Outline]]
        self._outlines = weakref.WeakKeyDictionary()

    def is_compiled(self, route: Route) -> bool:
        return self.cache._get(route.key) is not None

    def promoted(self, route: Route) -> Route | None:
        """The route to the executable that `Adaptive` has made for just these sizes, if it has."""
        tight = route.tightened() if self._router.ladders.budget else None
        return tight if tight and self.is_compiled(tight) else None

    def ready(self, route: Route) -> tuple[Route, Executable | None]:
        """A route's executable. Where compiles are unwelcome, one with more capacity will do."""
        for each in self.promoted(route), route:
            if each and (entry := self.cache._entry(each.key)) and (executable := entry.use()):
                return each, executable
        is_unwelcome = self._router.is_warmed or self._definition.policy.on_miss == "raise"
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

    def prepare(self, route: Route, leaves: Sequence[Any]) -> tuple[Route, Executable | None]:
        """Compile, changing the route if it must. No executable means running eagerly."""
        signature, router = route.signature, self._router
        if route.fallback and self._definition.policy.forbids_fallbacks:
            needs_data(signature.subject, route.sizes)  # raises the function's own error
            self._definition.accept(route.fallback)
        if route.fallback and signature.needs_data:
            return route, None
        try:
            executable = self.compile(route)
        except CannotMask as error:
            return self.prepare(router.route_past(route, error, leaves), leaves)
        except JAX_REFUSALS:
            if not router.finds_data_sizes(route):
                raise
        else:
            if route.fallback:
                self._definition.accept(route.fallback)
            return route, executable
        return self.prepare(router.route(signature, route.sizes, leaves), leaves)

    def prepare_batch(self, route: Route) -> Executable | None:
        try:
            return self.compile(route)
        except (CannotMask, NotImplementedError):  # the latter for a primitive that `vmap` refuses
            route.signature.unbatchable.add(route.variant)
            return None

    def compile(self, route: Route) -> Executable:
        signature, tally, traced = route.signature, self._definition.tally, route.variant.trace
        counted = functools.partial(compiles.counted, tally, route.rungs)

        def build() -> Executable:
            # With no trace yet, the function runs now. That may serve calls that are yet to come.
            is_for_later = not traced and (route.variant.method.pads or is_warming_up())
            with signature.contexts(), own_transfers():
                with signature.freshness.watching(is_for_later):
                    executable = self._build(self.source(route), signature, counted)
                if is_for_later:
                    signature.freshness.trust(route.variant)
                has_fixed_sizes = traced.has_fixed_sizes if traced else route.is_exact
                if self._definition.returns == "padded" and route.sizes and has_fixed_sizes:
                    axes = signature.varying_axes(route.sizes, executable.outputs)
                    return dataclasses.replace(executable, out_axes=axes)
                return executable

        return self.cache._fetch(route.key, build, tally, route.fallback is not None)

    def source(self, route: Route) -> Source:
        definition, program = self._definition, route.variant.program(route.bucket)
        rungs = route.bucket.rungs + ((("slots", route.batch.slots),) if route.batch else ())
        name = f"{definition.name}[{label(rungs)}]" if rungs else definition.name
        function, leaves = route.signature.subject.function, route.padded_inputs()
        shardings = definition.parameters.shardings
        return Source(
            program,
            function,
            name,
            leaves,
            route.batch,
            definition.compiler_options,
            runs_inline(route, program, definition.returns),
            out_shardings=None if shardings.given_out is None else shardings.of_outputs,
        )

    def outline(self, call: Call) -> tuple[Route, Outline | None]:
        """A call's route and, unless it falls back, what it returns. Nothing is compiled."""
        route = self._router.route_of(call)
        if route.fallback:
            return route, None
        outlines = self._outlines.setdefault(route.signature, {})
        is_per_bucket = route.is_exact or route.variant.method.shows_padding
        key = route.variant.serial, route.bucket if is_per_bucket else None
        try:
            if key not in outlines:
                outlines[key] = self.source(route).outline()
        except CannotMask as error:
            self._router.route_past(route, error, call.leaves)
            return self.outline(call)
        except JAX_REFUSALS:  # at its exact shape, a size that depends on data
            if not route.is_exact:
                raise
            return route, None
        outline = outlines[key]
        if instance := route.instance:
            has_effects = outline.has_effects or bool(instance.callbacks)
            outline = outline._replace(out_tree=instance.out_tree, has_effects=has_effects)
        return route, outline
