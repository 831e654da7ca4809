"""Turns the process-wide mode on and off."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax

from ..._engine.compiling.cache import Cache
from ..._jax import dispatching, entering, gathering
from ..._observe import compiles
from ..._sizes.ladders import Ladders, OneLadder
from .mode import Mode
from .scans import Scans
from .served import ServedMode

# A program has hundreds of eager operations, which must not push a bucketed function's buckets out.
_DEFAULT_CACHE_SIZE = 1024


class _Thread(threading.local):
    is_paused = False
    is_falling_back = False


_thread, _lock = _Thread(), threading.RLock()
_installed: Mode | None = None
_patch = contextlib.ExitStack()
_serving: list[ServedMode] = []
"""The mode of each run of a server's model that is under way."""
_served: contextvars.ContextVar[ServedMode | None] = contextvars.ContextVar("served", default=None)


def install(
    buckets: OneLadder | None = None, cache: Cache | None = None, *, check: bool = False
) -> contextlib.AbstractContextManager[object]:
    """Bucket every `jit` call and eager operation in the process, with no decorator.

        sb.install()

        with sb.install():  # or only for a while
            model.fit(batches)

    Args:
        buckets: The ladder of every length that varies. A longer length is compiled exactly. By
            default, each program gets the rungs that suit its cost.
        cache: The `Cache` for its executables. By default it has one of its own.
        check: Also run each bucketed call exactly, and raise `AssertionError` on a difference.
    """
    dispatching.require_a_known_jax()
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be an sb.Cache, not {cache!r}")
    cache = Cache(_DEFAULT_CACHE_SIZE) if cache is None else cache
    ladders = None if buckets is None else Ladders(buckets, ())
    undo = contextlib.ExitStack()
    undo.callback(_use, _use(Mode(ladders, cache, check)))
    return undo


def uninstall() -> None:
    """Leave JAX as it was before `install`, and free the mode's executables."""
    _use(None)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Plain JAX, in this thread. Bucketed functions work as ever."""
    with _StandingAside(), _SCANS.paused():
        yield


class _StandingAside:
    """Every call that the mode serves enters one, and a class is quicker than a generator."""

    def __enter__(self) -> None:
        self._outer, _thread.is_paused = _thread.is_paused, True

    def __exit__(self, *_error: object) -> None:
        _thread.is_paused = self._outer


def is_on() -> bool:
    return _current() is not None


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """Turn the mode on in this thread, for a bucketed function that falls back to eager code."""
    outer, _thread.is_falling_back = _thread.is_falling_back, True
    try:
        with _intercepting() if _fallbacks_mode() else contextlib.nullcontext():
            yield
    finally:
        _thread.is_falling_back = outer


def mode_for_a_server(longest: int) -> ServedMode:
    """It keeps the ladder of a mode that the model's own code has installed."""
    return ServedMode(_installed.ladders if _installed else None, longest)


@contextlib.contextmanager
def serving(mode: ServedMode) -> Iterator[None]:
    """Put the code in this block under a server's mode, in place of any that is installed."""
    if _fallbacks_mode() is None:  # on an unknown JAX, all that can be done is to refuse
        with jax.no_tracing(mode.refuses_compiles):
            yield
        return
    with _lock:
        if not (_installed or _serving):
            _intercept()
        _serving.append(mode)
    token = _served.set(mode)
    try:
        yield
    finally:
        _served.reset(token)
        with _lock:
            _serving.remove(mode)
            if not (_installed or _serving):
                _patch.close()


def load_ipython_extension(_shell: object) -> None:
    """`%load_ext shapebuckets`."""
    install()


def unload_ipython_extension(_shell: object) -> None:
    uninstall()


def _use(mode: Mode | None) -> Mode | None:
    """Install `mode`, and return the mode that was installed before."""
    global _installed
    with _lock:
        before, _installed = _installed, mode
        _patch.close()
        if mode or _serving:
            _intercept()
    return before


def _intercept() -> None:
    _patch.enter_context(_intercepting())
    _patch.enter_context(_SCANS.installed())


@functools.cache
def _fallbacks_mode() -> Mode | None:
    """The mode for eager fallbacks. None on an unknown JAX, where they run as plain eager code."""
    try:
        dispatching.require_a_known_jax()
    except ImportError:
        return None
    return Mode(None, Cache(_DEFAULT_CACHE_SIZE))


def _current() -> Mode | None:
    if _thread.is_paused:
        return None
    if _serving and (mode := _servers_mode()):
        return mode
    return _installed or (_fallbacks_mode() if _thread.is_falling_back else None)


def _servers_mode() -> ServedMode | None:
    """What a bucketed function does is its own affair, since the server limits that itself."""
    if _thread.is_falling_back or compiles.is_working_for_a_function():
        return None
    return _served.get() or next((x for x in _serving.copy() if x.claims_this_thread()), None)


def _served_lengths_vary() -> bool | None:
    mode = _servers_mode() if _serving else None
    return mode.is_bucketing if mode else None


def _answer(miss: dispatching.Miss) -> Any:
    mode = _current()  # another thread may have uninstalled it just now
    return mode.answer(miss, _StandingAside) if mode else miss.left_to_jax()


def _enter(entry: entering.Entry) -> Any:
    mode = _current()
    return mode.enter(entry, _StandingAside) if mode else entry.trace()


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    with _MISSES.installed(), _ENTRIES.installed(), _GATHERS.installed():
        yield


_MISSES = dispatching.intercepting(_answer, _current)
_ENTRIES = entering.intercepting(_enter, _current, _MISSES)
_GATHERS = gathering.intercepting(_current)
_SCANS = Scans(_current, _served_lengths_vary)
dispatching.hide_from_tracebacks(__file__)
