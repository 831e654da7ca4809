"""`Mode`: offers the engine each call that JAX would compile, and leaves the rest to JAX."""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from ... import _jax
from ..._engine.arguments.leaves import own_layouts, placement
from ..._engine.compiling.cache import Cache
from ..._engine.compiling.compiler import Owner
from ..._engine.engine import FailedRun
from ..._engine.pieces import Pieces
from ..._engine.routing.family import Options, TracedCall, parts_of
from ..._engine.routing.shortcut import Numbers, RealTrace, Shortcut
from ..._engine.traced import Bug, Exactly, Missed, Planned, Programs, WarmProgram
from ..._engine.transfers.moves import copied
from ..._engine.tuning.prices import compile_seconds
from ..._engine.tuning.tiers import Preparation
from ..._errors import CannotMask, Fallback
from ..._jax import dispatching, transforms
from ..._jax.caches import OnClear, bound_traces
from ..._jax.compiling import defined_at
from ..._jax.devices import own_layout
from ..._jax.dispatching import Miss
from ..._jax.entering import Entry, Traced
from ..._jax.guards import results_are_checked
from ..._jax.source import BELOW, owner_of
from ..._observe import compiles, retracing, totals
from ..._observe.tally import OTHER, Tally, label, new_tally
from ..._observe.warm_up import is_warming_up
from ..._program.workload import Workload
from ..._sizes.ladders import Ladders
from ..._tables import remember
from ..compare import assert_agree
from .eligibility import (
    DEBUGGED,
    donations,
    has_float_iota,
    is_only_pieces,
    may_take_a_shortcut,
    obstacle,
    repeats_a_donation,
    zeros,
)
from .gradients import Gradients
from .peers import Vote, with_vote
from .scans import has_staged_scan
from .shortcuts import Shortcuts, Sighting, is_as_given

_log = logging.getLogger("shapebuckets")

EAGER = "eager operations"
_MOST_NAMES = 64
_MOST_SHAPES = 1024

Paused = Callable[[], AbstractContextManager[None]]


class _Caller(NamedTuple):
    """What every call of one shortcut has in common with the last one that JAX traced."""

    name: str
    is_eager: bool
    donated: tuple[bool, ...]


class _JustTraced(NamedTuple):
    """It tells `answer` whose trace a jaxpr is. JAX may never bring that jaxpr, so it is weak."""

    jaxpr: weakref.ref[Any]
    shortcut: weakref.ref[Shortcut]
    numbers: Numbers
    key: Hashable
    out_tree: Any


class Mode:
    def __init__(
        self,
        ladders: Ladders | None,
        cache: Cache,
        check: bool = False,
        preparation: Preparation | None = None,
    ) -> None:
        self.ladders = ladders
        self._programs, self._shortcuts = Programs(EAGER, ladders, cache, preparation), Shortcuts()
        self._gradients, self._cache, self._check = Gradients(), cache, check
        self._lock, self._thread = threading.Lock(), threading.local()
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, WarmProgram | Pieces | None]]
        self._known = weakref.WeakKeyDictionary()
        """Keyed weakly by jaxpr, so entries go with JAX's trace. None marks a call left to JAX."""
        self._tallies: dict[str, Tally] = {}
        tables = self._known, self._programs, self._shortcuts
        self._on_clear = OnClear(functools.partial(_after_clearing, *tables))

    # Before JAX traces

    def enter(self, entry: Entry, paused: Paused) -> Traced | tuple[list[Any], Any]:
        """The call's outputs and their tree if its shortcut can serve it, or else JAX's trace."""
        is_debugged = _is_debugged()
        if not (is_debugged or _jax.outside_any_trace()):
            return self._gradients.enter(entry)
        if is_debugged or not (sighting := self._shortcuts.find(entry)):
            traced = entry.trace()
            compiles.explain_trace(
                retracing.EAGER_BODY if entry.primitive else retracing.NEW_FUNCTION
            )
            return traced
        if planned := self._plan_untraced(sighting):
            with paused():
                outputs = self._serve(planned, sighting.leaves, entry.run_exactly)
            if type(outputs) is not FailedRun:
                return outputs, planned.warm.member.branch.out_tree
        return self._trace(entry, sighting)

    def _plan_untraced(self, sighting: Sighting) -> Planned | None:
        shortcut, numbers, leaves, key = sighting
        if not (caller := shortcut.caller) or repeats_a_donation(leaves, caller.donated):
            return None
        if warm := shortcut.warm.get(key):
            if not warm.is_hot and (executable := warm.executable()):
                return Planned(warm, executable, True)
            # A trace would see the state as it is now, where JAX would have kept its first trace.
            executable = None if shortcut.is_current() else warm.entry.use()
            return executable and Planned(warm, executable, True)
        if key in shortcut.warm or not (member := shortcut.member(numbers)):
            return None
        if planned := self._programs.plan_untraced(member, leaves, self._owner(caller)):
            remember(shortcut.warm, key, planned.warm, _MOST_SHAPES)
            _note_served(planned)
        return planned

    def _trace(self, entry: Entry, sighting: Sighting) -> Traced:
        shortcut, numbers, leaves, key = sighting
        has_a_trace = shortcut.warm.get(key, False) is None
        is_hopeless = shortcut.is_closed or has_a_trace
        traced = entry.trace() if is_hopeless else shortcut.observe(numbers, entry.trace)
        compiles.explain_trace(shortcut.why_traced)
        if not shortcut.is_closed or key in shortcut.warm:
            remember(shortcut.warm, key, None, _MOST_SHAPES)
        if not shortcut.is_closed and is_as_given(traced, leaves):
            references = weakref.ref(_jax.to_base_primitives(traced.jaxpr)), weakref.ref(shortcut)
            self._thread.traced = _JustTraced(*references, numbers, key, traced.out_tree)
        return traced

    # After JAX has traced

    def answer(self, miss: Miss, paused: Paused) -> Any:
        """`paused` keeps the operations that we make ourselves from coming back here."""
        just = vars(self._thread).pop("traced", None)
        miss, vote = with_vote(miss)
        if _is_debugged():
            return _exactly(miss, DEBUGGED)
        if repeats_a_donation(miss.arguments, miss.donated):
            return miss.left_to_jax()
        key = _key(miss)
        known = self._known.get(miss.jaxpr) or self._known.setdefault(miss.jaxpr, {})
        warm = known.get(key)
        if warm is None and key in known:  # JAX sends a program with effects here at every call
            return miss.left_to_jax()
        with paused(), transforms.untransformed():
            if warm:
                found = self._plan_again(miss, vote, warm)
            else:
                with compiles.after_a_trace(miss.name) as trace:
                    found = self._plan(miss, vote, just)
                    trace.is_served = isinstance(found, Planned | Pieces)
            if isinstance(found, Pieces):
                known[key] = found
                return miss.answered(found.run(miss.arguments))
            if isinstance(found, Planned):
                if found.warm.plan.route.variant.template:
                    known[key] = found.warm
                exactly = functools.partial(_on_copies, miss)
                outputs = self._serve(found, [*miss.arguments], exactly)
                if type(outputs) is not FailedRun:
                    return miss.answered(outputs)
                if outputs.wrong_guess:  # only this call's data is at fault, so keep the bucket
                    return miss.answered(_exactly(miss, outputs.fallback)[0])
                found = outputs.fallback
        answer = _exactly(miss, found)
        known[key] = None
        return answer

    def _plan(
        self, miss: Miss, vote: Vote, just: _JustTraced | None
    ) -> Planned | Pieces | Exactly | Fallback:
        bound_traces(len(miss.jaxpr.eqns), also_the_users=True)
        if is_only_pieces(miss):
            compiles.explain_trace(retracing.PIECES)
            return self._programs.in_pieces(miss.jaxpr, miss.arguments)
        real = None
        if just and just.jaxpr() is miss.jaxpr and (shortcut := just.shortcut()):
            real = RealTrace(shortcut, just.numbers, miss.jaxpr, just.out_tree)
        if real and not may_take_a_shortcut(miss):
            real.shortcut.close(retracing.SEVERAL_DEVICES)
            real = None
        found = self._programs.plan(self._missed(miss, vote, real))
        if isinstance(found, Planned):
            _note_served(found)
            if just and real and not found.warm.plan.route.variant.template:
                real.shortcut.caller, real.shortcut.warm[just.key] = _caller(miss), found.warm
        return found

    def _plan_again(
        self, miss: Miss, vote: Vote, warm: WarmProgram | Pieces
    ) -> Planned | Pieces | Exactly | Fallback:
        if isinstance(warm, Pieces):
            return self._programs.promoted(warm) or warm
        promotion = Exactly(warm.member.branch.family, is_hot=True)
        if warm.is_hot and warm.still_has_its_constants(parts_of(miss.placed_jaxpr())):
            warm.choice.note_promotion()
            return promotion
        if executable := warm.executable():
            is_agreed = vote.all_agree_on(warm.plan.route)
            return Planned(warm, executable, True) if is_agreed else promotion
        return self._programs.plan_again(warm, self._missed(miss, vote))

    def _missed(self, miss: Miss, vote: Vote, real: RealTrace | None = None) -> Missed:
        describe, owner = functools.partial(_describe, miss), lambda: self._owner(_caller(miss))
        return Missed(describe, [*miss.arguments], owner, vote.all_agree_on, real)

    # For both

    def _serve(self, planned: Planned, leaves: list[Any], exactly: Callable[[Any], Any]) -> Any:
        """`exactly` gives plain JAX's outputs, given a function that copies an argument."""
        route = planned.warm.plan.route
        is_checked = self._check and not (route.variant.trace and route.variant.trace.has_effects)
        expected = is_checked and exactly(copied)
        outputs = self._programs.serve(planned, leaves)
        if expected and type(outputs) is not FailedRun:
            what = f"{planned.warm.owner.name} in the bucket {label(route.rungs)}"
            assert_agree(outputs, expected, what)
        return outputs

    def _owner(self, caller: _Caller) -> Owner:
        """Jitted functions are counted by name, and JAX's own operations all together."""
        if compiles.is_falling_back():  # the bucketed function counts the call, and its compiles
            return Owner(caller.name, self._programs.tally)
        name = EAGER if caller.is_eager else caller.name
        return Owner(caller.name, self._tallies.get(name) or self._new_tally(name))

    def _new_tally(self, name: str) -> Tally:
        with self._lock:
            name = name if name in self._tallies or len(self._tallies) < _MOST_NAMES else OTHER
            if name not in self._tallies:
                self._tallies[name] = new_tally(name, self._cache._occupancy)
            return self._tallies[name]


def _is_debugged() -> bool:
    return results_are_checked() or dispatching.is_being_inspected()


def _after_clearing(known: Any, programs: Programs, shortcuts: Shortcuts) -> None:
    """Not a method, since a cycle would keep an uninstalled mode's executables for longer."""
    known.clear()
    shortcuts.after_clearing(keeps_programs=not programs.after_clearing())


def _caller(miss: Miss) -> _Caller:
    file = defined_at(_jax.open_jaxpr(miss.jaxpr)[0]).file
    return _Caller(miss.name, bool(file) and owner_of(file) == BELOW, miss.donated)


def _note_served(planned: Planned) -> None:
    if not (compiles.is_falling_back() or is_warming_up()):
        family = planned.warm.member.branch.family
        totals.note_served(planned.warm.owner.tally, family.quickest_compile_seconds)


def _on_copies(miss: Miss, copy: Callable[[Any], Any]) -> Any:
    return miss.left_to_jax([*map(copy, miss.arguments)])[0]


def _key(miss: Miss) -> Hashable:
    """What tells two calls of one jaxpr apart."""
    places = [(type(each), placement(each), own_layout(each)) for each in miss.arguments]
    return _jax.jit_key(), miss.donated, miss.compiler_options, miss.shardings, zeros(miss), *places


def _describe(miss: Miss) -> TracedCall:
    if fallback := obstacle(miss):
        raise CannotMask(fallback)
    given = zip(map(placement, miss.arguments), miss.in_shardings, strict=True)
    options = Options(
        settings=_jax.jit_key(),
        placements=tuple(own or wanted for own, wanted in given),
        layouts=tuple(own_layouts(miss.arguments, {}).items()),
        donated=donations(miss),
        out_shardings=tuple(miss.out_shardings),
        compiler_options=miss.compiler_options,
        zeros=zeros(miss) if has_float_iota(miss) else (),
    )
    has_run_before = functools.partial(has_staged_scan, miss.jaxpr)

    def seconds() -> float:
        return compile_seconds(Workload(miss.jaxpr), jax.default_backend())

    return TracedCall(parts_of(miss.placed_jaxpr()), options, has_run_before, seconds)


def _exactly(miss: Miss, why: Exactly | Fallback) -> Any:
    """JAX's own answer, with the reason attached to its compile."""
    start = time.perf_counter()
    is_hot = isinstance(why, Exactly) and why.is_hot
    with compiles.unmasked(why) if isinstance(why, Fallback) else compiles.exact_by_choice(is_hot):
        answer = miss.left_to_jax()
    if isinstance(why, Bug):  # JAX could run it, so the fault is ours
        _log.warning("%s runs exactly, because of a bug in shapebuckets:\n%s", miss.name, why.trace)
    if isinstance(why, Exactly):
        why.family.note_exact_compile(time.perf_counter() - start)
    return answer


dispatching.hide_from_tracebacks(__file__)
