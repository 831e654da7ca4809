"""`Mode`: answers the calls that JAX has no executable for."""

import contextlib
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import cachetools
import jax

from ... import _jax
from ..._engine import processes
from ..._engine.arguments.leaves import is_gone, own_layouts, placement
from ..._engine.compiling.cache import Cache
from ..._engine.compiling.executable import Executable, Source
from ..._engine.methods.template import serves
from ..._engine.plan import Plan
from ..._engine.routing.capacities import WrongGuess
from ..._engine.routing.route import Route
from ..._engine.transfers.moves import Transfers, copied
from ..._errors import OUT_OF_MEMORY, CannotMask, CompileForbiddenError, Fallback, SizeError
from ..._jax import dispatching, transforms
from ..._jax.caches import OnClear, bound_traces
from ..._jax.compiling import defined_at
from ..._jax.devices import own_layout
from ..._jax.dispatching import Miss
from ..._jax.guards import own_transfers, results_are_checked, transfers_are_guarded
from ..._jax.interrupts import reraise_if_from_a_signal
from ..._jax.source import BELOW, owner_of
from ..._masking.closures import without_closures
from ..._masking.program import MaskedProgram
from ..._masking.table import prepare
from ..._observe import compiles, totals
from ..._observe.forbidding import compiles_are_forbidden
from ..._observe.tally import OTHER, Tally, label, new_tally
from ..._program.jaxprs import OwnConstants
from ..._program.templates.skeleton import Parts, is_same
from ..._program.trace import Trace
from ..._sizes.ladders import Ladders
from ..compare import assert_agree
from .eligibility import counts_in_floats, donations, obstacle, repeats_a_donation, zeros
from .family import Family
from .peers import Vote, with_vote
from .scans import was_seen_unrolled
from .shape import Shape

_log = logging.getLogger("shapebuckets")

EAGER = "eager operations"
_MOST_NAMES = 64
_MOST_FAMILIES = 4096
# A family counts once more for each so many bytes of constants, so that they keep at most 256 MiB.
_BYTES_PER_FAMILY = 2**16

Paused = Callable[[], AbstractContextManager[None]]


class Mode:
    def __init__(self, ladders: Ladders, cache: Cache, check: bool = False) -> None:
        self._ladders, self._cache, self._check = ladders, cache, check
        self._lock = threading.Lock()
        self._families: cachetools.LRUCache[Hashable, Family]
        self._families = cachetools.LRUCache(_MOST_FAMILIES, _weight)
        self._shapes: weakref.WeakKeyDictionary[Any, dict[Hashable, Shape | None]]
        self._shapes = weakref.WeakKeyDictionary()
        """By jaxpr, so they go when JAX drops its trace. None is for one that is left to JAX."""
        self._tallies: dict[str, Tally] = {}
        self._unreported = Tally(EAGER, cache._occupancy)
        self._on_clear = OnClear(self._families.clear)

    def answer(self, miss: Miss, paused: Paused) -> Any:
        """`paused` keeps the operations that we make ourselves from coming back here."""
        miss, vote = with_vote(miss)
        if results_are_checked() or dispatching.is_being_inspected() or repeats_a_donation(miss):
            return miss.left_to_jax()
        places = [(type(each), placement(each), own_layout(each)) for each in miss.arguments]
        key = (
            _jax.jit_key(),
            miss.donated,
            miss.compiler_options,
            miss.shardings,
            zeros(miss),
            *places,
        )
        shapes = self._shapes.get(miss.jaxpr) or self._shapes.setdefault(miss.jaxpr, {})
        if key in shapes and shapes[key] is None:  # a program with effects comes at every call
            return miss.left_to_jax()
        with paused(), transforms.untransformed():
            shape = shapes.get(key)
            if (
                shape
                and shape.is_hot
                and not compiles_are_forbidden()
                and _is_as_it_was(shape, miss)
            ):
                found: Shape | Family | Fallback = shape.family
            elif shape and (executable := shape.entry.use()) and vote.carries(shape.plan.route):
                found, is_hit = shape, True
            else:
                found, executable, is_hit = self._find(miss, vote)
            if isinstance(found, Shape) and executable:
                if shape is None and found.tally is not self._unreported:
                    totals.note_served(found.tally, found.family.quickest_compile_seconds)
                shapes[key] = found
                if not isinstance(served := self._serve(found, executable, miss, is_hit), Fallback):
                    return served
                found = served
        answer = self._exactly(miss, found, was_served=shape is not None)
        shapes[key] = None
        return answer

    def _exactly(self, miss: Miss, why: Shape | Family | Fallback, was_served: bool = False) -> Any:
        start = time.perf_counter()
        by_choice = compiles.exact_by_choice(is_hot=was_served)
        with compiles.unmasked(why) if isinstance(why, Fallback) else by_choice:
            answer = miss.left_to_jax()
        if isinstance(why, _Failure):  # JAX could run it, so the fault is ours
            _log.warning(
                "%s runs exactly, because of a bug in shapebuckets:\n%s", miss.name, why.trace
            )
        if isinstance(why, Family):
            seconds = time.perf_counter() - start
            why.compile_seconds = max(why.compile_seconds, seconds)
            why.quickest_compile_seconds = min(why.quickest_compile_seconds or seconds, seconds)
        return answer

    def _serve(self, shape: Shape, executable: Executable, miss: Miss, is_hit: bool) -> Any:
        """JAX's kind of answer, or the reason why this shape is JAX's own from now on."""
        arguments, route = miss.arguments, shape.plan.route
        is_checked = self._check and not (route.variant.trace and route.variant.trace.has_effects)
        expected = is_checked and miss.left_to_jax([*map(copied, arguments)])[0]
        try:
            with contextlib.ExitStack() as stack:
                if transfers_are_guarded():
                    is_implicit = not all(isinstance(each, jax.Array) for each in arguments)
                    stack.enter_context(own_transfers(is_implicit))
                outputs = shape.run(executable, arguments)
        except WrongGuess as wrong:
            return miss.answered(self._exactly(miss, wrong.fallback)[0])
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            is_shared = processes.of(route.devices)  # the other processes will not run it again
            if not _jax.is_out_of_memory(error) or is_shared or any(map(is_gone, arguments)):
                raise
            route.signature.unmaskable[route.variant, route.bucket] = OUT_OF_MEMORY
            return OUT_OF_MEMORY
        if expected:
            assert_agree(outputs, expected, f"{miss.name} in the bucket {label(route.rungs)}")
        shape.plan.count(shape.tally, is_hit)
        return miss.answered(outputs)

    def _find(
        self, miss: Miss, vote: Vote
    ) -> tuple[Shape | Family | Fallback, Executable | None, bool]:
        """A call's `Shape`, its executable and whether that was ready; or why it is left to JAX."""
        bound_traces(also_the_users=True)
        route = None
        try:
            with own_transfers():
                if fallback := obstacle(miss):
                    return fallback, None, False
                family, route = self._route(miss)
                if not isinstance(route, Route):
                    return route or family, None, False
                if not vote.carries(route):
                    return family, None, False
                tally, is_hit = self._tally(miss), self._cache._get(route.key) is not None
                executable = self._cache._fetch(
                    route.key, lambda: _compile(route, miss, tally), tally, is_exact=False
                )
                plan = Plan(
                    route, executable, miss.arguments, Transfers("jax", tally, lambda: True)
                )
        except (CompileForbiddenError, SizeError, TimeoutError):  # the last two from the vote
            raise
        except CannotMask as error:
            fallback = error.fallback
        except Exception as error:  # the program must go on, whatever is wrong with our code
            reraise_if_from_a_signal(error)
            detail = f"masking it raised {type(error).__name__}"
            fallback = _Failure("error", detail, trace=traceback.format_exc())
            fallback = OUT_OF_MEMORY if _jax.is_out_of_memory(error) else fallback
        else:
            entry = self._cache._entry(route.key)
            return (Shape(plan, entry, family, tally) if entry else family), executable, is_hit
        if isinstance(route, Route):
            reported = Fallback(fallback.reason, fallback.detail, fallback.source)
            route.signature.unmaskable[route.variant, route.bucket] = reported
        return fallback, None, False

    def _route(self, miss: Miss) -> tuple[Family, Route | Fallback | None]:
        parts, donated = _parts(miss), donations(miss)
        given = zip(map(placement, miss.arguments), miss.in_shardings, strict=True)
        placements = tuple(own or wanted for own, wanted in given)
        layouts = own_layouts(miss.arguments, {})
        known_zeros = zeros(miss) if counts_in_floats(miss) else ()
        options = _jax.jit_key(), miss.compiler_options, placements, donated, known_zeros
        key = _Key((parts.skeleton, *options, *layouts.items()))
        with self._lock:
            family = self._families.get(key)
        is_new = family is None
        if family is None:
            sightings = int(was_seen_unrolled(miss.jaxpr))
            family = Family(placements, layouts, donated, known_zeros, self._cache, sightings)
        route = family.route(parts, self._ladders)
        if is_new and _weight(family) <= _MOST_FAMILIES:
            with self._lock:
                self._families.setdefault(key, family)
        return family, route

    def _tally(self, miss: Miss) -> Tally:
        """Jitted functions are counted by name, and JAX's own operations all together."""
        if compiles.is_falling_back():  # the bucketed function counts the call, and its compiles
            return self._unreported
        file = defined_at(_jax.open_jaxpr(miss.jaxpr)[0]).file
        name = EAGER if file and owner_of(file) == BELOW else miss.name
        with self._lock:
            name = name if name in self._tallies or len(self._tallies) < _MOST_NAMES else OTHER
            if name not in self._tallies:
                self._tallies[name] = new_tally(name, self._cache._occupancy)
            return self._tallies[name]


@dataclass(frozen=True)
class _Failure(Fallback):
    """An error in our own work. It is a bug, unless JAX raises an error for the call too."""

    trace: str = ""


class _Key:
    """A skeleton is slow to hash, and a cache does that several times."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


def _weight(family: Family) -> int:
    return 1 + family.nbytes // _BYTES_PER_FAMILY


def _parts(miss: Miss) -> Parts:
    jaxpr = OwnConstants().jaxpr(prepare(_jax.to_base_primitives(miss.placed_jaxpr())))
    return Parts(Trace(jaxpr, jax.tree.structure([0] * len(jaxpr.out_avals))), {}, without_closures)


def _is_as_it_was(shape: Shape, miss: Miss) -> bool:
    """JAX would compile a constant as it is now, but its first call is what counts."""
    route, parts = shape.plan.route, _parts(miss)
    assert route.instance
    now = route.variant.template.arguments(parts)
    shape.may_be_promoted = serves(route.variant, {}, parts) and all(
        map(is_same, now, route.instance.constants)
    )
    return shape.may_be_promoted


def _compile(route: Route, miss: Miss, tally: Tally) -> Executable:
    program, signature = route.variant.program(route.bucket), route.signature
    assert isinstance(program, MaskedProgram)
    leaves = [
        program.padded_type(each).update(weak_type=each.weak_type, sharding=sharding)
        for each, sharding in zip(signature.inputs, signature.formats, strict=True)
    ]
    name = f"{miss.name}[{label(route.rungs)}]" if route.rungs else miss.name
    source = Source(program, signature.subject.function, name, leaves)
    if any(out_shardings := miss.out_shardings):
        source = replace(source, out_shardings=lambda _tree: out_shardings)
    with compiles.on_behalf(route.rungs), compiles.counted(tally, route.rungs):
        return replace(source, compiler_options=dict(miss.compiler_options)).compile(
            signature.donated
        )


dispatching.hide_from_tracebacks(__file__)
