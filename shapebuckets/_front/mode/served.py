"""`ServedMode`: the process-wide mode of one model in a server, which compiles only beforehand.

    at first            every call is left to JAX, and a model whose shapes are fixed stays so
    `start_bucketing`   the server has found a length that varies, and runs the model at many sizes
    `settle`            what still has no bucket goes to JAX's own cache, where it is quickest
    `finish`            from now on a call that needs a compile raises

The engine's part is a `Preparation`: tight buckets, no hot shapes, and no learning once it is over.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import _jax
from ..._engine.arguments.commitments import Commitments
from ..._engine.arguments.leaves import placement
from ..._engine.compiling.cache import Cache
from ..._engine.pieces import Pieces
from ..._engine.routing.family import EXACT_CALLS
from ..._engine.traced import Exactly, Planned
from ..._engine.tuning.tiers import Preparation
from ..._errors import (
    CompileForbiddenError,
    Fallback,
    SizeError,
    StateChangedError,
    StrayCompileError,
)
from ..._jax import dispatching
from ..._jax.caches import forget_traces, users_functions_traced
from ..._jax.dispatching import Miss
from ..._jax.entering import Entry, Traced
from ..._jax.source import current_line
from ..._observe import compiles
from ..._observe.events import Event, record
from ..._observe.forbidding import forbidden
from ..._program.jaxprs import parameter_leaves
from ..._sizes.ladders import Ladders
from .empty_arrays import can_leave_out_empty_arrays, has_an_empty_array, without_empty_arrays
from .mode import EAGER, Mode, Paused

# Nothing may be evicted, since it could not be compiled again. The warm-up bounds what is held.
_CACHE_SIZE = 2**16
_MOST_CAUSES = 3


class Need(NamedTuple):
    """A call that no bucket served."""

    line: str
    """The file, line and code that made the call."""
    name: str
    fallback: Fallback | None


class ServedMode(Mode):
    def __init__(self, ladders: Ladders | None, longest: int) -> None:
        """`longest` is the greatest size that a request may have."""
        self._preparation = Preparation(longest)
        super().__init__(ladders, Cache(_CACHE_SIZE), preparation=self._preparation)
        self.is_bucketing = False
        self.needs: list[Need] = []
        """What has run exactly in the warm-up, or was refused there. The server empties it."""
        self._is_settled = self._is_finished = False
        self._lines: set[str] = set()
        """Where the warm-up has called JAX."""
        self._lines_of_other_threads: set[str] = set()
        self._facts: dict[str, set[tuple[str, Any]]] = {}
        """For each function's name, the `_facts` of all its calls in the warm-up."""
        self._varying: set[str] = set()
        """The names of the user's functions, and of the eager control flow, that have a bucket."""
        self._traced: list[Any] = []
        """The user's functions that the warm-up traced at many sizes."""
        self._commitments = Commitments()

    @property
    def has_met_jax(self) -> bool:
        """Whether the model has used JAX outside its bucketed functions."""
        return bool(self._lines)

    @property
    def refuses_compiles(self) -> bool:
        return self._preparation.is_over

    @property
    def executables(self) -> int:
        return len(self._cache)

    def start_bucketing(self) -> None:
        self.is_bucketing = True

    def settle(self) -> None:
        """Let exact executables go to JAX's cache. Sooner, they would have hidden their shapes."""
        self._is_settled = True
        self._programs.forget_exact_calls()
        self._known.clear()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """In this block, refuse what a ready server would."""
        self._preparation.is_over = True
        try:
            yield
        finally:
            self._preparation.is_over = False

    def finish(self, may_compile: bool) -> None:
        """Plain JAX would read Python's state anew at each request's size, so those become new."""
        if self.is_bucketing:
            self._traced = users_functions_traced(more_than=EXACT_CALLS)
            self._forget_sizes()
        self._is_finished, self._preparation.is_over = True, not may_compile

    def claims_this_thread(self) -> bool:
        """Whether a thread that has no mode, such as a pool's, is doing this model's work."""
        if not self._is_finished:
            self._lines_of_other_threads.add(current_line())
        return bool(self._lines_of_other_threads) and current_line() in self._lines_of_other_threads

    def enter(self, entry: Entry, paused: Paused) -> Traced | tuple[list[Any], Any]:
        entry.replace_arguments(functools.partial(self._as_in_the_warm_up, entry))
        if not self._is_finished:
            self._lines.add(current_line())
        if not self.is_bucketing:
            return entry.trace()
        try:
            return super().enter(entry, paused)
        except SizeError:
            self._note(_name(entry))
            raise

    def answer(self, miss: Miss, paused: Paused) -> Any:
        if vars(self._thread).pop("has_copies", False) or not self._is_settled:
            miss = _kept_from_jaxs_cache(miss)
        if not self._is_finished:
            self._lines.add(current_line())
            self._facts.setdefault(miss.name, set()).update(_facts(miss))
        if not self.refuses_compiles:
            return self._answer(miss, paused)
        try:
            with forbidden(all_threads=False):
                return self._answer(miss, paused)
        except SizeError:
            self._note(miss.name)
            raise
        except CompileForbiddenError:
            if has_an_empty_array(miss):
                raise CompileForbiddenError(f"{miss.name} is given an empty array") from None
            self._note(miss.name)
            if current_line() not in self._lines:
                raise StrayCompileError(self._what_changed(miss)) from None
            # The warm-up has covered this line's sizes, so something else must have changed.
            if self._is_finished:  # or the refused trace would stand for its size from now on
                self._forget_sizes()
            raise StateChangedError(self._what_changed(miss)) from None

    def _answer(self, miss: Miss, paused: Paused) -> Any:
        if not self.is_bucketing:
            with paused(), compiles.exact_by_choice():
                return miss.left_to_jax()
        if not can_leave_out_empty_arrays(miss):
            return super().answer(miss, paused)
        before = len(self.needs)
        try:
            return miss.answered(without_empty_arrays(miss))
        finally:
            del self.needs[before:]  # a size of 0 that cannot be covered does not stop the start

    def _plan(self, miss: Miss, *rest: Any) -> Planned | Pieces | Exactly | Fallback:
        found = super()._plan(miss, *rest)
        if isinstance(found, Exactly | Fallback) and not has_an_empty_array(miss):
            self._note(miss.name, found if isinstance(found, Fallback) else None)
        # In JAX's cache, a size of such a function would keep the state that the warm-up left.
        if self._is_settled and miss.name in self._varying and not self.refuses_compiles:
            for _ in range(EXACT_CALLS):
                found = super()._plan(miss, *rest) if isinstance(found, Exactly) else found
        if isinstance(found, Planned):
            owner = found.warm.owner
            owner.tally.is_automatic = True
            if owner.tally.given_name != EAGER or _is_control_flow(miss):
                self._varying.add(miss.name)
            record(Event("trace", owner.tally))
        return found

    def _forget_sizes(self) -> None:
        self._shortcuts.forget_calls()
        for function in self._traced:
            forget_traces(function)

    def _what_changed(self, miss: Miss) -> str:
        known = self._facts.get(miss.name)
        if known is None:
            return f"{miss.name} did not run in the warm-up"
        news = [f"{what} is {value}" for what, value in _facts(miss) if (what, value) not in known]
        causes = "; ".join(news[:_MOST_CAUSES]) or "its program or a fixed length has changed"
        return f"{miss.name} needs a compile, since unlike in the warm-up, {causes}"

    def _note(self, name: str, fallback: Fallback | None = None) -> None:
        if not self._is_finished:
            self.needs.append(Need(current_line(), name, fallback))

    def _as_in_the_warm_up(self, entry: Entry, arguments: Any) -> Any:
        if not (self._is_finished and self.refuses_compiles):
            self._commitments.note(_name(entry), arguments)
            return arguments
        replaced = self._commitments.as_in_the_warm_up(_name(entry), arguments)
        self._thread.has_copies = replaced is not arguments
        return replaced


def _name(entry: Entry) -> str:
    return str(entry.primitive or getattr(entry.function, "__name__", ""))


def _is_control_flow(miss: Miss) -> bool:
    """Whether it is an eager operation such as `scan`, whose body is a function of the user's."""
    own = (each for each in miss.jaxpr.eqns if each.primitive.name == miss.name)
    return any(_jax.is_jaxpr(x) for each in own for x in parameter_leaves(each.params))


def _facts(miss: Miss) -> Iterator[tuple[str, Any]]:
    """What an executable depends on, besides its program and its lengths."""
    for name, value in _jax.named_settings(_jax.jit_key()).items():
        yield f"the setting {name}", value
    for i, (aval, argument) in enumerate(zip(miss.jaxpr.in_avals, miss.arguments, strict=True), 1):
        yield f"the dtype of input {i}", getattr(aval, "dtype", None)
        yield f"the number of axes of input {i}", getattr(aval, "ndim", None)
        yield f"the placement of input {i}", placement(argument) or "uncommitted"


def _kept_from_jaxs_cache(miss: Miss) -> Miss:
    def exactly(*arguments: Any, **_params: Any) -> Any:
        return miss.answered(miss.left_to_jax(arguments)[0])

    return dataclasses.replace(miss, _original=exactly)


dispatching.hide_from_tracebacks(__file__)
