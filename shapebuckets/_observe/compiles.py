"""Watches every XLA compile in the process, and tells ours from the rest."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import jax.monitoring

from .. import _jax
from .._errors import Fallback
from .._jax.compiling import called_now, operation_name
from .._jax.source import Place, current_line, current_place
from .._sizes.spec import Axes
from . import forbidding, ledger, retracing
from .events import Event, record
from .losses import Losses
from .sightings import (
    EXACT_BY_CHOICE,
    HOT,
    IN_FALLBACK,
    ModeBucket,
    Reason,
    Sighting,
    of_bucketed,
    of_call,
    of_jax,
    with_dimensions,
)
from .tally import EXACT, OTHER, Rungs, Tally, label
from .warm_up import is_warming_up

IN_TRACE = "in-trace"
# JAX does not time a trace under an eager `grad` or `vmap`, so that is estimated.
_SECONDS_PER_TRANSFORMED_EQUATION = 1e-4


@dataclass(eq=False)
class Compile:
    """A compile, or the trace before one, that has begun."""

    function: str
    kind: Literal["trace", "bucketed", "unbucketed"]
    bucket: str | None = None
    place: Place = field(default_factory=Place)
    is_warm_up: bool = field(default_factory=is_warming_up)
    start: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start


_in_progress: set[Compile] = set()


def in_progress() -> list[Compile]:
    """The oldest comes first."""
    return sorted(_in_progress.copy(), key=lambda each: each.start)


class _Thread(threading.local):
    building: Event | None = None
    """The compile of one of our executables that is under way."""
    falling_back: Tally | None = None
    is_tracing = False
    retracing: tuple[Tally, list[str]] | None = None
    reason: Reason = None
    unbucketed: Compile | None = None
    came_from_disk = False
    why_traced: Fallback | None = None
    accounted_seconds = 0.0
    """The time that this thread has spent on what is already in the ledger."""

    def __init__(self) -> None:
        self.preparations: dict[str, tuple[str, float]] = {}
        """The function and the seconds of the latest trace, and of the latest lowering."""


_thread = _Thread()


@contextlib.contextmanager
def _listed(running: Compile) -> Iterator[Compile]:
    _in_progress.add(running)
    try:
        yield running
    finally:
        _in_progress.remove(running)


@contextlib.contextmanager
def _setting(**values: object) -> Iterator[None]:
    outer = {name: getattr(_thread, name) for name in values}
    vars(_thread).update(values)
    try:
        yield
    finally:
        vars(_thread).update(outer)


@contextlib.contextmanager
def tracing(tally: Tally, is_warm: bool, why: Fallback | None = None) -> Iterator[list[str]]:
    """Around a trace of a bucketed function. `why` is given if each size needs such a trace.

    A function's Python may compile by itself, under `jax.ensure_compile_time_eval`.
    In a warm bucket nothing else would reveal such a compile. So it counts as the function's own,
    and the line that caused it is added to the yielded list.
    """
    lines: list[str] = []
    ledger.note_use(tally)
    stopwatch = _Stopwatch()
    with (
        # An error inside a trace would be taken for the function's own, and remembered.
        forbidding.raising_afterwards(),
        _setting(is_tracing=True, retracing=(tally, lines) if is_warm else None),
        _listed(Compile(tally.name, "trace")),
    ):
        yield lines
    ledger.charge(of_bucketed(tally, ""), Losses(traces=1, trace_seconds=stopwatch.stop()), why)


class _Stopwatch:
    """It leaves out the compiles and the traces that are timed while it runs."""

    def __init__(self) -> None:
        self._accounted = _thread.accounted_seconds
        self._start = time.perf_counter() - self._accounted

    @property
    def has_left_out_any(self) -> bool:
        return _thread.accounted_seconds != self._accounted

    def stop(self) -> float:
        seconds = max(time.perf_counter() - _thread.accounted_seconds - self._start, 0)
        _thread.accounted_seconds += seconds
        return seconds


@dataclass
class Traced:
    is_served: bool = False
    """Whether the mode answers the call. If not, JAX's trace is counted with JAX's compile."""


def explain_trace(why: Fallback | None) -> None:
    """Say why the process-wide mode has just let JAX trace, if each size would need a trace."""
    _thread.why_traced = why


@contextlib.contextmanager
def after_a_trace(name: str) -> Iterator[Traced]:
    """Around the process-wide mode's work on a program that JAX has just traced."""
    of, seconds = _thread.preparations.pop(_jax.TRACE_EVENT, ("", 0.0))
    seconds, stopwatch = seconds * (of == name), _Stopwatch()
    yield (traced := Traced())
    why, _thread.why_traced = _thread.why_traced, None
    has_compiled = stopwatch.has_left_out_any or not traced.is_served
    losses = Losses(traces=traced.is_served, trace_seconds=stopwatch.stop())
    sighting, transformed = _called()
    if not traced.is_served:
        _thread.preparations[_jax.TRACE_EVENT] = name, seconds
    elif transformed is None:
        losses.trace_seconds += seconds
    else:
        equations = len(_jax.open_jaxpr(transformed)[0].eqns)
        losses.trace_seconds += _SECONDS_PER_TRANSFORMED_EQUATION * equations
        why = retracing.TRANSFORMED
    ledger.charge(sighting, losses, None if has_compiled else why)


def served_by_the_mode(has_a_ladder: bool = False) -> Sighting:
    """The call that the process-wide mode is serving."""
    return replace(_called()[0], has_a_ladder=has_a_ladder)


def _called() -> tuple[Sighting, _jax.Jaxpr | None]:
    if _thread.falling_back:
        return of_bucketed(_thread.falling_back, IN_FALLBACK), None
    called, transformed = called_now()
    return of_call(called), transformed


@contextlib.contextmanager
def counted(
    tally: Tally,
    bucket: Rungs | str,
    axes: Mapping[int, Axes] | None = None,
    paths: Sequence[str] = (),
) -> Iterator[None]:
    """Around the building of one executable. `axes` and `paths` are those of its signature."""
    ledger.note_use(tally)
    is_on_behalf = isinstance(_thread.reason, ModeBucket)
    sighting = _sighting(tally.name) if is_on_behalf else of_bucketed(tally, label(bucket))
    sighting, stopwatch = with_dimensions(sighting, axes or {}, paths), _Stopwatch()
    forbidding.check(lambda: sighting)
    if is_on_behalf and _thread.falling_back:
        tally, bucket = _thread.falling_back, EXACT
    event = Event("compile", tally, bucket, sighting=sighting)
    with (
        _setting(building=event),
        _listed(Compile(tally.name, "bucketed", label(bucket), sighting.origin.place)) as mine,
    ):
        yield
    event.seconds = mine.seconds
    stopwatch.stop()
    record(event)


def falling_back(tally: Tally) -> contextlib.AbstractContextManager[None]:
    """A bucketed function runs as plain JAX in this block, so what compiles there is its own."""
    return _setting(falling_back=tally)


def is_falling_back() -> bool:
    return _thread.falling_back is not None


def unmasked(fallback: Fallback) -> contextlib.AbstractContextManager[None]:
    """What JAX compiles in this block, in this thread, could not be masked for this reason."""
    return _setting(reason=fallback)


def on_behalf(bucket: Rungs | str) -> contextlib.AbstractContextManager[None]:
    """What compiles in this block serves a bucket of the `jit` call or eager line on the stack."""
    return _setting(reason=ModeBucket(label(bucket)))


def exact_by_choice(is_hot: bool = False) -> contextlib.AbstractContextManager[None]:
    """What JAX compiles in this block is new, or is hot, so the mode does not bucket it."""
    return _setting(reason=HOT if is_hot else EXACT_BY_CHOICE)


def is_building() -> bool:
    """Whether this thread is making one of our executables."""
    return _thread.building is not None


def is_working_for_a_function() -> bool:
    """Whether this thread is tracing or compiling a bucketed function."""
    return _thread.is_tracing or is_building()


def note_disk_hit() -> None:
    """Mark the compile under way as a load from disk, where JAX does not report the load."""
    if _thread.building:
        _thread.building.from_disk = True


def _sighting(name: str) -> Sighting:
    if _thread.falling_back:
        return of_bucketed(_thread.falling_back, IN_FALLBACK)
    return of_jax(name, _thread.reason, _thread.is_tracing)


def _on_start(event: str, _time: float, **details: object) -> None:
    """An error from here reaches the caller before XLA starts, and JAX caches nothing of it."""
    if event == _jax.COMPILE_EVENT and not is_building():
        name = str(details.get("fun_name", OTHER))
        forbidding.check(lambda: _sighting(name))
        if tally := _thread.falling_back:
            _thread.unbucketed = Compile(tally.name, "bucketed", EXACT)
        else:
            operation = operation_name(name.removeprefix("jit(").removesuffix(")"))
            _thread.unbucketed = Compile(operation, "unbucketed", place=current_place())
        _in_progress.add(_thread.unbucketed)


def _on_event(event: str, **_details: object) -> None:
    if event == _jax.DISK_HIT_EVENT:
        _thread.came_from_disk = True


def _on_duration(event: str, seconds: float, **details: object) -> None:
    name = str(details.get("fun_name", OTHER))
    if event in (_jax.TRACE_EVENT, _jax.LOWERING_EVENT):
        _thread.preparations[event] = name, seconds
    elif event == _jax.COMPILE_EVENT:
        _on_compiled(name, seconds)


def _on_compiled(name: str, seconds: float) -> None:
    """JAX reports a load from its disk cache as a compile, just after reporting the hit."""
    _in_progress.discard(_thread.unbucketed)
    from_disk, _thread.came_from_disk = _thread.came_from_disk, False
    steps, _thread.preparations = _thread.preparations, {}
    if _thread.building:
        _thread.building.from_disk |= from_disk
        return
    own = {event: taken for event, (of, taken) in steps.items() if name in (of, f"jit({of})")}
    seconds += sum(own.values())
    _thread.accounted_seconds += seconds
    tally, bucket = _thread.falling_back, EXACT
    if _thread.retracing and not from_disk:
        (tally, lines), bucket = _thread.retracing, IN_TRACE
        lines.append(current_line())
    record(
        Event(
            "compile",
            tally,
            bucket,
            sighting=replace(_sighting(name), trace_seconds=own.get(_jax.TRACE_EVENT, 0.0)),
            name=name,
            seconds=seconds,
            from_disk=from_disk,
        )
    )


jax.monitoring.register_event_listener(_on_event)
jax.monitoring.register_scalar_listener(_on_start)  # type: ignore[arg-type]
jax.monitoring.register_event_duration_secs_listener(_on_duration)  # type: ignore[arg-type]
