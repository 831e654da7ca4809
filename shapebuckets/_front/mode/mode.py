"""`Mode`: offers the engine each call that JAX would compile, and leaves the rest to JAX."""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from ... import _jax
from ..._engine.arguments.leaves import own_layouts, placement
from ..._engine.compiling.cache import Cache
from ..._engine.compiling.compiler import Owner
from ..._engine.engine import FailedRun
from ..._engine.pieces import Pieces
from ..._engine.routing.family import Options, TracedCall, parts_of
from ..._engine.traced import Bug, Exactly, Planned, Programs, WarmProgram
from ..._engine.transfers.moves import copied
from ..._errors import CannotMask, Fallback
from ..._jax import dispatching, transforms
from ..._jax.caches import OnClear, bound_traces
from ..._jax.compiling import defined_at
from ..._jax.devices import own_layout
from ..._jax.dispatching import Miss
from ..._jax.guards import results_are_checked
from ..._jax.source import BELOW, owner_of
from ..._observe import compiles, totals
from ..._observe.tally import OTHER, Tally, label, new_tally
from ..._sizes.ladders import Ladders
from ..compare import assert_agree
from .eligibility import (
    donations,
    has_float_iota,
    is_only_pieces,
    obstacle,
    repeats_a_donation,
    zeros,
)
from .peers import Vote, with_vote
from .scans import has_staged_scan

_log = logging.getLogger("shapebuckets")

EAGER = "eager operations"
_MOST_NAMES = 64

Paused = Callable[[], AbstractContextManager[None]]


class Mode:
    def __init__(self, ladders: Ladders | None, cache: Cache, check: bool = False) -> None:
        self._programs = Programs(EAGER, ladders, cache)
        self._cache, self._check = cache, check
        self._lock = threading.Lock()
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, WarmProgram | Pieces | None]]
        self._known = weakref.WeakKeyDictionary()
        """Keyed weakly by jaxpr, so entries go with JAX's trace. None marks a call left to JAX."""
        self._tallies: dict[str, Tally] = {}
        self._on_clear = OnClear(self._after_clearing)

    def answer(self, miss: Miss, paused: Paused) -> Any:
        """`paused` keeps the operations that we make ourselves from coming back here."""
        miss, vote = with_vote(miss)
        if results_are_checked() or dispatching.is_being_inspected() or repeats_a_donation(miss):
            return miss.left_to_jax()
        key = _key(miss)
        known = self._known.get(miss.jaxpr) or self._known.setdefault(miss.jaxpr, {})
        warm = known.get(key)
        if warm is None and key in known:  # JAX sends a program with effects here at every call
            return miss.left_to_jax()
        with paused(), transforms.untransformed():
            found = self._plan(miss, vote) if warm is None else self._plan_again(miss, warm, vote)
            if isinstance(found, Planned | Pieces):
                known[key] = found.warm if isinstance(found, Planned) else found
                outputs = self._serve(found, miss)
                if type(outputs) is not FailedRun:
                    return miss.answered(outputs)
                if outputs.wrong_guess:  # only this call's data is at fault, so keep the bucket
                    return miss.answered(_exactly(miss, outputs.fallback)[0])
                found = outputs.fallback
        answer = _exactly(miss, found)
        known[key] = None
        return answer

    def _plan(self, miss: Miss, vote: Vote) -> Planned | Pieces | Exactly | Fallback:
        bound_traces(len(miss.jaxpr.eqns), also_the_users=True)
        if is_only_pieces(miss):
            return self._programs.in_pieces(miss.jaxpr, miss.arguments)
        describe, owner = functools.partial(_describe, miss), functools.partial(self._owner, miss)
        found = self._programs.plan(describe, [*miss.arguments], owner, vote.all_agree_on)
        if isinstance(found, Planned) and not compiles.is_falling_back():
            totals.note_served(found.warm.owner.tally, found.warm.family.quickest_compile_seconds)
        return found

    def _plan_again(
        self, miss: Miss, warm: WarmProgram | Pieces, vote: Vote
    ) -> Planned | Pieces | Exactly | Fallback:
        if isinstance(warm, Pieces):
            return self._programs.promoted(warm) or warm
        if warm.is_hot and warm.still_has_its_constants(parts_of(miss.placed_jaxpr())):
            warm.choice.note_promotion()
            return Exactly(warm.family, is_hot=True)
        if executable := warm.executable():
            is_agreed = vote.all_agree_on(warm.plan.route)
            return Planned(warm, executable, True) if is_agreed else Exactly(warm.family, True)
        return self._programs.plan(warm, [*miss.arguments], lambda: warm.owner, vote.all_agree_on)

    def _serve(self, found: Planned | Pieces, miss: Miss) -> Any:
        if isinstance(found, Pieces):
            return found.run(miss.arguments)
        route = found.warm.plan.route
        is_checked = self._check and not (route.variant.trace and route.variant.trace.has_effects)
        expected = is_checked and miss.left_to_jax([*map(copied, miss.arguments)])[0]
        outputs = self._programs.serve(found, [*miss.arguments])
        if expected and type(outputs) is not FailedRun:
            assert_agree(outputs, expected, f"{miss.name} in the bucket {label(route.rungs)}")
        return outputs

    def _after_clearing(self) -> None:
        self._known.clear()
        self._programs.after_clearing()

    def _owner(self, miss: Miss) -> Owner:
        """Jitted functions are counted by name, and JAX's own operations all together."""
        if compiles.is_falling_back():  # the bucketed function counts the call, and its compiles
            return Owner(miss.name, self._programs.tally)
        file = defined_at(_jax.open_jaxpr(miss.jaxpr)[0]).file
        name = EAGER if file and owner_of(file) == BELOW else miss.name
        with self._lock:
            name = name if name in self._tallies or len(self._tallies) < _MOST_NAMES else OTHER
            if name not in self._tallies:
                self._tallies[name] = new_tally(name, self._cache._occupancy)
            return Owner(miss.name, self._tallies[name])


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
    return TracedCall(parts_of(miss.placed_jaxpr()), options, has_run_before)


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
