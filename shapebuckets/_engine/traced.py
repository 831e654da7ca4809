"""The engine of the process-wide mode. JAX runs the calls that get no bucket.

JAX's trace -> Family ---+
                         +-> Member -> Chooser -> Route -> Compiler -> Plan -> `Engine.serve`
no trace ---> Shortcut --+
"""

import contextlib
import dataclasses
import functools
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
from .methods import NOTHING_BOUND, Binding
from .methods.template import serves
from .pieces import Pieces
from .plan import Plan, plan_for
from .routing.chooser import Choice
from .routing.definition import Definition
from .routing.family import Families, Family, Member, TracedCall, already_traced
from .routing.inferred import InferredDims
from .routing.policy import Policy
from .routing.route import Route
from .routing.shortcut import RealTrace
from .transfers.moves import Transfers
from .tuning.tiers import Preparation


@dataclass(frozen=True)
class Bug(Fallback):
    """An error in our own work. It is not a bug after all if JAX raises for the call too."""

    trace: str = ""


@dataclass(eq=False, slots=True)
class WarmProgram:
    """The plan of one program on one set of types."""

    plan: Plan
    entry: CacheEntry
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
        choice, bucket = self.choice, self.plan.route.bucket
        choice.update()
        has_moved = choice.bucket is not bucket and choice.bucket != bucket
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

    def __init__(
        self, name: str, ladders: Ladders | None, cache: Cache, preparation: Preparation | None
    ) -> None:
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
        self._families = Families(cache, ladders, preparation)
        self._toolchain = Toolchain()
        self._may_compile_a_resize = lambda: preparation is None  # each is for one true shape

    def plan(self, call: "Missed") -> Planned | Exactly | Fallback:
        """Route, compile and plan a call that JAX has traced."""
        found = self._guarded(lambda: self._route(call), call)
        if call.real and isinstance(found, Fallback) and call.real.shortcut.cannot_be_masked():
            return self.plan(call._replace(real=None))  # a template may still serve
        return found

    def plan_again(self, warm: WarmProgram, call: "Missed") -> Planned | Exactly | Fallback:
        """Give a shape another executable. As under `jit`, it keeps its first call's constants."""
        binding = warm.plan.route.binding
        return self._guarded(lambda: _routed(warm.member, warm.choice, lambda: binding), call)

    def plan_untraced(self, member: Member, leaves: list[Any], owner: Owner) -> Planned | None:
        """None if the call needs a compile, which is left to `plan` once JAX has traced it."""
        choice = member.branch.chooser.choose(member.sizes)
        routed = _routed(member, choice, lambda: NOTHING_BOUND)
        if isinstance(routed, Fallback) or (choice.is_hot and not compiles_are_forbidden()):
            return None
        return self._planned(routed, leaves, owner, is_hit=True)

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

    def forget_exact_calls(self) -> None:
        self._families.forget_exact_calls()

    def after_clearing(self) -> bool:
        """JAX has dropped its own caches. Ours are bounded, so they stay if they are still right.

        Return whether they were dropped.
        """
        if has_changed := self._toolchain.has_changed():
            self._families.clear()
        self._families.drop_foreign()
        return has_changed

    def _guarded(
        self, find: Callable[[], "_Routed | Exactly | Fallback"], call: "Missed"
    ) -> Planned | Exactly | Fallback:
        """Compile what `find` gives. A failure of ours leaves the call to JAX."""
        found = None
        try:
            with own_transfers():
                found = find()
                return self._compile(found, call) if isinstance(found, _Routed) else found
        except (CompileForbiddenError, SizeError, TimeoutError):  # two are from other processes
            raise
        except CannotMask as error:
            fallback = error.fallback
        except Exception as error:  # the program must go on, whatever is wrong with our code
            reraise_if_from_a_signal(error)
            detail = (
                f"masking it raised {type(error).__name__}; report the logged bug to shapebuckets"
            )
            bug = Bug("error", detail, trace=traceback.format_exc())
            fallback = OUT_OF_MEMORY if is_out_of_memory(error) else bug
        if isinstance(found, _Routed):  # a bug is reported only once
            route, known = found.route, Fallback(fallback.reason, fallback.detail, fallback.source)
            route.signature.unmaskable[route.variant, route.bucket] = known
        return fallback

    def _route(self, call: "Missed") -> "_Routed | Exactly | Fallback":
        if call.real and (member := call.real.shortcut.confirmed(call.real)):
            return _chosen(member, lambda: NOTHING_BOUND)
        traced = call.describe()
        if call.real:
            learn = functools.partial(call.real.shortcut.learn, call.real)
            traced = dataclasses.replace(traced, learn=learn)
        family, members = self._families.identify(traced)
        if isinstance(members, Fallback):
            return members
        if not members:
            return Exactly(family)
        warm = (each for each in members if each.branch.chooser.has_a_bucket_for(each.sizes))
        return _chosen(chosen := next(warm, members[0]), lambda: chosen.bound(traced.parts))

    def _compile(self, routed: "_Routed", call: "Missed") -> Planned | Exactly:
        compiler, route, branch = self._engine.compiler, routed.route, routed.member.branch
        if not call.is_agreed(route):
            return Exactly(branch.family)
        if not (is_hit := compiler.is_compiled(route)):
            self._toolchain.note()
        with compiles.on_behalf(route.rungs):
            compiler.compile(route, owner := call.owner())
        branch.chooser.note_compiled(route.bucket)
        if not is_hit and (reserve := branch.chooser.reserve(route.bucket)):
            with contextlib.suppress(CannotMask), compiles.on_behalf(reserve.rungs):
                compiler.compile(dataclasses.replace(route, bucket=reserve), owner)
                branch.chooser.note_compiled(reserve)
        return self._planned(routed, call.leaves, owner, is_hit) or Exactly(branch.family)

    def _planned(
        self, routed: "_Routed", leaves: list[Any], owner: Owner, is_hit: bool
    ) -> Planned | None:
        member, choice, route = routed
        entry = self._engine.compiler.cache._entry(route.key)
        if entry is None or (executable := entry.use()) is None:
            return None
        transfers = Transfers("jax", owner.tally, self._may_compile_a_resize, is_thrifty=True)
        plan = plan_for(route, executable, leaves, transfers)
        return Planned(WarmProgram(plan, entry, member, choice, owner), executable, is_hit)


class Missed(NamedTuple):
    """A call that JAX has traced, and has no executable for. The functions are slow to call."""

    describe: Callable[[], TracedCall]
    leaves: list[Any]
    owner: Callable[[], Owner]
    is_agreed: Callable[[Route], bool]
    """Whether every process that shares the call has chosen this route."""
    real: RealTrace | None
    """Given if the call's function has a shortcut, or may get one."""


class _Routed(NamedTuple):
    member: Member
    choice: Choice
    route: Route


def _chosen(member: Member, binding: Callable[[], Binding]) -> _Routed | Exactly | Fallback:
    choice = member.branch.chooser.choose(member.sizes)
    if choice.is_hot and not compiles_are_forbidden():
        choice.note_promotion()
        return Exactly(member.branch.family, is_hot=True)
    return _routed(member, choice, binding)


def _routed(member: Member, choice: Choice, binding: Callable[[], Binding]) -> _Routed | Fallback:
    signature, variant, bucket = member.branch.signature, member.branch.variant, choice.bucket
    if isinstance(bucket, Fallback):
        return bucket
    if signature.unmaskable and (fallback := signature.unmaskable.get((variant, bucket))):
        return fallback
    return _Routed(member, choice, Route(signature, member.sizes, variant, bucket, (), binding()))
