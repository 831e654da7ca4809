"""Watches every XLA compile in the process, and tells ours from the rest."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

import jax.monitoring

from .. import _jax
from .tally import OTHER, Rungs, Tally

_MOST_NAMES = 64

unbucketed: Counter[str] = Counter({OTHER: 0})
"""Compiles that did not come through a bucketed function, by the name that JAX gives them."""
last_unbucketed: float | None = None


class _Thread(threading.local):
    compiling_for: Tally | None = None
    came_from_disk = False


_thread = _Thread()


@contextlib.contextmanager
def counted(tally: Tally, bucket: Rungs | str) -> Iterator[None]:
    outer, _thread.compiling_for = _thread.compiling_for, tally
    start = time.perf_counter()
    try:
        yield
    finally:
        _thread.compiling_for = outer
    tally.compiled(bucket, time.perf_counter() - start)


def _on_event(event: str, **_details: object) -> None:
    if event == _jax.DISK_HIT_EVENT:
        _thread.came_from_disk = True


def _on_duration(event: str, _seconds: float, **details: object) -> None:
    """JAX reports a load from its disk cache as a compile, just after reporting the hit."""
    global last_unbucketed
    if event != _jax.COMPILE_EVENT:
        return
    from_disk, _thread.came_from_disk = _thread.came_from_disk, False
    if _thread.compiling_for is not None:
        _thread.compiling_for.disk_hits += from_disk
    elif not from_disk:
        last_unbucketed = time.time()
        name = str(details.get("fun_name", OTHER))
        unbucketed[name if name in unbucketed or len(unbucketed) < _MOST_NAMES else OTHER] += 1


jax.monitoring.register_event_listener(_on_event)
jax.monitoring.register_event_duration_secs_listener(_on_duration)  # type: ignore[arg-type]
