"""`Dispatcher`: takes a call on real arrays to its result."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._errors import Fallback
from .._jax import (
    ArrayImpl,
    DebugNansError,
    as_public_error,
    fingerprints,
    flatten,
    is_out_of_memory,
    jit_is_disabled,
    jit_key,
)
from .._jax.devices import is_layout_mismatch
from .._jax.guards import own_transfers, results_are_checked, transfers_are_guarded
from .._observe.tally import label
from .._tables import remember
from .arguments.call import Call
from .arguments.examples import Examples, Whole
from .arguments.leaves import is_gone, loose_fingerprint
from .compiling.background import Background
from .compiling.cache import Cache
from .compiling.compiler import Build, Compiler, build_whole
from .compiling.executable import Executable
from .methods.exact import run_eagerly
from .plain import PlainFunction
from .plan import Plan, invalidate
from .routing.capacities import WrongGuess
from .routing.definition import Definition
from .routing.description import Description
from .routing.route import Batch, Route
from .routing.router import Router
from .routing.supervision import Supervisor
from .transfers.moves import Transfers, copied
from .transfers.padded import Padded
from .tuning.tuner import Tuner
from .warm import WarmBatch, WarmCall, WarmRoute

_ARRAYS = frozenset([np.ndarray, ArrayImpl, Padded])
_MOST_SHAPES = 4096
_MOST_FINGERPRINTS = 2**18  # over all warm calls, so that a large tree of weights gets fewer
_MOST_SHARED_ARGUMENTS = 16


class Dispatcher:
    """`call` finds the `Plan` of arguments that it has seen before, and runs it.

    Other arguments get a route from the `router`, an executable from the `compiler`, and a plan.
    """

    def __init__(
        self,
        definition: Definition,
        cache: Cache,
        build: Build = build_whole,
        description: Description | None = None,
    ) -> None:
        """For a derived function, `description` has the arguments that a warning should name."""
        self.definition, self.description = definition, description
        self.parameters, self.tally = definition.parameters, definition.tally
        self.router = router = Router(definition, cache, self._forget_plans)
        self.compiler = Compiler(router, cache, build)
        self._background = Background(self.tally)
        self.tuner = Tuner(router, self.compiler, self._background)
        self.plain = PlainFunction(router)
        self._is_timed = bool(definition.ladders.budget)
        self._transfers = Transfers(
            definition.returns,
            self.tally,
            lambda: definition.policy.own_on_miss == "compile" and not router.is_warmed,
            definition.state_in,
        )
        self._warm_calls: dict[Hashable, WarmCall] = {}
        self._warm_batches: dict[Hashable, WarmBatch] = {}
        self._example_routes: dict[Hashable, dict[Hashable, WarmRoute]] = {}

    @property
    def transfers(self) -> Transfers:
        supervisor = self.definition.policy.supervisor
        if supervisor and supervisor.wants_numpy and self._transfers.returns == "jax":
            return dataclasses.replace(self._transfers, returns="numpy")
        return self._transfers

    def call(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], supervisor: Supervisor | None = None
    ) -> Any:
        # Each step that is saved here shows in a tiny call. Bare arrays need no tree.
        parameters = self.parameters
        form = (not kwargs and parameters.forms.get(len(args))) or parameters.form(args, kwargs)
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
        if warm and warm.context == jit_key() and (executable := warm.entry.use()):
            plan = warm.plan_for(leaves, executable) if warm.padded else warm.plan
            if plan:
                if supervisor:
                    supervisor.admit(plan.route.sizes)
                try:
                    result = self._serve(plan, executable, leaves, True)
                except ValueError as error:  # reading every layout would slow every call
                    if not is_layout_mismatch(error):
                        raise
                else:
                    if warm.padded:
                        warm.look_ahead(executable)
                    return result
        call = Call(form, tree or flatten(dynamic)[1], leaves, static, sizes)
        if jit_is_disabled():
            return self.plain(call)
        return self._call_by(self.router.admit(call), leaves, key, form.roles.sizes)

    def route_examples(self, examples: Examples) -> Iterator[tuple[Route, list[Any]]]:
        """For each example of a `map`, its route and the leaves that are its own."""
        shared = examples.shared_key(), jit_key()
        routes = self._example_routes.get(shared)
        if routes is None or len(routes) > _MOST_SHAPES:
            remember(self._example_routes, shared, routes := {}, _MOST_SHARED_ARGUMENTS)
        supervisor = self.definition.policy.supervisor
        for index, (key, leaves) in enumerate(examples.own_parts()):
            warm = routes.get(key)
            route = (warm.route_for(leaves) if warm.padded else warm.route) if warm else None
            if route is None:
                route = self.router.admit(call := examples.call(index))
                own = {i: index for index, i in enumerate(examples.own_positions(call))}
                routes[key] = WarmRoute(route, leaves, own, call.form.roles.sizes)
            elif supervisor:
                supervisor.admit(route.sizes)
            yield route, leaves

    def call_warm_batch(self, whole: Whole, max_batch: int) -> Any:
        """The results of a `map` like one that has run as a single batch, or else None."""
        supervisor = self.definition.policy.supervisor
        try:
            warm = self._warm_batches.get(_batch_key(whole, max_batch, supervisor))
        except TypeError:  # routing names the static argument that has no hash
            return None
        if not (warm and warm.context == jit_key() and (executable := warm.entry.use())):
            return None
        if not (plan := warm.plan_for(whole.leaves, executable)):
            return None
        for route in plan.examples if supervisor else ():
            supervisor.admit(route.sizes)  # type: ignore[union-attr]
        results = self._serve(plan, executable, warm.batched(whole.leaves), True)
        warm.look_ahead(executable)
        return results

    def call_batch(
        self,
        routes: Sequence[Route],
        batch: Batch,
        leaves: list[Any],
        keep_for: tuple[Whole, int] | None = None,
    ) -> Any:
        """A result for each example, or None if they must run one by one.

        If these are all the examples of a `map`, `keep_for` has what `call_warm_batch` will get.
        """
        route = routes[0].batched(batch)
        # An earlier batch may have changed the capacities, and they must hold every example.
        for instance in {each.instance for each in routes} if route.instance else [None]:
            route.bucket = self.router.with_capacities(
                route.signature, route.variant, instance, route.bucket
            )
        return self._batch_by(route, routes, leaves, keep_for)

    def run_uncounted(self, route: Route, executable: Executable, leaves: list[Any]) -> None:
        """An executable's first run is slow, so this makes it before any call waits."""
        if executable.closes_over_a_ref:  # unlike an argument, it cannot be swapped for a copy
            return
        with route.signature.contexts(), own_transfers():
            plan = Plan(route, executable, leaves, self.transfers)
            # The arguments are made up or old, so a NaN in the result means nothing.
            with contextlib.suppress(DebugNansError):
                jax.block_until_ready(plan.run(executable, leaves))

    def count_unbucketed(self, sizes: Mapping[str, int], fallback: Fallback | None) -> None:
        """After the call, so that the function's own error goes before any warning."""
        self.definition.advisor.report_lost_update()
        self.tally.count_unbucketed(sizes, fallback)
        if fallback:
            self.definition.advisor.fell_back(fallback)

    def clear(self) -> None:
        """Forget every trace and executable. The counts stay."""
        self.router.signatures.clear()
        self.plain = PlainFunction(self.router)
        self._forget_plans()

    def _call_by(
        self,
        route: Route,
        leaves: list[Any],
        key: Any = None,
        given_sizes: Sequence[str] = (),
        is_hit: bool = True,
    ) -> Any:
        """Serve a call by its route, and keep its plan under `key`."""
        compiler, advisor = self.compiler, self.definition.advisor
        if route.agree_with_peers(self.definition.name):
            key = None  # so that the next call asks them too
        route, executable = compiler.ready(route)
        if executable is None:
            if self.definition.policy.on_miss == "borrow" and (larger := compiler.larger(route)):
                return self._borrow(route, *larger, leaves)
            self.router.signatures.allow_compile(route.signature, route.sizes, route.refusals)
            (route, executable), is_hit = compiler.prepare(route, leaves), False
            if executable is None:
                return self._run_eagerly(route, route.fallback, leaves)
            self._note_compile(route)
        advisor.report_lost_update()
        if len(route.rungs) > 1:
            advisor.pads([*route.signature.inputs, *executable.outputs], route.sizes, route.rungs)
        self.router.keep_guesses(route)
        plan = Plan(route, executable, leaves, self.transfers)
        if key and (entry := compiler.cache._entry(route.key)) and entry.use():
            self.router.make_room(plan.nbytes if route.instance else 0)
            most = min(_MOST_SHAPES, _MOST_FINGERPRINTS // len(key))
            warm = WarmRoute(route, leaves, {i: i for i in range(len(leaves))}, given_sizes)
            remember(self._warm_calls, key, WarmCall(plan, entry, [warm]), most)
        return self._serve(plan, executable, leaves, is_hit)

    def _batch_by(
        self,
        route: Route,
        routes: Sequence[Route],
        leaves: list[Any],
        keep_for: tuple[Whole, int] | None = None,
    ) -> Any:
        route, ready = self.compiler.ready(route)
        executable, on_miss = ready, self.definition.policy.on_miss
        if ready is None and on_miss == "compile":
            if executable := self.compiler.prepare_batch(route):
                self._note_compile(route)
        elif ready is None and on_miss == "borrow":
            self._compile_behind(route, None)
        if executable is None:
            return None
        self.definition.advisor.report_lost_update()
        self.router.keep_guesses(route)
        plan = Plan(route, executable, leaves, self.transfers, routes)
        entry = self.compiler.cache._entry(route.key)
        if (
            keep_for
            and entry
            and not (route.instance or route.bucket.capacities or executable.reported)
        ):
            key = _batch_key(*keep_for, self.definition.policy.supervisor)
            most = min(_MOST_SHAPES, _MOST_FINGERPRINTS // len(key))
            remember(self._warm_batches, key, WarmBatch(plan, entry, keep_for[0]), most)
        return self._serve(plan, executable, leaves, ready is not None)

    def _serve(self, plan: Plan, executable: Executable, leaves: list[Any], is_hit: bool) -> Any:
        """Run and count a call or a batch."""
        route, given = plan.route, leaves
        donated = route.signature.donated
        if donated and results_are_checked():  # a NaN would make the call run again
            given = [jax.tree.map(copied, x) if i in donated else x for i, x in enumerate(leaves)]
        try:
            if transfers_are_guarded():
                result = _run_past_guard(plan, executable, given)
            elif self._is_timed:
                result = self.tuner.timed(plan.run, plan.examples, route, executable, given)
            else:
                result = plan.run(executable, given)
        except WrongGuess as error:
            wrong = error.with_traceback(None)  # which would keep the void results alive
        except DebugNansError as error:
            return None if route.batch else self._find_nan(route, executable, leaves, error)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not is_out_of_memory(error) or any(map(is_gone, jax.tree.leaves(leaves))):
                raise
            if route.batch:
                return None
            if (smaller := self.router.route_with_less_memory(route, leaves)) is None:
                raise
            exact, wrong = smaller, None
        else:
            for i in donated:
                invalidate(leaves[i])
            plan.count(self.tally, is_hit)
            if plan.largest:
                self.router.note_data_sizes(route, executable.reported, plan.largest)
            return result
        if wrong is None:  # only here, where the error no longer keeps the padded arrays alive
            return self._call_by(exact, leaves, is_hit=False)
        if route.batch:
            bigger = wrong.overflowed and self.router.next_guess(route, wrong, leaves)
            return self._batch_by(bigger, plan.examples, leaves) if bigger else None
        if again := self.router.next_guess(route, wrong, leaves):
            return self._call_by(again, leaves, is_hit=is_hit)
        return self._run_eagerly(route, wrong.fallback, leaves)

    def _find_nan(
        self, route: Route, executable: Executable, leaves: list[Any], error: Exception
    ) -> Any:
        """As `jit` does, run the operations one by one, so that the error comes from its line."""
        may_compile = self.definition.policy.on_miss != "raise"  # as each operation would
        if not route.variant.method.shows_padding and (may_compile or executable.reported):
            result = run_eagerly(route.signature.subject.function, leaves, route.sizes)
            if executable.reported:  # the NaN came from a run on a wrong guess
                self.count_unbucketed(route.sizes, None)
                return self._finish(route, result, leaves)
        raise as_public_error(error) from None

    def _run_eagerly(self, route: Route, fallback: Fallback | None, leaves: Sequence[Any]) -> Any:
        assert fallback is not None
        self.router.signatures.allow_compile(route.signature, route.sizes)
        self.definition.policy.allow_fallback(self.tally.name, fallback)
        with self.definition.eagerly():
            result = run_eagerly(route.signature.subject.function, leaves, route.sizes)
        self.count_unbucketed(route.sizes, fallback)
        return self._finish(route, result, leaves)

    def _finish(self, route: Route, result: Any, leaves: Sequence[Any]) -> Any:
        """Give an eager result the form that `returns` asks for."""
        outputs, tree = flatten(result)
        is_padded = self._transfers.returns == "padded"
        varying = is_padded and route.signature.axes_like_arguments(route.sizes, outputs)
        for i, moves in zip(
            range(len(outputs)), self.transfers.for_each_output(tree), strict=False
        ):
            finish = moves.finisher(outputs[i], outputs[i].shape, varying[i] if varying else ())
            outputs[i] = finish(outputs[i]) if finish else outputs[i]
        returned = {*map(id, outputs)}
        invalidate([leaves[i] for i in route.signature.donated if id(leaves[i]) not in returned])
        return tree.unflatten(outputs)

    def _borrow(
        self, route: Route, larger: Route, executable: Executable, leaves: list[Any]
    ) -> Any:
        plan = Plan(larger, executable, leaves, self.transfers)
        result = self._serve(plan, executable, leaves, False)
        self.tally.borrows += 1
        self._compile_behind(route, leaves)
        return result

    def _compile_behind(self, route: Route, leaves: Sequence[Any] | None) -> None:
        """It repeats the call too, if that is harmless."""
        if not self._background.would_take(route.key):
            return
        can_repeat = leaves is not None and route.can_batch and not route.signature.donated
        copies = [x.copy() if type(x) is np.ndarray else x for x in leaves or () if can_repeat]

        def job() -> None:
            executable = self.compiler.compile(route)
            if can_repeat:
                # The caller may have deleted an argument by now.
                with contextlib.suppress(RuntimeError, ValueError, WrongGuess):
                    self.run_uncounted(route, executable, copies)

        self._background.submit(route.key, label(route.rungs), job)

    def _note_compile(self, route: Route) -> None:
        """After a compile that a call waited for."""
        signature = route.signature
        varying = [signature.paths[i] for i in signature.axes] or route.sizes
        description = self.description or signature.description
        is_fallback = route.fallback is not None
        self.definition.advisor.compiled(description, varying, route.sizes, is_fallback)
        self.tuner.keep_to_budget(route.sizes)

    def _forget_plans(self) -> None:
        self._warm_calls.clear()
        self._warm_batches.clear()
        self._example_routes.clear()


def _batch_key(whole: Whole, max_batch: int, supervisor: Supervisor | None) -> tuple[Any, ...]:
    return (*whole.key, max_batch, supervisor is not None and supervisor.wants_numpy)


def _run_past_guard(plan: Plan, executable: Executable, leaves: list[Any]) -> Any:
    on_device = (jax.Array, jax.Ref, Padded, jax.ShapeDtypeStruct)
    with own_transfers(not all(isinstance(x, on_device) for x in jax.tree.leaves(leaves))):
        return plan.run(executable, leaves)
