"""`Compiler`: everything that happens between a call and its result."""

import contextlib
import dataclasses
import functools
import threading
import time
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._arguments.call import Call, Form, Parameters
from .._arguments.examples import Examples
from .._arguments.layout import Dims, Layout, layout_of, read_sizes
from .._arguments.leaves import fingerprints_without_sizes, loose_fingerprint
from .._errors import CannotMask, Fallback
from .._jax import (
    ArrayImpl,
    fingerprints,
    flatten,
    jit_is_disabled,
    outside_any_trace,
    trace_context,
)
from .._jax.source import standing_for
from .._methods import Instance, Method, Request, Variant
from .._methods.exact import run_eagerly
from .._observe import compiles
from .._observe.advice import Advisor
from .._observe.tally import EXACT, Tally, label, new_tally
from .._padded import Padded
from .._sizes.ladders import Ladders
from .._sizes.region import Bucket
from .._tracing.datasize import JAX_REFUSALS
from .._tracing.trace import FlatFunction, Refusal
from .background import Background
from .cache import Cache, remember
from .executable import Batch, Executable, Outline, Source
from .guessing import WrongGuess, resized
from .halves import compile_halves
from .learner import Learner
from .plain import call_padded, plain_caller
from .plan import Plan, WarmCall, WarmRoute, invalidate
from .policy import Policy
from .route import Route, smallest_valid
from .signature import Found, Signature, describe
from .supervision import Supervisor
from .transfers import Returns, Transfers
from .transformed import Transformed

_ARRAYS = frozenset([np.ndarray, ArrayImpl, Padded])
_NONE_FOUND: Mapping[str, int] = types.MappingProxyType({})
_MOST_STRUCTURES = 256
_MOST_SHAPES = 4096
_MOST_FINGERPRINTS = 2**18  # over all warm calls, so that a large tree of weights gets fewer
_MOST_SHARED_ARGUMENTS = 16
_MOST_KEPT_BYTES = 2**27


@dataclasses.dataclass(eq=False)
class Compiler:
    """Owns all that one bucketed function knows, and makes every change to it.

    `call` finds the `Plan` of arguments that it has seen before, and runs it. Other arguments are
    identified (`identify`), given a variant and a bucket (`route`), and compiled (`_prepare`).
    """

    function: Callable[..., Any]
    name: str
    parameters: Parameters
    dims: Dims
    ladders: Ladders
    methods: Sequence[Method]
    cache: Cache
    returns: Returns
    policy: Policy
    compiler_options: Mapping[str, Any] | None = None
    origin: "Compiler | None" = None
    """The compiler of the function that this one is derived from, and counted with."""
    late: int = 0
    """How many of the last leaves arrive after the call; see `halves.py`."""
    description: Mapping[str, Hashable] | None = None
    """That of the origin's signature, whose arguments are the ones that a warning should name."""

    def __post_init__(self) -> None:
        self.tally: Tally
        self._advisor: Advisor
        if self.origin:
            self.tally, self._advisor = self.origin.tally, self.origin._advisor
        else:
            self.tally = new_tally(self.name, self.cache._occupancy)
            self.tally.ladders, self.tally.dimensions = self.ladders, self.dims.names
            self._advisor = Advisor(self.tally)
        self._transfers = Transfers(
            self.returns,
            self.tally,
            lambda: self.policy.own_on_miss == "compile" and not self._is_warmed,
        )
        self._background = Background(self.tally)
        self._learner = Learner(self.tally) if self.ladders.budget else None
        self._is_warmed = False
        self._lock = threading.Lock()
        self._signatures: dict[Hashable, Signature] = {}
        # These only save time. They are read with no lock, and emptied when they are full.
        self._forms: dict[Hashable, Form] = {}
        self._layouts: dict[Hashable, Layout] = {}
        self._signatures_by_fingerprint: dict[Hashable, Signature] = {}
        self._warm_calls: dict[Hashable, WarmCall] = {}
        self._example_routes: dict[Hashable, dict[Hashable, WarmRoute]] = {}
        self._kept_bytes = self._kept_instances = 0

    @property
    def transfers(self) -> Transfers:
        supervisor = self.policy.supervisor
        if supervisor and supervisor.wants_numpy and self.returns == "jax":
            return dataclasses.replace(self._transfers, returns="numpy")
        return self._transfers

    # Serving calls

    def call(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], supervisor: Supervisor | None = None
    ) -> Any:
        if not outside_any_trace():
            return self._transformed(self.take_apart(args, kwargs))
        # Each step that is saved here shows in a tiny call. Bare arrays need no tree.
        form = (not kwargs and self._forms.get(len(args))) or self.form(args, kwargs)
        dynamic, static, sizes = (args, (), ()) if form.is_plain else form.split(args, kwargs)
        is_bare = _ARRAYS.issuperset(map(type, dynamic))
        leaves, tree = ([*dynamic], None) if is_bare else flatten(dynamic)
        wants_numpy = supervisor is not None and supervisor.wants_numpy
        key = (form, tree, static, sizes, wants_numpy, *fingerprints(leaves, loose_fingerprint))
        try:
            warm = self._warm_calls.get(key)
        except TypeError:
            form.require_hashable(static)
            raise
        if warm and warm.context == trace_context() and (executable := warm.slot.use()):
            plan = warm.plan_for(leaves, executable) if warm.padded else warm.plan
            if plan:
                if supervisor:
                    supervisor.admit(plan.route.sizes)
                return self._serve(plan, executable, leaves, True)
        return self._call_cold(Call(form, tree or flatten(dynamic)[1], leaves, static, sizes), key)

    def _call_cold(self, call: Call, key: tuple[Any, ...]) -> Any:
        leaves = call.leaves
        if jit_is_disabled() or jax.Ref in map(type, leaves):
            return self.call_plainly(call)
        return self._call_by(self._admit(call), leaves, key, call.form.slots.sizes)

    def _call_by(
        self,
        route: Route,
        leaves: list[Any],
        key: Any = None,
        given_sizes: Sequence[str] = (),
        is_hit: bool = True,
    ) -> Any:
        """Serve a call by its route, and keep its plan under `key`."""
        route, executable = self._compiled(route)
        is_hit = is_hit and executable is not None
        if (
            executable is None
            and self.policy.on_miss == "borrow"
            and (larger := self._larger(route))
        ):
            result = self._serve(Plan(*larger, leaves, self.transfers), larger[1], leaves, False)
            self.tally.borrows += 1
            self._compile_behind(route, leaves)
            return result
        if executable is None:
            self.policy.allow_compile(self.tally.name, route.sizes)
            route, executable = self._prepare(route, leaves)
            if executable is None:
                return self._run_eagerly(route, route.fallback, leaves)
            self._note_compile(route)
        self._advisor.report_lost_update()
        if len(route.rungs) > 1:
            arrays = [*route.signature.inputs, *executable.outputs]
            self._advisor.pads(arrays, route.sizes, route.rungs)
        self._keep_guesses(route)
        plan = Plan(route, executable, leaves, self.transfers)
        if key and (slot := self.cache._slot(route.key)) and slot.use():
            self._make_room(plan.nbytes if route.instance else 0)
            most = min(_MOST_SHAPES, _MOST_FINGERPRINTS // len(key))
            remember(self._warm_calls, key, WarmCall(plan, slot, leaves, given_sizes), most)
        return self._serve(plan, executable, leaves, is_hit)

    def batch(
        self, signature: Signature, slots: int, mapped: tuple[int, ...], leaves: Sequence[Any]
    ) -> Batch:
        """How to pass examples like the one with these leaves.

        The first batch decides, so that a `Padded` in place of an array never needs a compile.
        """
        on_device = self.returns == "padded"
        if (separate := signature.separate.get(mapped)) is None:
            found = signature.leaves_to_separate(mapped, leaves, on_device)
            separate = signature.separate.setdefault(mapped, found)
        return Batch(slots, mapped, separate, on_device)

    def call_batch(self, routes: Sequence[Route], batch: Batch, leaves: list[Any]) -> Any:
        """A result for each example, or None if they must run one by one."""
        route = routes[0].batched(batch)
        # An earlier batch may have changed the capacities, and they must hold every example.
        for instance in {each.instance for each in routes} if route.instance else [None]:
            route.bucket = self._with_capacities(
                route.signature, route.variant, instance, route.bucket
            )
        return self._batch_by(route, routes, leaves)

    def _batch_by(self, route: Route, routes: Sequence[Route], leaves: list[Any]) -> Any:
        route, ready = self._compiled(route)
        executable = ready
        if ready is None and self.policy.on_miss == "compile":
            if executable := self._prepare_batch(route):
                self._note_compile(route)
        elif ready is None and self.policy.on_miss == "borrow":
            self._compile_behind(route, None)
        if executable is None:
            return None
        self._advisor.report_lost_update()
        self._keep_guesses(route)
        plan = Plan(route, executable, leaves, self.transfers, routes)
        return self._serve(plan, executable, leaves, ready is not None)

    def _serve(self, plan: Plan, executable: Executable, leaves: list[Any], is_hit: bool) -> Any:
        """Run and count a call or a batch."""
        learner, route = self._learner, plan.route
        try:
            if learner is None:
                result = plan.run(executable, leaves)
            else:
                result = learner.run_timed(plan, executable, leaves)
                if learner.review_is_due():
                    self._background.submit("review", "a learned rung", self._review_rungs)
        except WrongGuess as error:
            wrong = error.with_traceback(None)  # which would keep the void results alive
        else:
            for i in route.signature.donated:
                invalidate(leaves[i])
            plan.count(self.tally, is_hit)
            if plan.largest:
                self._shrink_if_far_too_large(plan, executable)
            return result
        if route.batch:
            bigger = wrong.overflowed and self.next_guess(route, wrong, leaves)
            return self._batch_by(bigger, plan.examples, leaves) if bigger else None
        if again := self.next_guess(route, wrong, leaves):
            return self._call_by(again, leaves, is_hit=is_hit)
        return self._run_eagerly(route, wrong.fallback, leaves)

    def accept(self, fallback: Fallback) -> None:
        """Warn that the function falls back, or raise if it must not."""
        self.policy.allow_fallback(self.tally.name, fallback)
        self._advisor.fell_back(fallback)

    def _run_eagerly(self, route: Route, fallback: Fallback | None, leaves: Sequence[Any]) -> Any:
        assert fallback is not None
        signature, sizes = route.signature, route.sizes
        self.policy.allow_compile(self.tally.name, sizes)
        self.policy.allow_fallback(self.tally.name, fallback)
        outputs, tree = flatten(run_eagerly(signature.subject.function, leaves, sizes))
        self._count_unbucketed(sizes, fallback)
        varying = self.returns == "padded" and signature.varying_axes(sizes)
        for i, output in enumerate(outputs):
            finish = self.transfers.finisher(output, output.shape, varying[i] if varying else ())
            outputs[i] = finish(output) if finish else output
        returned = {*map(id, outputs)}
        invalidate([leaves[i] for i in signature.donated if id(leaves[i]) not in returned])
        return tree.unflatten(outputs)

    def _count_unbucketed(self, sizes: Mapping[str, int], fallback: Fallback | None) -> None:
        """After the call, so that the function's own error goes before any warning."""
        self._advisor.report_lost_update()
        self.tally.row(()).misses += 1
        for count in (self.tally.method_count(EXACT), *self.tally.size_counts(sizes)):
            count.value += 1
        if fallback:
            self.tally.fallback_count(fallback).value += 1
            self._advisor.fell_back(fallback)

    # Under a JAX trace

    def call_plainly(self, call: Call) -> Any:
        if self.methods[0].shows_padding:
            return call_padded(call, self.route_of)
        return self._plain_caller(call)

    def call_unbucketed(self, call: Call, fallback: Fallback | None) -> Any:
        """Run and count the plain function, for a transformed call that cannot be bucketed."""
        result = self.call_plainly(call)
        self._count_unbucketed({}, fallback)
        return result

    def derive(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        dims: Dims,
        methods: Sequence[Method],
        new_dimensions: Collection[str],
        late: int,
        description: Mapping[str, Hashable] | None,
    ) -> "Compiler":
        """The compiler of a transformation of the function. It never raises for an option."""
        return dataclasses.replace(
            self,
            function=function,
            parameters=parameters,
            dims=dims,
            ladders=self.ladders.unbounded_for(new_dimensions),
            methods=methods,
            returns="jax",
            policy=Policy(is_supervised=False),
            origin=self.origin or self,
            late=late,
            description=description or self.description,
        )

    @functools.cached_property
    def _transformed(self) -> Transformed:
        return Transformed(self)

    @functools.cached_property
    def _plain_caller(self) -> Callable[[Call], Any]:
        return plain_caller(self.function)

    # From arguments to a route

    def form(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Form:
        key = (len(args), *kwargs) if kwargs else len(args)
        if (form := self._forms.get(key)) is None:
            form = Form(self.parameters, len(args), list(kwargs))
            remember(self._forms, key, form, _MOST_STRUCTURES)
        return form

    def take_apart(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return self.form(args, kwargs).take_apart(args, kwargs)

    def flat_function(self, call: Call) -> FlatFunction:
        function = call.flat_function(self.function, self._advisor.note_lost_update)
        return function if self.origin else _counting(function, self.tally)

    def identify(self, call: Call) -> tuple[Signature, dict[str, int]]:
        """A call's signature and sizes."""
        structure = call.form.slots, call.tree
        if (layout := self._layouts.get(structure)) is None:
            layout = layout_of(call.form.slots, call.tree, self.dims.specs(call.form.slots))
            remember(self._layouts, structure, layout, _MOST_STRUCTURES)
        axes = self.dims.axes(structure, layout, call.leaves)
        sizes = read_sizes(layout, axes, call, self.ladders)
        most = 2 * (self.cache.maxsize + self.cache.max_fallbacks)
        # Fingerprints are quick to take, but tell a NumPy array from a JAX one.
        key = (
            structure,
            call.static,
            trace_context(),
            *fingerprints_without_sizes(call.leaves, axes),
        )
        if signature := self._signatures_by_fingerprint.get(key):
            return signature, sizes
        description = describe(call, layout, axes)
        identity = call.form.slots, *description.items()
        with self._lock:
            if identity not in self._signatures:
                if len(self._signatures) >= most:
                    self._drop_unused_signatures()
                function = self.flat_function(call)
                new = Signature(function, call, layout, axes, self.parameters.donated, description)
                weakref.finalize(new, self.cache._forget, new.serial).atexit = False
                self._signatures[identity] = new
            signature = self._signatures[identity]
        remember(self._signatures_by_fingerprint, key, signature, most)
        return signature, sizes

    def _drop_unused_signatures(self) -> None:
        used = {key.signature for key in self.cache._keys()}
        self._signatures = {k: each for k, each in self._signatures.items() if each.serial in used}
        self._signatures_by_fingerprint.clear()

    def route_of(self, call: Call) -> Route:
        return self.route(*self.identify(call), call.leaves)

    def traced_route(self, call: Call) -> Route:
        """`route_of`, for those that compile nothing and so would not meet a data size."""
        route = self.route_of(call)
        is_rerouted = not route.fallback and self._finds_data_sizes(route)
        return self.route_of(call) if is_rerouted else route

    def route(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        leaves: Sequence[Any],
        may_trace: bool = True,
        data_sizes: Mapping[str, int] = _NONE_FOUND,
    ) -> Route:
        """The first method that can serve these sizes, with its variant and its bucket."""
        has_no_padding = not (any(sizes.values()) or signature.needs_data)
        refusals: list[Refusal] = []
        request = None
        for method in self.methods[-1:] if has_no_padding else self.methods:
            found = signature.recall(method, sizes, data_sizes)
            if found is None:
                request = request or signature.request(self.ladders, sizes, data_sizes, refusals)
                found = self._trace(signature, method, request, may_trace)
            if isinstance(found, Variant | Instance):
                route = self._place(signature, sizes, found, leaves, tuple(refusals))
                route.data_sizes = data_sizes
                fallback = signature.unmaskable.get((route.variant, route.bucket))
                if fallback is None:
                    if request and route.is_exact:  # compiling it runs the Python once more
                        request.undo()
                    return route
                found = Refusal(fallback, () if route.instance else route.variant.guards)
            refusals += [found] if found else []
        raise AssertionError("the last method refuses nothing")

    def route_examples(self, examples: Examples) -> Iterator[tuple[Route, list[Any]]]:
        """For each example of a `map`, its route and the leaves that are its own."""
        shared = examples.shared_key(), trace_context()
        routes = self._example_routes.get(shared)
        if routes is None or len(routes) > _MOST_SHAPES:
            remember(self._example_routes, shared, routes := {}, _MOST_SHARED_ARGUMENTS)
        supervisor = self.policy.supervisor
        for index, (key, leaves) in enumerate(examples.own_parts()):
            warm = routes.get(key)
            route = (warm.route_for(leaves) if warm.padded else warm.route) if warm else None
            if route is None:
                route = self._admit(call := examples.call(index))
                own = examples.own_positions(call)
                routes[key] = WarmRoute(route, leaves, own, call.form.slots.sizes)
            elif supervisor:
                supervisor.admit(route.sizes)
            yield route, leaves

    def _admit(self, call: Call) -> Route:
        """The route of a call that is about to be served."""
        signature, sizes = self.identify(call)
        if supervisor := self.policy.supervisor:
            supervisor.admit(sizes)
        # Where a compile is forbidden, so is the stall of a trace that could only lead to one.
        return self.route(signature, sizes, call.leaves, may_trace=self.policy.on_miss != "raise")

    def _trace(
        self, signature: Signature, method: Method, request: Request, may_trace: bool
    ) -> Found:
        sizes, rungs = request.sizes, signature.rungs(self.ladders, request.sizes)
        with signature.lock:
            found = signature.recall(method, sizes, request.subject.guesses.found)
            if found := found or signature.refusal_if_crowded(method, rungs):
                return found
            known = signature.variants(method)
            if not (may_trace or (method.traces_each_size and known)):
                self.policy.allow_compile(self.tally.name, sizes)
            is_warm = bool(request.served)
            with compiles.tracing(self.tally, is_warm) as compiled_at, jax.no_tracing(False):
                found = method.trace(request, known)
            if isinstance(found, Instance):
                self._make_room(sum(getattr(each, "nbytes", 0) for each in found.constants), 1)
                self._with_capacities(signature, found.variant, found, Bucket(rungs))
            signature.record(method, request, rungs, found)
        if compiled_at:
            self._advisor.compiled_in_trace(compiled_at[0])
        return found

    def _make_room(self, nbytes: int, instances: int = 0) -> None:
        """What templates keep for each size is bounded in count and in bytes."""
        self._kept_bytes += nbytes
        self._kept_instances += instances
        if self._kept_bytes > _MOST_KEPT_BYTES or self._kept_instances > _MOST_SHAPES:
            self._kept_bytes, self._kept_instances = nbytes, instances
            self._forget_plans()
            for signature in self._signatures.copy().values():
                signature.instances.clear()

    def _place(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        found: Variant | Instance,
        leaves: Sequence[Any],
        refusals: tuple[Refusal, ...],
    ) -> Route:
        """Choose the bucket."""
        variant, instance = (found.variant, found) if isinstance(found, Instance) else (found, None)
        if not variant.method.pads:
            bucket = Bucket(tuple(sizes.items()))
        elif self.returns == "padded":
            bucket = signature.growing_bucket(self.ladders, variant, sizes, leaves)
        else:
            bucket = Bucket(signature.rungs(self.ladders, sizes))
        bucket = self._with_capacities(signature, variant, instance, bucket)
        return Route(signature, sizes, variant, bucket, refusals, instance)

    def compiled_routes(self, signature: Signature) -> Iterator[tuple[Route, Executable]]:
        """Each executable of a signature, with its route at the largest sizes of its bucket."""
        variants = {v.serial: v for method in self.methods for v in signature.variants(method)}
        for key in self.cache._keys():
            if key.variant in variants and (executable := self.cache._get(key)):
                sizes, variant = dict(key.bucket.rungs), variants[key.variant]
                yield Route(signature, sizes, variant, key.bucket, batch=key.batch), executable

    def _compiled(self, route: Route) -> tuple[Route, Executable | None]:
        """A route's executable. Where compiles are unwelcome, one with more capacity will do."""
        if (slot := self.cache._slot(route.key)) and (executable := slot.use()):
            return route, executable
        if route.variant.learned and (self._is_warmed or self.policy.on_miss == "raise"):
            larger = self._larger(route)
            if larger and larger[0].rungs == route.rungs:
                return larger
        return route, None

    def _larger(self, route: Route) -> tuple[Route, Executable] | None:
        """The smallest warm bucket that is valid for a call."""
        return smallest_valid(route, self.compiled_routes(route.signature))

    # Sizes that the arguments do not show

    def _with_capacities(
        self, signature: Signature, variant: Variant, instance: Instance | None, bucket: Bucket
    ) -> Bucket:
        if not (instance or variant.learned):
            return bucket
        # Below its ceiling a size can overflow, which would cost a compile or a second run.
        learns = self.policy.own_on_miss != "raise" and not (self._is_warmed or self.origin)
        chosen = signature.capacities.choose(variant, instance, bucket.rungs, self.ladders, learns)
        return dataclasses.replace(bucket, capacities=chosen)

    def next_guess(self, route: Route, wrong: WrongGuess, leaves: Sequence[Any]) -> Route | None:
        """The route to try after a void run. None if no trace can be true for the data."""
        if wrong.overflowed:
            bucket = resized(route.variant, route.bucket, wrong.overflowed, self.ladders)
            return dataclasses.replace(route, bucket=bucket)
        if wrong.unexpected.keys() <= route.data_sizes.keys():
            return None
        route.signature.needs_data = True
        found = {**route.data_sizes, **wrong.unexpected}
        return self.route(route.signature, route.sizes, leaves, data_sizes=found)

    def _keep_guesses(self, route: Route) -> None:
        """Start the next call from this route, unless it is for data sizes as odd as 0 and 1."""
        signature, variant = route.signature, route.variant
        has_changed = variant.learned and signature.capacities.keep(variant, route.bucket)
        if min(route.data_sizes.values(), default=0) > 1:
            signature.prefer(route.instance or variant, route.sizes, route.data_sizes)
            has_changed = True
        if has_changed:
            self._forget_plans()

    def _shrink_if_far_too_large(self, plan: Plan, executable: Executable) -> None:
        route, capacities = plan.route, plan.route.signature.capacities
        facts = executable.reported, plan.largest, self.ladders
        if smaller := capacities.shrunk(route.variant, route.bucket, *facts):
            capacities.keep(route.variant, smaller)
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._warm_calls.clear()
        self._example_routes.clear()

    # Compiling

    def is_compiled(self, route: Route) -> bool:
        return self.cache._get(route.key) is not None

    def source(self, route: Route) -> Source:
        program = route.variant.program(route.bucket)
        function, leaves = route.signature.subject.function, route.padded_inputs()
        return Source(program, function, leaves, route.batch, self.compiler_options)

    def outline(self, call: Call) -> tuple[Route, Outline | None]:
        """A call's route and, unless it falls back, what it returns. Nothing is compiled."""
        route = self.route_of(call)
        if route.fallback:
            return route, None
        outlines = route.signature.outlines
        is_per_bucket = route.is_exact or route.variant.method.shows_padding
        key = route.variant, route.bucket if is_per_bucket else None
        try:
            if key not in outlines:
                outlines[key] = self.source(route).outline()
        except CannotMask as error:
            self.route_past(route, error, call.leaves)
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

    def clear(self) -> None:
        """Forget every trace and executable. The counts stay."""
        for derived in self._transformed.compilers():
            derived.clear()
        with self._lock:
            signatures, self._signatures = self._signatures, {}
        self._signatures_by_fingerprint.clear()
        self._forget_plans()
        self._transformed, self._plain_caller = Transformed(self), plain_caller(self.function)
        for signature in signatures.values():
            self.cache._forget(signature.serial)

    def _prepare(self, route: Route, leaves: Sequence[Any]) -> tuple[Route, Executable | None]:
        """Compile, changing the route if it must. No executable means running eagerly."""
        signature = route.signature
        if route.fallback and self.policy.forbids_fallbacks:
            signature.subject.needs_data(route.sizes)  # raises the function's own error
            self.accept(route.fallback)
        if route.fallback and signature.needs_data:
            return route, None
        try:
            executable = self._compile(route)
        except CannotMask as error:
            return self._prepare(self.route_past(route, error, leaves), leaves)
        except JAX_REFUSALS:
            if not self._finds_data_sizes(route):
                raise
        else:
            if route.fallback:
                self.accept(route.fallback)
            return route, executable
        return self._prepare(self.route(signature, route.sizes, leaves), leaves)

    def _finds_data_sizes(self, route: Route) -> bool:
        """Whether a function that was to run as under `jit` has a size that `jit` refuses."""
        if is_found := route.is_exact and route.signature.subject.needs_data(route.sizes):
            route.signature.needs_data = True
        return is_found

    def route_past(self, route: Route, error: CannotMask, leaves: Sequence[Any]) -> Route:
        """The next route to try. From now on, this variant is passed over in this bucket."""
        route.signature.unmaskable[route.variant, route.bucket] = error.fallback
        return self.route(route.signature, route.sizes, leaves, data_sizes=route.data_sizes)

    def _prepare_batch(self, route: Route) -> Executable | None:
        try:
            return self._compile(route)
        except (CannotMask, NotImplementedError):  # the latter for a primitive that `vmap` refuses
            route.signature.unbatchable.add(route.variant)
            return None

    def _note_compile(self, route: Route) -> None:
        """After a compile that a call waited for."""
        signature = route.signature
        varying = [signature.layout.paths[i] for i in signature.axes] or route.sizes
        description = self.description or signature.description
        self._advisor.compiled(description, varying, route.sizes, route.fallback is not None)
        self._keep_to_budget(route.sizes)
        if self.origin and self.origin.policy.own_on_miss == "raise":
            self._advisor.compiled_when_forbidden()

    def _compile(self, route: Route) -> Executable:
        signature = route.signature
        counted = functools.partial(compiles.counted, self.tally, route.rungs)

        def build() -> Executable:
            if self.late:
                with signature.contexts():
                    return compile_halves(self.source(route), self.late, signature.axes, counted)
            with signature.contexts(), counted():
                executable = self.source(route).compile(signature.donated)
                must_probe = self.returns == "padded" and not route.variant.knows_varying_axes
                if must_probe and route.sizes and (axes := signature.varying_axes(route.sizes)):
                    return dataclasses.replace(executable, out_axes=axes)
                return executable

        return self.cache._fetch(route.key, build, self.tally, route.fallback is not None)

    def _compile_behind(self, route: Route, leaves: Sequence[Any] | None) -> None:
        """An executable's first run is slow too, so this repeats the call if that is harmless."""
        if not self._background.would_take(route.key):
            return
        can_repeat = leaves is not None and route.can_batch and not route.signature.donated
        copies = [x.copy() if type(x) is np.ndarray else x for x in leaves or () if can_repeat]

        def job() -> None:
            executable = self._compile(route)
            if can_repeat:
                # The caller may have deleted an argument by now, and has seen any NaN already.
                with contextlib.suppress(RuntimeError, ValueError, FloatingPointError):
                    self._run_uncounted(route, executable, copies)

        self._background.submit(route.key, label(route.rungs), job)

    def _run_uncounted(self, route: Route, executable: Executable, leaves: list[Any]) -> None:
        with route.signature.contexts(), contextlib.suppress(WrongGuess):
            plan = Plan(route, executable, leaves, self.transfers)
            jax.block_until_ready(plan.run(executable, leaves))

    def begin_warming(self) -> None:
        self._is_warmed = True
        self._forget_plans()

    def end_warming(self) -> None:
        self.tally.warmed_at = time.time()

    def settle(self, route: Route | None, leaves: list[Any]) -> None:
        """Run a call, uncounted, until its data sizes fit. The next one starts from there."""
        while route:
            route, executable = self._prepare(route, leaves)
            if not (executable and executable.reported):
                return
            self._keep_guesses(route)
            try:
                Plan(route, executable, leaves, self.transfers).run(executable, leaves)
            except WrongGuess as wrong:
                route = self.next_guess(route, wrong, leaves)
            else:
                return

    def warm(self, route: Route, example: Sequence[Any], leaves: list[Any]) -> None:
        """Compile a route for calls like `example`, and run it once on `leaves`."""
        if route.batch:
            executable = self._prepare_batch(route)
        else:
            route, executable = self._prepare(route, example)
        if executable:
            self._run_uncounted(route, executable, leaves)
        elif route.fallback:
            self.accept(route.fallback)

    # Rungs that `Adaptive` learns

    def restore(
        self, sizes: Mapping[str, Mapping[int, int]], learned: Mapping[str, Sequence[int]]
    ) -> None:
        """Carry on from the sizes that an earlier process saw, and the rungs that it learned."""
        for name, histogram in sizes.items():
            for size, calls in histogram.items():
                self.tally.size_counts({name: size})[0].value += calls
        adaptive = filter(self.ladders.adapts, learned)
        self._learn([(name, rung) for name in adaptive for rung in learned[name]])
        self._keep_to_budget({})

    def _review_rungs(self) -> None:
        assert self._learner is not None
        held = self.cache._occupancy()  # a learned rung is not worth pushing a warm bucket out
        best = self._learner.propose(self.ladders, self._buckets(), held.maxsize - held.buckets)
        if best:
            for route in best.routes:  # all compiled first, so that no call waits for the new rung
                self._compile(route)
                route.signature.capacities.keep(route.variant, route.bucket)
            self._learn([*self.ladders.learned, (best.name, best.rung)])
            self._keep_to_budget({})

    def _keep_to_budget(self, sizes: Mapping[str, int]) -> None:
        """A size in a new power of two needs a bucket, so a learned rung may have to go."""
        while self._learner and self.ladders.learned:
            in_use = [sizes, *(route.sizes for route in self._buckets())]
            if self._learner.bucket_count(self.ladders, in_use) <= self.ladders.budget:
                return
            self._learn(self.ladders.learned[:-1])

    def _learn(self, rungs: Sequence[tuple[str, int]]) -> None:
        self.ladders = self.ladders.with_learned(rungs)
        self._forget_plans()

    def _buckets(self) -> list[Route]:
        every = map(self.compiled_routes, list(self._signatures.values()))
        return [route for routes in every for route, _ in routes if not route.is_exact]


def _counting(function: FlatFunction, tally: Tally) -> FlatFunction:
    def counted(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
        tally.traces += 1
        return function(leaves, sizes)

    return standing_for(function, counted)
