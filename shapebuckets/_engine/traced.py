"""Calls that JAX has traced, for the process-wide mode. JAX runs those that get no bucket."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from .._errors import OUT_OF_MEMORY, CannotMask, CompileForbiddenError, Fallback, SizeError
from .._jax.errors import is_out_of_memory
from .._jax.guards import own_transfers
from .._jax.interrupts import reraise_if_from_a_signal
from .._observe import compiles
from .._observe.advice import Advisor
from .._observe.tally import Tally
from .._program.templates.skeleton import Parts, is_same
from .._sizes.ladders import Ladders
from .arguments.call import Parameters
from .compiling.cache import Cache, CacheEntry
from .compiling.compiler import Owner
from .compiling.executable import Executable
from .engine import Engine
from .methods.template import serves
from .plan import Plan
from .routing.definition import Definition
from .routing.family import Family, TracedCall, already_traced
from .routing.inferred import InferredDims
from .routing.policy import Policy
from .routing.route import Route
from .transfers.moves import Transfers
from .tuning import tiers

# The time for a call to reach us through JAX's Python, and to be padded and trimmed.
_DETOUR_SECONDS = 1e-4


@dataclass(frozen=True)
class Bug(Fallback):
    """An error in our own work. It is not a bug after all if JAX raises for the call too."""

    trace: str = ""


@dataclass(eq=False, slots=True)
class WarmProgram:
    """The plan of one program on one set of types, and the time that padding has cost it."""

    plan: Plan
    entry: CacheEntry
    family: Family
    tally: Tally
    calls: int = 0
    loss_per_call: float = _DETOUR_SECONDS
    may_be_promoted: bool = True

    @property
    def is_hot(self) -> bool:
        lost = self.calls * self.loss_per_call
        return self.may_be_promoted and tiers.is_hot(lost, self.family.compile_seconds)

    def still_has_its_constants(self, parts: Parts) -> bool:
        """Whether the constants are unchanged since the first call, so the shape may be promoted.

        JAX would compile them as they are now, but their values at the first call must hold.
        """
        route = self.plan.route
        now = route.variant.template.arguments(parts)
        self.may_be_promoted = serves(route.variant, {}, parts) and all(
            map(is_same, now, route.binding.constants)
        )
        return self.may_be_promoted

    def serve(self, engine: Engine, executable: Executable, leaves: list[Any], is_hit: bool) -> Any:
        """As `Engine.serve`."""
        self.calls += 1
        # Time only the second call. The first run is slow, and most shapes never have a second.
        if self.calls != 2:
            return engine.serve(self.plan, executable, leaves, is_hit)
        jax.block_until_ready(leaves)
        start = time.perf_counter()
        outputs = jax.block_until_ready(engine.serve(self.plan, executable, leaves, is_hit))
        self.loss_per_call += tiers.loss_per_call(self.plan.route, time.perf_counter() - start)
        return outputs


Planned = tuple[WarmProgram, Executable, bool]
"""The bool says whether the executable was already compiled."""


def new_engine(name: str, ladders: Ladders, cache: Cache) -> Engine:
    """An engine for any number of families. Each call names the tally that counts it."""
    tally = Tally(name, cache._occupancy)
    definition = Definition(
        function=already_traced,
        name=name,
        parameters=Parameters.of_leaves((), ()),
        dims=InferredDims(),
        ladders=ladders,
        methods=(),
        returns="jax",
        policy=Policy(is_supervised=False),
        tally=tally,
        advisor=Advisor(tally),
    )
    return Engine(definition, cache)


def plan_call(
    engine: Engine,
    describe: Callable[[], TracedCall],
    leaves: list[Any],
    owner: Callable[[], Owner],
    is_agreed: Callable[[Route], bool],
) -> Planned | Family | Fallback:
    """Route, compile and plan a call that is not warm.

    Two results leave the call to JAX: a `Family` if we chose not to bucket it, and a `Fallback` if
    we cannot.
    """
    route = None
    try:
        with own_transfers():
            family, route = engine.router.admit_traced(describe())
            if isinstance(route, Fallback):
                return route
            if route is None or not is_agreed(route):
                return family
            whose, is_hit = owner(), engine.compiler.is_compiled(route)
            with compiles.on_behalf(route.rungs):
                executable = engine.compiler.compile(route, whose)
            plan = Plan(route, executable, leaves, Transfers("jax", whose.tally, lambda: True))
    except (CompileForbiddenError, SizeError, TimeoutError):  # the last two from other processes
        raise
    except CannotMask as error:
        fallback = error.fallback
    except Exception as error:  # the program must go on, whatever is wrong with our code
        reraise_if_from_a_signal(error)
        bug = Bug(
            "error", f"masking it raised {type(error).__name__}", trace=traceback.format_exc()
        )
        fallback = OUT_OF_MEMORY if is_out_of_memory(error) else bug
    else:
        entry = engine.compiler.cache._entry(route.key)
        return (
            (WarmProgram(plan, entry, family, whose.tally), executable, is_hit) if entry else family
        )
    if isinstance(route, Route):  # a bug is reported only once
        known = Fallback(fallback.reason, fallback.detail, fallback.source)
        route.signature.unmaskable[route.variant, route.bucket] = known
    return fallback
