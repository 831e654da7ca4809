"""`Router`: which variant of a function, in which bucket, serves a call."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ..._errors import OUT_OF_MEMORY, CannotMask
from ..._jax.guards import own_transfers
from ..._masking.data_sizes import Limit
from ..._observe import compiles
from ..._observe.warm_up import is_warming_up
from ..._program import idioms
from ..._program.concrete import needs_data
from ..._program.trace import Refusal
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket
from .. import processes
from ..arguments.call import Call
from ..methods import NOTHING_BOUND, Binding, Instance, Method, Request, Variant
from . import buckets
from .capacities import WrongGuess, resized
from .definition import Definition
from .freshness import Freshness
from .route import Route
from .signature import Found, Signature
from .signatures import Executables, Signatures

_NONE_FOUND: Mapping[str, int] = types.MappingProxyType({})
_MOST_INSTANCES = 4096
_MOST_KEPT_BYTES = 2**27


class Router:
    """Chooses the method and the bucket of every call. It compiles nothing.

    A function's call goes through `admit`, which runs its Python if no earlier trace is true for
    it. A call that JAX has traced already gets its variant from its family; see `family.py`.
    """

    def __init__(self, definition: Definition, store: Executables) -> None:
        self.definition = definition
        self.signatures = Signatures(definition, store)
        self.ladders = definition.ladders
        self.is_warmed = False
        self._store = store
        self._tables: list[dict[Any, Any]] = []
        self._kept_bytes = self._kept_instances = 0

    def new_table(self) -> dict[Any, Any]:
        """A dict for cached routes and plans. `forget_routes` empties it when routing changes."""
        self._tables.append({})
        return self._tables[-1]

    def forget_routes(self) -> None:
        for table in self._tables:
            table.clear()

    def admit(self, call: Call) -> Route:
        """The route of a call that is about to be served."""
        policy = self.definition.policy
        signature, sizes = self.signatures.identify(call)
        if supervisor := policy.supervisor:
            supervisor.admit(sizes)
        signature.latest_sizes = sizes
        # Where a compile is forbidden, so is the stall of a trace that could only lead to one.
        return self.route(signature, sizes, call.leaves, may_trace=policy.on_miss != "raise")

    def route_of(self, call: Call) -> Route:
        return self.route(*self.signatures.identify(call), call.leaves)

    def route_with_data_sizes(self, call: Call) -> Route:
        """`route_of`, with a check for data sizes. Callers that never compile would miss them."""
        route = self.route_of(call)
        is_rerouted = not route.fallback and self.finds_data_sizes(route)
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
        methods = self.definition.methods
        has_no_padding = not (any(sizes.values()) or signature.needs_data)
        refusals: list[Refusal] = []
        if self._is_too_large(signature, sizes):
            refusals.append(Refusal(self.definition.with_line(OUT_OF_MEMORY), ()))
        request = None
        for method in methods[-1:] if has_no_padding or refusals else methods:
            found = signature.recall(method, sizes, data_sizes)
            if found is None or self._needs_a_trace(signature, found, sizes):
                # Guess the same data sizes again, so that the two traces take the same branches.
                traced = found.trace if isinstance(found, Variant) else None
                guesses = (traced and traced.guesses_at(sizes)) or signature.guesses(data_sizes)
                if request is None or request.subject.guesses != guesses:
                    request = signature.request(self.ladders, sizes, guesses, refusals)
                found = self._trace(signature, method, request, data_sizes, may_trace)
            if isinstance(found, Variant | Instance):
                route = self._place(signature, sizes, found, leaves, tuple(refusals))
                route.data_sizes = data_sizes
                fallback = signature.unmaskable.get((route.variant, route.bucket))
                if fallback is None:
                    signature.freshness.note_call(route.variant, sizes)
                    return route
                found = Refusal(fallback, () if route.is_for_one_size else route.variant.guards)
            refusals += [found] if found else []
        raise AssertionError("the last method refuses nothing")

    def route_past_unmaskable(
        self, route: Route, error: CannotMask, leaves: Sequence[Any]
    ) -> Route:
        """The next route to try after masking failed. This bucket skips the variant from now on."""
        route.signature.unmaskable[route.variant, route.bucket] = error.fallback
        return self.route(route.signature, route.sizes, leaves, data_sizes=route.data_sizes)

    def give_up_bucket(self, route: Route) -> bool:
        """After a run that was out of memory, send the bucket's calls to their exact shapes.

        False if an exact run is not allowed, or would need no less memory.
        """
        definition, signature = self.definition, route.signature
        is_padded = any(route.sizes[name] < rung for name, rung in route.rungs)
        may_need_less = is_padded or signature.is_of_a_family  # JAX's own program has no masks
        may_fall_back = (
            definition.policy.on_miss != "raise" and not route.variant.method.shows_padding
        )
        # Other processes would not run the call again.
        if not (may_need_less and may_fall_back) or processes.of(route.devices):
            return False
        definition.policy.check_may_fall_back(
            definition.tally.name, definition.with_line(OUT_OF_MEMORY)
        )
        if signature.is_of_a_family:  # it has one variant, and no other method to try
            signature.unmaskable[route.variant, route.bucket] = OUT_OF_MEMORY
        else:
            signature.too_large.add(signature.rungs(self.ladders, route.sizes))
        self.forget_routes()
        return True

    def finds_data_sizes(self, route: Route) -> bool:
        """Whether a function that was to run as under `jit` has a size that `jit` refuses."""
        if is_found := route.is_exact and needs_data(route.signature.subject, route.sizes):
            route.signature.needs_data = True
        return is_found

    def use_ladders(self, ladders: Ladders) -> None:
        self.ladders = ladders
        self.forget_routes()

    def begin_warming(self) -> None:
        self.is_warmed = True
        self.forget_routes()

    def make_room(self, nbytes: int, instances: int = 0) -> None:
        """Count what templates keep for each size, and drop it all once it passes a limit."""
        self._kept_bytes += nbytes
        self._kept_instances += instances
        if self._kept_bytes > _MOST_KEPT_BYTES or self._kept_instances > _MOST_INSTANCES:
            self._kept_bytes, self._kept_instances = nbytes, instances
            self.forget_routes()
            for signature in self.signatures:
                signature.instances.clear()

    def _is_too_large(self, signature: Signature, sizes: Mapping[str, int]) -> bool:
        too_large = signature.too_large
        return bool(too_large) and signature.rungs(self.ladders, sizes) in too_large

    def _needs_a_trace(self, signature: Signature, found: Found, sizes: Mapping[str, int]) -> bool:
        is_unchecked = signature.unchecked(found, self.ladders, sizes)
        return bool(is_unchecked) or signature.is_stale(found, sizes)

    def _trace(
        self,
        signature: Signature,
        method: Method,
        request: Request,
        data_sizes: Mapping[str, int],
        may_trace: bool,
    ) -> Found:
        """Make a new trace, or check one at sizes where it has not been checked."""
        sizes, rungs = request.sizes, signature.rungs(self.ladders, request.sizes)
        with signature.lock:
            found = signature.recall(method, sizes, data_sizes)
            found = found or signature.refusal_if_crowded(method, rungs)
            if found and not self._needs_a_trace(signature, found, sizes):
                return found
            is_stale = signature.is_stale(found, sizes)
            known = signature.variants(method)
            can_check = isinstance(found, Variant) and found.patterns and found in request.served
            may_find_an_executable = can_check or (method.traces_each_size and known)
            if not (may_trace or may_find_an_executable):
                is_outdated = is_stale and not (isinstance(found, Variant) and found.patterns)
                changed = [Refusal(idioms.fallback(idioms.CHANGED_STATE, ""), ())] * is_outdated
                self.signatures.check_may_compile(signature, sizes, [*request.refusals, *changed])
            is_repeated = method.traces_each_size and known and request.refusals
            why = request.refusals[-1].fallback if is_repeated else None
            with (
                compiles.tracing(self.definition.tally, bool(request.served), why) as compiled_at,
                jax.no_tracing(False),
                own_transfers(),
            ):
                if isinstance(found, Variant) and found.patterns:
                    found = _checked(signature.freshness, request, found, is_stale)
                else:
                    found = _traced(signature.freshness, method, request, known)
            if isinstance(found, Refusal):
                found = dataclasses.replace(
                    found, fallback=self.definition.with_line(found.fallback)
                )
            signature.needs_data |= request.found_data_sizes
            if isinstance(found, Instance):
                self.make_room(sum(getattr(each, "nbytes", 0) for each in found.constants), 1)
            signature.note_checked(found, self.ladders, sizes)
            # If compiles are forbidden, do not record a refusal caused by changed state. It would
            # block later calls too.
            if may_trace or not (is_stale and isinstance(found, Refusal)):
                signature.record(method, sizes, data_sizes, rungs, found)
        if compiled_at:
            self.definition.advisor.compiled_in_trace(compiled_at[0])
        return found

    def _place(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        found: Variant | Instance,
        leaves: Sequence[Any],
        refusals: tuple[Refusal, ...],
    ) -> Route:
        """Choose the bucket."""
        variant = found.variant if isinstance(found, Instance) else found
        binding = found if isinstance(found, Instance) else NOTHING_BOUND
        if not variant.method.pads:
            bucket = Bucket(tuple(sizes.items()))
        elif self.definition.returns == "padded":
            bucket = buckets.growing(signature, self.ladders, variant, sizes, leaves)
        else:
            bucket = Bucket(signature.rungs(self.ladders, sizes))
        if variant.trace:
            signature.served[signature.rungs(self.ladders, sizes)].add(variant)
        bucket = self.with_capacities(signature, variant, binding, bucket)
        return Route(signature, sizes, variant, bucket, refusals, binding)

    # Sizes that the arguments do not show

    def with_capacities(
        self, signature: Signature, variant: Variant, binding: Binding, bucket: Bucket
    ) -> Bucket:
        if not (binding.free_sizes or variant.learned):
            return bucket
        # Below its ceiling a size can overflow, which would cost a compile or a second run.
        may_compile = self.definition.policy.own_on_miss != "raise" and not self.is_warmed
        learns = may_compile and not self.definition.is_derived
        chosen = signature.capacities.choose(variant, binding, bucket.rungs, self.ladders, learns)
        return bucket._replace(capacities=chosen)

    def next_guess(self, route: Route, wrong: WrongGuess, leaves: Sequence[Any]) -> Route | None:
        """The route to try after a wrong guess. None if no trace can be true for the data."""
        if wrong.overflowed:
            bucket = resized(route.variant, route.bucket, wrong.overflowed, self.ladders)
            return dataclasses.replace(route, bucket=bucket)
        if wrong.unexpected.keys() <= route.data_sizes.keys():
            return None
        route.signature.needs_data = True
        found = {**route.data_sizes, **wrong.unexpected}
        again = self.route(route.signature, route.sizes, leaves, data_sizes=found)
        if again.fallback and route.variant.trace and route.variant.trace.is_partial:
            # Finding the values did not help, and would cost a compile at each size.
            refusal = Refusal(again.fallback, ())
            route.signature.record(route.variant.method, route.sizes, {}, route.rungs, refusal)
        return again

    def keep_guesses(self, route: Route) -> None:
        """Start the next call from this route's capacities and variant.

        A variant for a data size of 0 or 1 is a special case, and is not tried first.
        """
        signature, variant = route.signature, route.variant
        has_changed = variant.learned and signature.capacities.keep(variant, route.bucket)
        if min(route.data_sizes.values(), default=0) > 1:
            signature.prefer(variant, route.binding, route.sizes, route.data_sizes)
            has_changed = True
        if has_changed:
            self.forget_routes()

    def note_data_sizes(
        self, route: Route, limits: Mapping[str, Limit], values: Mapping[str, int]
    ) -> None:
        """Note a run's data sizes, and shrink the capacities that have long been far too large."""
        capacities = route.signature.capacities
        if smaller := capacities.shrunk(route.variant, route.bucket, limits, values, self.ladders):
            capacities.keep(route.variant, smaller)
            self.forget_routes()


def _traced(
    freshness: Freshness, method: Method, request: Request, known: Sequence[Variant]
) -> Found:
    with freshness.watching(is_warming_up()):
        found = method.trace(request, known)
    is_for_later_calls = isinstance(found, Variant) and found.patterns
    if isinstance(found, Variant | Instance) and (is_for_later_calls or is_warming_up()):
        freshness.trust(found)
    return found


def _checked(freshness: Freshness, request: Request, variant: Variant, is_stale: bool) -> Found:
    """Check a variant at these sizes. Trust it again if a new trace shows it right at all sizes."""
    if refusal := variant.method.check(request, variant, is_stale):
        return refusal
    if is_stale and freshness.may_regain_trust() and variant.method.traces_alike(request, variant):
        freshness.trust(variant)
    return variant
