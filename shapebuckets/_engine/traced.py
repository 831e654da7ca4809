"""Calls that JAX has traced, for the process-wide mode. JAX runs those that get no bucket.

Family -> Member -> Chooser -> Route -> Compiler -> Plan -> `Engine.serve`
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _jax
from .._errors import OUT_OF_MEMORY, CannotMask, CompileForbiddenError, Fallback, SizeError
from .._jax.caches import Toolchain
from .._jax.errors import is_out_of_memory
from .._jax.guards import own_transfers
from .._jax.interrupts import reraise_if_from_a_signal
from .._observe import compiles
from .._observe.advice import Advisor
from .._observe.forbidding import compiles_are_forbidden
from .._observe.tally import Tally
from .._program.templates.skeleton import Parts, is_same
from .._sizes.ladders import DEFAULT, Ladders
from .arguments.call import Parameters
from .compiling.cache import Cache, CacheEntry
from .compiling.compiler import Owner
from .compiling.executable import Executable
from .engine import Engine
from .methods.template import serves
from .pieces import Pieces
from .plan import Plan
from .routing.chooser import Choice
from .routing.definition import Definition
from .routing.family import Families, Family, Member, TracedCall, already_traced
from .routing.inferred import InferredDims
from .routing.policy import Policy
from .routing.route import Route
from .transfers.moves import Transfers


@dataclass(frozen=True)
class Bug(Fallback):
    """An error in our own work. It is not a bug after all if JAX raises for the call too."""

    trace: str = ""


@dataclass(eq=False, slots=True)
class WarmProgram:
    """The plan of one program on one set of types."""

    plan: Plan
    entry: CacheEntry
    family: Family
    member: Member
    choice: Choice
    owner: Owner
    may_be_promoted: bool = True

    @property
    def is_hot(self) -> bool:
        return self.may_be_promoted and self.choice.is_hot and not compiles_are_forbidden()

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

    def executable(self) -> Executable | None:
        """None if it has been evicted, or if the shape is to move to another bucket."""
        choice, route = self.choice, self.plan.route
        choice.update()
        has_moved = choice.bucket is not route.bucket and choice.bucket != route.bucket
        return None if has_moved and not compiles_are_forbidden() else self.entry.use()


class Planned(NamedTuple):
    warm: WarmProgram
    executable: Executable
    is_hit: bool
    """Whether the executable was already compiled."""


class Exactly(NamedTuple):
    """The choice to leave a call to JAX, since its family is new or its shape is hot."""

    family: Family
    is_hot: bool = False


class Programs:
    """One engine for any number of families. Each call names the tally that counts it."""

    def __init__(self, name: str, ladders: Ladders | None, cache: Cache) -> None:
        self.tally = Tally(name, cache._occupancy)
        definition = Definition(
            function=already_traced,
            name=name,
            parameters=Parameters.of_leaves((), ()),
            dims=InferredDims(),
            ladders=ladders or Ladders(DEFAULT, ()),
            methods=(),
            returns="jax",
            policy=Policy(is_supervised=False),
            tally=self.tally,
            advisor=Advisor(self.tally),
        )
        self._engine = Engine(definition, cache)
        self._families = Families(cache, ladders)
        self._toolchain = Toolchain()

    def plan(
        self,
        call: Callable[[], TracedCall] | WarmProgram,
        leaves: list[Any],
        owner: Callable[[], Owner],
        is_agreed: Callable[[Route], bool],
    ) -> Planned | Exactly | Fallback:
        """Route, compile and plan a new call, or a warm one that needs another executable."""
        route = None
        try:
            with own_transfers():
                found = (
                    self._route_again(call) if type(call) is WarmProgram else self._route(call())
                )  # type: ignore[operator]
                if not isinstance(found, _Routed):
                    return found
                route = found.route
                if not is_agreed(route):
                    return Exactly(found.family)
                return self._compile(found, leaves, owner())
        except (CompileForbiddenError, SizeError, TimeoutError):  # two are from other processes
            raise
        except CannotMask as error:
            fallback = error.fallback
        except Exception as error:  # the program must go on, whatever is wrong with our code
            reraise_if_from_a_signal(error)
            detail = f"masking it raised {type(error).__name__}"
            bug = Bug("error", detail, trace=traceback.format_exc())
            fallback = OUT_OF_MEMORY if is_out_of_memory(error) else bug
        if route:  # a bug is reported only once
            known = Fallback(fallback.reason, fallback.detail, fallback.source)
            route.signature.unmaskable[route.variant, route.bucket] = known
        return fallback

    def in_pieces(self, jaxpr: _jax.Jaxpr, arguments: Sequence[Any]) -> Pieces | Exactly:
        """For a program that `pieces.operation_of` accepts."""
        family = self._families.of_pieces(jaxpr.eqns[0])
        if family.is_new():
            return Exactly(family)
        pieces = Pieces(jaxpr, arguments, family)
        return pieces if pieces.pays else Exactly(family)

    def promoted(self, pieces: Pieces) -> Exactly | None:
        is_due = pieces.standing.is_hot and not compiles_are_forbidden()
        if is_due:
            pieces.standing.note_promotion()
        return Exactly(pieces.family, is_hot=True) if is_due else None

    def serve(self, planned: Planned, leaves: list[Any]) -> Any:
        """As `Engine.serve`."""
        warm, executable, is_hit = planned
        warm.choice.note_call()
        return self._engine.serve(warm.plan, executable, leaves, is_hit)

    def after_clearing(self) -> None:
        """JAX has dropped its own caches. The buckets are bounded, so they stay if they can."""
        if self._toolchain.has_changed():
            self._families.clear()
        self._families.drop_foreign()

    def _route(self, call: TracedCall) -> "_Routed | Exactly | Fallback":
        family, members = self._families.identify(call)
        if isinstance(members, Fallback):
            return members
        if not members:
            return Exactly(family)
        warm = (each for each in members if each.branch.chooser.has_a_bucket_for(each.sizes))
        member = next(warm, members[0])
        choice = member.branch.chooser.choose(member.sizes)
        if choice.is_hot and not compiles_are_forbidden():
            choice.note_promotion()
            return Exactly(family, is_hot=True)
        return _routed(family, member, choice, lambda: member.bound(call.parts))

    def _route_again(self, warm: WarmProgram) -> "_Routed | Fallback":
        """The shape keeps the constants of its first call, as it would under `jit`."""
        return _routed(warm.family, warm.member, warm.choice, lambda: warm.plan.route.binding)

    def _compile(self, routed: "_Routed", leaves: list[Any], owner: Owner) -> Planned | Exactly:
        compiler, route = self._engine.compiler, routed.route
        if not (is_hit := compiler.is_compiled(route)):
            self._toolchain.note()
        with compiles.on_behalf(route.rungs):
            executable = compiler.compile(route, owner)
        routed.member.branch.chooser.note_compiled(route.bucket)
        if not (entry := compiler.cache._entry(route.key)):
            return Exactly(routed.family)
        transfers = Transfers("jax", owner.tally, lambda: True, is_thrifty=True)
        plan = Plan(route, executable, leaves, transfers)
        warm = WarmProgram(plan, entry, routed.family, routed.member, routed.choice, owner)
        return Planned(warm, executable, is_hit)


class _Routed(NamedTuple):
    family: Family
    member: Member
    choice: Choice
    route: Route


def _routed(
    family: Family, member: Member, choice: Choice, binding: Callable[[], Any]
) -> _Routed | Fallback:
    (signature, variant, _), bucket = member.branch, choice.bucket
    if isinstance(bucket, Fallback):
        return bucket
    if fallback := signature.unmaskable.get((variant, bucket)):
        return fallback
    route = Route(signature, member.sizes, variant, bucket, (), binding())
    return _Routed(family, member, choice, route)
