"""`Engine`: takes a call on real arrays to its result.

    Router -> Route -> Compiler -> Executable -> Plan -> `serve`

`call` does that for a function, `batches.py` for several examples at once, and `traced.py` for a
program that JAX has traced. Each keeps its plan, so that the next such call needs only `serve`.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._errors import OUT_OF_MEMORY, CannotMask, Fallback
from .._jax import (
    ArrayImpl,
    DebugNansError,
    fingerprints,
    flatten,
    jit_is_disabled,
    jit_key,
)
from .._jax.errors import as_public_error, is_layout_mismatch, is_out_of_memory
from .._jax.guards import own_transfers, results_are_checked, transfers_are_guarded
from .._observe.events import Event, record
from .._observe.tally import label
from .._program.concrete import needs_data
from .._program.data.datasize import JAX_REFUSALS
from .arguments.call import Call
from .arguments.leaves import is_deleted, loose_fingerprint
from .compiling.background import Background
from .compiling.cache import Cache
from .compiling.compiler import Build, Compiler, build_whole
from .compiling.executable import Executable, Outline
from .methods.exact import run_eagerly
from .plain import PlainFunction
from .plan import Plan, invalidate, plan_for
from .routing.capacities import WrongGuess
from .routing.definition import Definition
from .routing.description import Description, facts
from .routing.route import Route
from .routing.router import Router
from .routing.supervision import Supervisor
from .transfers.moves import Transfers, copied
from .transfers.padded import Padded
from .tuning.tuner import Tuner
from .warm import WarmBatch, WarmCall, WarmRoute, keep

_ARRAYS = frozenset([np.ndarray, ArrayImpl, Padded])


@dataclass(frozen=True)
class FailedRun:
    """Returned for a run that gave no valid result. The call may still succeed in another way."""

    wrong_guess: WrongGuess | None = None
    nan: str = ""
    """The message of `jax.debug_nans`. With neither this nor a `wrong_guess`, memory ran out."""
    may_be_a_guess: bool = False
    """Whether the NaN may have come from a run on a wrong guess of a size."""

    @property
    def fallback(self) -> Fallback:
        return self.wrong_guess.fallback if self.wrong_guess else OUT_OF_MEMORY


class Engine:
    """Serves calls. Each bucketed function has an engine, and so does the process-wide mode."""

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
        self.router = router = Router(definition, cache)
        self.compiler = Compiler(definition, cache, build)
        self._background = Background(self.tally)
        self.tuner = Tuner(router, self.compiler, self._background)
        self.plain = PlainFunction(router)
        # The tuner adds rungs for a function's own traces, and the mode's engine has none.
        self._is_timed = bool(definition.ladders.budget and definition.methods)
        self._transfers = Transfers(
            definition.returns,
            self.tally,
            lambda: definition.policy.own_on_miss == "compile" and not router.is_warmed,
            definition.state_in,
        )
        self._warm_calls: dict[Hashable, WarmCall] = router.new_table()
        self.warm_batches: dict[Hashable, WarmBatch] = router.new_table()
        self.example_routes: dict[Hashable, dict[Hashable, WarmRoute]] = router.new_table()

    @property
    def transfers(self) -> Transfers:
        supervisor = self.definition.policy.supervisor
        if supervisor and supervisor.wants_numpy and self._transfers.returns == "jax":
            return dataclasses.replace(self._transfers, returns="numpy")
        return self._transfers

    def call(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], supervisor: Supervisor | None = None
    ) -> Any:
        # This is the hot path: each step here adds measurably to a tiny call. If all arguments are
        # plain arrays, flattening is skipped.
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
                    result = self.serve(plan, executable, leaves, True)
                except ValueError as error:  # reading every layout would slow every call
                    if not is_layout_mismatch(error):
                        raise
                else:
                    if type(result) is FailedRun:
                        return self._call_again(plan.route, result, leaves, True)
                    if warm.padded:
                        warm.look_ahead(executable)
                    return result
        call = Call(form, tree or flatten(dynamic)[1], leaves, static, sizes)
        if jit_is_disabled():
            return self.plain(call)
        return self._call_route(self.router.admit(call), leaves, key, form.roles.sizes)

    def serve(self, plan: Plan, executable: Executable, leaves: list[Any], is_hit: bool) -> Any:
        """Run a plan and record its calls, for every kind of call. It may return a `FailedRun`."""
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
            return FailedRun(error.with_traceback(None))  # a traceback would keep the results alive
        except DebugNansError as error:
            return FailedRun(
                nan=str(as_public_error(error)), may_be_a_guess=bool(executable.reported)
            )
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            may_retry = is_out_of_memory(error) and not any(
                map(is_deleted, jax.tree.leaves(leaves))
            )
            if may_retry and (route.batch or self.router.give_up_bucket(route)):
                return FailedRun()
            raise
        # Plain JAX keeps some donated arrays alive, so the process-wide mode lets XLA delete them.
        if donated and not route.signature.is_of_a_family:
            for i in donated:
                invalidate(leaves[i])
        (plan.events or plan.describe_run()).record(is_hit)
        meter = executable.meter
        meter.calls_left -= 1
        if meter.calls_left <= 0:
            meter.sample(route, plan.examples, self.transfers, leaves, executable.outputs)
        if plan.largest:
            self.router.note_data_sizes(route, executable.reported, plan.largest)
        return result

    def prepare(self, route: Route, leaves: Sequence[Any]) -> tuple[Route, Executable | None]:
        """Compile, taking another route if need be. With no executable, the call runs eagerly."""
        signature, router = route.signature, self.router
        if route.fallback and self.definition.policy.forbids_fallbacks:
            needs_data(signature.subject, route.sizes)  # raises the function's own error
            self.definition.accept(route.fallback)
        if route.fallback and signature.needs_data:
            return route, None
        try:
            executable = self.compiler.compile(route)
        except CannotMask as error:
            return self.prepare(router.route_past_unmaskable(route, error, leaves), leaves)
        except JAX_REFUSALS:
            if not router.finds_data_sizes(route):
                raise
        else:
            if route.fallback:
                self.definition.accept(route.fallback)
            return route, executable
        return self.prepare(router.route(signature, route.sizes, leaves), leaves)

    def outline(self, call: Call) -> tuple[Route, Outline | None]:
        """A call's route and, unless it falls back, what it returns. Nothing is compiled."""
        route = self.router.route_of(call)
        try:
            return route, None if route.fallback else self.compiler.outline(route)
        except CannotMask as error:
            self.router.route_past_unmaskable(route, error, call.leaves)
            return self.outline(call)
        except JAX_REFUSALS:  # on an exact route, this means that a size depends on data
            if not route.is_exact:
                raise
            return route, None

    def run_uncounted(self, route: Route, executable: Executable, leaves: list[Any]) -> None:
        """Run an executable once, unrecorded, so that no call pays for its slow first run."""
        if executable.closes_over_a_ref:  # a closed-over `Ref` cannot be swapped for a copy
            return
        with route.signature.contexts(), own_transfers():
            plan = Plan(route, executable, leaves, self.transfers)
            # The arguments are made up or old, so a NaN in the result means nothing.
            with contextlib.suppress(DebugNansError):
                jax.block_until_ready(plan.run(executable, leaves))

    def count_unbucketed(self, sizes: Mapping[str, int], fallback: Fallback | None) -> None:
        """Record an unbucketed call once it has run, so that its errors precede our warnings."""
        self.definition.advisor.report_lost_update()
        record(Event("call", self.tally, sizes=sizes, fallback=fallback))
        if fallback:
            self.definition.advisor.fell_back(fallback)

    def clear(self) -> None:
        """Forget every trace and executable. The counts stay."""
        self.router.signatures.clear()
        self.plain = PlainFunction(self.router)
        self.router.forget_routes()

    def _call_route(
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
            key = None  # keep no plan, so that the next call also checks with the other processes
        route, executable = compiler.ready(route, self.router.is_warmed)
        if executable is None:
            if self.definition.policy.on_miss == "borrow" and (larger := compiler.larger(route)):
                return self._borrow(route, *larger, leaves)
            self.router.signatures.check_may_compile(route.signature, route.sizes, route.refusals)
            (route, executable), is_hit = self.prepare(route, leaves), False
            if executable is None:
                return self._run_eagerly(route, route.fallback, leaves)
            self.note_compile(route)
        advisor.report_lost_update()
        if len(route.rungs) > 1:
            advisor.pads([*route.signature.inputs, *executable.outputs], route.sizes, route.rungs)
        self.router.keep_guesses(route)
        plan = plan_for(route, executable, leaves, self.transfers)
        if key and (entry := compiler.cache._entry(route.key)) and entry.use():
            self.router.make_room(plan.nbytes if route.is_for_one_size else 0)
            warm = WarmRoute(route, leaves, {i: i for i in range(len(leaves))}, given_sizes)
            keep(self._warm_calls, key, WarmCall(plan, entry, [warm]))
        return self._complete(plan, executable, leaves, is_hit)

    def _complete(self, plan: Plan, executable: Executable, leaves: list[Any], is_hit: bool) -> Any:
        result = self.serve(plan, executable, leaves, is_hit)
        has_failed = type(result) is FailedRun
        return self._call_again(plan.route, result, leaves, is_hit) if has_failed else result

    def _call_again(self, route: Route, failed: FailedRun, leaves: list[Any], is_hit: bool) -> Any:
        if failed.nan:
            return self._find_nan(route, failed.nan, failed.may_be_a_guess, leaves)
        if not failed.wrong_guess:
            exact = self.router.route(route.signature, route.sizes, leaves)
            return self._call_route(exact, leaves, is_hit=False)
        if again := self.router.next_guess(route, failed.wrong_guess, leaves):
            return self._call_route(again, leaves, is_hit=is_hit)
        return self._run_eagerly(route, failed.fallback, leaves)

    def _find_nan(self, route: Route, message: str, may_be_a_guess: bool, leaves: list[Any]) -> Any:
        """Run eagerly, as `jit` does after a NaN, so that the error names the line that made it."""
        may_compile = self.definition.policy.on_miss != "raise"  # as each operation would
        if not route.variant.method.shows_padding and (may_compile or may_be_a_guess):
            result = run_eagerly(route.signature.subject.function, leaves, route.sizes)
            if may_be_a_guess:
                self.count_unbucketed(route.sizes, None)
                return self._finish(route, result, leaves)
        raise FloatingPointError(message)

    def _run_eagerly(self, route: Route, fallback: Fallback | None, leaves: Sequence[Any]) -> Any:
        assert fallback is not None
        self.router.signatures.check_may_compile(route.signature, route.sizes)
        self.definition.policy.check_may_fall_back(self.tally.name, fallback)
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
            finish = moves.result_move(outputs[i], outputs[i].shape, varying[i] if varying else ())
            outputs[i] = finish(outputs[i]) if finish else outputs[i]
        returned = {*map(id, outputs)}
        invalidate([leaves[i] for i in route.signature.donated if id(leaves[i]) not in returned])
        return tree.unflatten(outputs)

    def _borrow(
        self, route: Route, larger: Route, executable: Executable, leaves: list[Any]
    ) -> Any:
        plan = Plan(larger, executable, leaves, self.transfers)
        result = self._complete(plan, executable, leaves, False)
        self.tally.borrows += 1
        self.compile_in_background(route, leaves)
        return result

    def compile_in_background(self, route: Route, leaves: Sequence[Any] | None) -> None:
        """Compile in the background, and then repeat the call once there if that is harmless."""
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

    def note_compile(self, route: Route) -> None:
        """Tell the advisor and the tuner about a compile that a call waited for."""
        signature = route.signature
        varying = [signature.paths[i] for i in signature.axes] or route.sizes
        description = self.description or signature.description
        is_fallback = route.fallback is not None
        self.definition.advisor.compiled(facts(description), varying, route.sizes, is_fallback)
        self.tuner.keep_to_budget(route.sizes)


def _run_past_guard(plan: Plan, executable: Executable, leaves: list[Any]) -> Any:
    on_device = (jax.Array, jax.Ref, Padded, jax.ShapeDtypeStruct)
    with own_transfers(not all(isinstance(x, on_device) for x in jax.tree.leaves(leaves))):
        return plan.run(executable, leaves)
