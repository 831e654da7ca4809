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
from ..._engine import traced
from ..._engine.arguments.leaves import own_layouts, placement
from ..._engine.compiling.cache import Cache
from ..._engine.compiling.compiler import Owner
from ..._engine.engine import FailedRun
from ..._engine.routing.family import Family, Options, TracedCall, parts_of
from ..._engine.traced import Bug, Planned, WarmProgram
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
from ..._observe.forbidding import compiles_are_forbidden
from ..._observe.tally import OTHER, Tally, label, new_tally
from ..._sizes.ladders import Ladders
from ..compare import assert_agree
from .eligibility import donations, has_float_iota, obstacle, repeats_a_donation, zeros
from .peers import Vote, with_vote
from .scans import has_staged_scan

_log = logging.getLogger("shapebuckets")

EAGER = "eager operations"
_MOST_NAMES = 64

Paused = Callable[[], AbstractContextManager[None]]


class Mode:
    def __init__(self, ladders: Ladders, cache: Cache, check: bool = False) -> None:
        self._engine = traced.new_engine(EAGER, ladders, cache)
        self._cache, self._check = cache, check
        self._lock = threading.Lock()
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, WarmProgram | None]]
        self._known = weakref.WeakKeyDictionary()
        """Keyed weakly by jaxpr, so entries go with JAX's trace. None marks a call left to JAX."""
        self._tallies: dict[str, Tally] = {}
        self._on_clear = OnClear(self._engine.router.families.clear)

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
            found = self._plan(miss, warm, vote)
            if isinstance(found, tuple):
                known[key] = found[0]
                outputs = self._serve(found, miss)
                if type(outputs) is not FailedRun:
                    return miss.answered(outputs)
                if outputs.wrong_guess:  # only this call's data is at fault, so keep the bucket
                    return miss.answered(_exactly(miss, outputs.fallback)[0])
                found = outputs.fallback
        answer = _exactly(miss, found, was_served=warm is not None)
        known[key] = None
        return answer

    def _plan(
        self, miss: Miss, warm: WarmProgram | None, vote: Vote
    ) -> Planned | Family | Fallback:
        if warm:
            is_due = warm.is_hot and not compiles_are_forbidden()
            if is_due and warm.still_has_its_constants(parts_of(miss.placed_jaxpr())):
                return warm.family
            if (executable := warm.entry.use()) and vote.all_agree_on(warm.plan.route):
                return warm, executable, True
        bound_traces(also_the_users=True)
        describe, owner = functools.partial(_describe, miss), functools.partial(self._owner, miss)
        found = traced.plan_call(
            self._engine, describe, [*miss.arguments], owner, vote.all_agree_on
        )
        if isinstance(found, tuple) and not (warm or compiles.is_falling_back()):
            totals.note_served(found[0].tally, found[0].family.quickest_compile_seconds)
        return found

    def _serve(self, planned: Planned, miss: Miss) -> Any:
        warm, executable, is_hit = planned
        trace = warm.plan.route.variant.trace
        is_checked = self._check and not (trace and trace.has_effects)
        expected = is_checked and miss.left_to_jax([*map(copied, miss.arguments)])[0]
        outputs = warm.serve(self._engine, executable, [*miss.arguments], is_hit)
        if expected and type(outputs) is not FailedRun:
            what = f"{miss.name} in the bucket {label(warm.plan.route.rungs)}"
            assert_agree(outputs, expected, what)
        return outputs

    def _owner(self, miss: Miss) -> Owner:
        """Jitted functions are counted by name, and JAX's own operations all together."""
        if compiles.is_falling_back():  # the bucketed function counts the call, and its compiles
            return Owner(miss.name, self._engine.tally)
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


def _exactly(miss: Miss, why: Family | Fallback, was_served: bool = False) -> Any:
    """JAX's own answer, with the reason attached to its compile."""
    start = time.perf_counter()
    by_choice = compiles.exact_by_choice(is_hot=was_served)
    with compiles.unmasked(why) if isinstance(why, Fallback) else by_choice:
        answer = miss.left_to_jax()
    if isinstance(why, Bug):  # JAX could run it, so the fault is ours
        _log.warning("%s runs exactly, because of a bug in shapebuckets:\n%s", miss.name, why.trace)
    if isinstance(why, Family):
        why.note_exact_compile(time.perf_counter() - start)
    return answer


dispatching.hide_from_tracebacks(__file__)
