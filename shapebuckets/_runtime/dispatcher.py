"""What happens to a call that has no plan yet: look up, borrow, compile or fall back."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from .._arguments.call import Call
from .._errors import CannotMask, CompileForbiddenError, Fallback, UnsupportedError
from .._jax import flatten
from .._observe.advice import Advisor
from .._observe.tally import EXACT, Tally, label
from .._sizes.region import Bucket, all_hold
from .._tracing import idioms
from .._tracing.datasize import NeedsData
from .._tracing.trace import concrete_trace
from .background import Background
from .builder import Builder
from .exact import run_eagerly
from .executable import Executable
from .learner import Learner, TimedPlan
from .plan import AssumptionFailed, Plan, Returns, finisher, invalidate
from .router import Route, Router
from .signature import Signature
from .supervision import current_supervisor
from .transfers import Transfers

OnMiss: TypeAlias = Literal["compile", "borrow", "raise"]
OnUnsupported: TypeAlias = Literal["exact", "raise"]


@dataclasses.dataclass
class Dispatcher:
    router: Router
    builder: Builder
    tally: Tally
    returns: Returns
    _on_miss: OnMiss
    _on_unsupported: OnUnsupported

    def __post_init__(self) -> None:
        self.background = Background(self.tally)
        self.transfers = Transfers(self.tally, may_compile=self._on_miss == "compile")
        self.learner = Learner(self.router, self.builder, self.tally, self.background)
        self._advisor = Advisor(self.tally)

    @property
    def on_miss(self) -> OnMiss:
        if supervisor := current_supervisor():
            return "raise" if supervisor.forbids_compiles else "compile"
        return self._on_miss

    @property
    def on_unsupported(self) -> OnUnsupported:
        supervisor = current_supervisor()
        return "raise" if supervisor and supervisor.forbids_fallbacks else self._on_unsupported

    def run(
        self, call: Call, fingerprints: Sequence[Hashable], keep: Callable[[Plan], None]
    ) -> Any:
        """Serve a call, and offer its plan to `keep`."""
        signature, sizes = self.router.identify(call, fingerprints)
        route = self.route(signature, sizes, call.leaves)
        executable = signature.ready(route.key)
        is_hit = executable is not None
        if executable is None and self.on_miss == "borrow" and (lender := self.lender(route)):
            result = self._execute(route, lender, call.leaves, is_hit=False)
            self.tally.borrows += 1
            self.compile_behind(route, call.leaves)
            return result
        if executable is None:
            self.require_compiles_allowed(sizes)
            route, executable = self.prepare(route, call.leaves)
        if executable is None:
            return self.run_eagerly(route, call.leaves)
        if not is_hit:
            varying = [signature.layout.paths[i] for i in signature.axes] or sizes
            self._advisor.compiled(signature.description, varying, route.fallback is not None)
            self.learner.keep_to_budget(sizes)
        return self._execute(route, executable, call.leaves, is_hit, keep)

    def route(self, signature: Signature, sizes: Mapping[str, int], leaves: Sequence[Any]) -> Route:
        if self.on_miss == "raise" and not (
            signature.runs_plain(sizes) or signature.known_variant(sizes)
        ):  # even a trace is a stall
            self.require_compiles_allowed(sizes)
        return self.router.route(signature, sizes, leaves)

    def prepare(self, route: Route, leaves: Sequence[Any]) -> tuple[Route, Executable | None]:
        """Compile, changing the route if it must. No executable means running eagerly."""
        signature, sizes = route.signature, route.sizes
        if route.fallback and self.on_unsupported == "raise":
            concrete_trace(signature.function, signature.inputs, sizes)  # its own error goes first
            self.accept(route.fallback)
        if route.fallback and not signature.jit_can_run:
            return route, None
        try:
            executable = self.builder.fetch(route)
        except CannotMask as error:
            assert route.variant is not None
            assert route.bucket is not None
            route.variant.unmaskable[route.bucket] = error.fallback
        except NeedsData:
            if route.variant:
                raise
            signature.jit_can_run = False
        else:
            if route.fallback:
                self.accept(route.fallback)
            return route, executable
        return self.prepare(self.router.route(signature, sizes, leaves), leaves)

    def accept(self, fallback: Fallback) -> None:
        """Warn that the function falls back, or raise if it must not."""
        if self.on_unsupported == "raise":
            raise UnsupportedError(f"{self.tally.name} cannot be bucketed: {fallback}")
        self._advisor.fell_back(fallback)

    def plan(self, route: Route, executable: Executable, leaves: Sequence[Any]) -> Plan:
        parts = executable, route, leaves, route.signature.donated, self.returns, self.transfers
        return TimedPlan(self.learner, *parts) if self.learner.is_on else Plan(*parts)

    def _execute(
        self,
        route: Route,
        executable: Executable,
        leaves: list[Any],
        is_hit: bool,
        keep: Callable[[Plan], None] | None = None,
    ) -> Any:
        constants, compiled = executable.constants, executable.compiled
        while compiled is None:  # another thread's compile has pushed it out already
            self.require_compiles_allowed(route.sizes)
            executable = self.builder.fetch(route)
            constants, compiled = executable.constants, executable.compiled
        plan = self.plan(route, executable, leaves)
        try:
            result = plan.run(compiled, constants, leaves)
        except AssumptionFailed:
            fallback = idioms.fallback("data-dependent size", executable.assumptions[0].source)
            return self.run_eagerly(Route(route.signature, route.sizes, fallback=fallback), leaves)
        plan.count(hits=int(is_hit))
        if not is_hit:
            self.tally.row(route.label).misses += 1
        if keep:
            keep(plan)
        return result

    def run_eagerly(self, route: Route, leaves: Sequence[Any]) -> Any:
        signature, sizes, fallback = route.signature, route.sizes, route.fallback
        assert fallback is not None
        self.require_compiles_allowed(sizes)
        self.accept(fallback)
        outputs, tree = flatten(run_eagerly(signature.function, leaves, sizes))
        self.tally.row(EXACT).misses += 1
        for count in (self.tally.fallback_count(fallback), *self.tally.size_counts(sizes)):
            count.value += 1
        probed = self.returns == "padded" and signature.probe_varying_axes(sizes)
        for i, (output, axes) in enumerate(
            zip(outputs, probed or [()] * len(outputs), strict=True)
        ):
            finish = finisher(output, output.shape, axes, self.returns, self.transfers)
            outputs[i] = finish(output) if finish else output
        returned = {id(output) for output in outputs}
        invalidate([leaves[i] for i in signature.donated if id(leaves[i]) not in returned])
        return tree.unflatten(outputs)

    def lender(self, route: Route) -> Executable | None:
        """The smallest warm executable that is valid for this call."""
        if route.variant is None:
            return None
        candidates = []
        for key, executable in route.signature.live().items():
            match key:
                case (route.variant.serial, Bucket(rungs, growth), route.batch):
                    roomy = all(route.sizes[name] <= rung for name, rung in rungs)
                    if roomy and all_hold(growth, route.sizes):
                        candidates.append((math.prod(rung or 1 for _, rung in rungs), executable))
        return min(candidates, key=lambda pair: pair[0])[1] if candidates else None

    def compile_behind(self, route: Route, leaves: Sequence[Any] | None = None) -> None:
        """An executable's first run is slow too, so it repeats this call if that is harmless."""
        key, signature = (route.signature.serial, route.key), route.signature
        if not self.background.would_take(key):
            return
        can_repeat = leaves is not None and route.can_batch and not signature.donated
        copies = [x.copy() if type(x) is np.ndarray else x for x in leaves or () if can_repeat]

        def job() -> None:
            executable = self.builder.fetch(route)
            constants, compiled = executable.constants, executable.compiled
            if can_repeat and compiled:
                # The caller may have deleted an argument by now, and has seen any other error.
                with signature.contexts(), contextlib.suppress(Exception):
                    plan = Plan(executable, route, copies, (), "padded", self.transfers)
                    jax.block_until_ready(plan.run(compiled, constants, copies))

        self.background.submit(key, label(route.label), job)

    def require_compiles_allowed(self, sizes: Mapping[str, int]) -> None:
        if self.on_miss == "raise":
            raise CompileForbiddenError(
                f"{self.tally.name} has no executable for the sizes {dict(sizes)}, and on_miss is "
                '"raise"; call .warmup() with larger max_sizes, and with the same dtypes, fixed '
                "axes and static arguments as this call"
            )
