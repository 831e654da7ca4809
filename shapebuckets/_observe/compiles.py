"""Watches every XLA compile in the process, and tells ours from the rest."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import jax.monitoring

from .. import _jax
from .._jax.source import current_line
from .tally import OTHER, Rungs, Tally, label

_MOST_NAMES = 64
IN_TRACE = "in-trace"

unbucketed: Counter[str] = Counter({OTHER: 0})
"""Compiles that did not come through a bucketed function, by the name that JAX gives them."""
last_unbucketed: dict[str, float] = {}
"""When each of those last ended."""


@dataclass(eq=False)
class Compile:
    """A compile, or the trace before one, that has begun."""

    function: str
    kind: Literal["trace", "bucketed", "unbucketed"]
    bucket: str | None = None
    start: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start


_in_progress: set[Compile] = set()


def in_progress() -> list[Compile]:
    """The oldest comes first."""
    return sorted(_in_progress.copy(), key=lambda each: each.start)


class _Thread(threading.local):
    compiling_for: Tally | None = None
    retracing: tuple[Tally, list[str]] | None = None
    unbucketed: Compile | None = None
    came_from_disk = False


_thread = _Thread()


@contextlib.contextmanager
def _listed(running: Compile) -> Iterator[Compile]:
    _in_progress.add(running)
    try:
        yield running
    finally:
        _in_progress.remove(running)


@contextlib.contextmanager
def tracing(tally: Tally, is_warm: bool) -> Iterator[list[str]]:
    """A function's Python may compile by itself, under `jax.ensure_compile_time_eval`.

    In a warm bucket nothing else would show that, so it counts as the function's compile, and the
    line that caused it goes in the list.
    """
    lines: list[str] = []
    outer, _thread.retracing = _thread.retracing, (tally, lines) if is_warm else None
    try:
        with _listed(Compile(tally.name, "trace")):
            yield lines
    finally:
        _thread.retracing = outer


@contextlib.contextmanager
def counted(tally: Tally, bucket: Rungs | str) -> Iterator[None]:
    outer, _thread.compiling_for = _thread.compiling_for, tally
    try:
        with _listed(Compile(tally.name, "bucketed", label(bucket))) as mine:
            yield
    finally:
        _thread.compiling_for = outer
    tally.compiled(bucket, mine.seconds)


def note_disk_hit() -> None:
    """For a load that JAX does not report."""
    if _thread.compiling_for is not None:
        _thread.compiling_for.disk_hits += 1


def _on_start(event: str, _time: float, **details: object) -> None:
    if event == _jax.COMPILE_EVENT and _thread.compiling_for is None:
        _thread.unbucketed = Compile(str(details.get("fun_name", OTHER)), "unbucketed")
        _in_progress.add(_thread.unbucketed)


def _on_event(event: str, **_details: object) -> None:
    if event == _jax.DISK_HIT_EVENT:
        _thread.came_from_disk = True


def _on_duration(event: str, seconds: float, **details: object) -> None:
    """JAX reports a load from its disk cache as a compile, just after reporting the hit."""
    if event != _jax.COMPILE_EVENT:
        return
    _in_progress.discard(_thread.unbucketed)
    from_disk, _thread.came_from_disk = _thread.came_from_disk, False
    if _thread.compiling_for is not None:
        _thread.compiling_for.disk_hits += from_disk
    elif _thread.retracing and not from_disk:
        tally, lines = _thread.retracing
        tally.compiled(IN_TRACE, seconds)
        lines.append(current_line())
    elif not from_disk:
        name = str(details.get("fun_name", OTHER))
        name = name if name in unbucketed or len(unbucketed) < _MOST_NAMES else OTHER
        unbucketed[name] += 1
        last_unbucketed[name] = time.time()


jax.monitoring.register_event_listener(_on_event)
jax.monitoring.register_scalar_listener(_on_start)  # type: ignore[arg-type]
jax.monitoring.register_event_duration_secs_listener(_on_duration)  # type: ignore[arg-type]
