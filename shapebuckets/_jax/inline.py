"""Makes an executable run in the thread that calls it.

On a CPU, XLA hands any program of over 1,000 operations to another thread. Waking that thread, and
being woken by it, can take several times as long as the program. XLA never hands over an
executable that holds a host callback, so this gives it one that is never called.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from . import patches, versions

_is_wanted = contextvars.ContextVar("inline", default=False)


@contextlib.contextmanager
def running_inline() -> Iterator[None]:
    """It applies to what this thread compiles, or loads from JAX's cache, for one CPU device."""
    _install()
    token = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(token)


@functools.cache
def _install() -> None:
    if versions.INLINE.is_on():
        patches.divert(versions.COMPILE, _compile, lambda *_: _is_wanted.get())
        patches.divert(versions.LOAD, _load, lambda *_: _is_wanted.get())


def _compile(
    original: patches.Original,
    backend: Any,
    module: Any,
    devices: Any,
    options: Any,
    given: Any,
    *others: Any,
    **named: Any,
) -> Any:
    callbacks = given or _callbacks(backend, devices)
    return original(backend, module, devices, options, callbacks, *others, **named)


def _load(
    original: patches.Original, key: str, options: Any, backend: Any, *others: Any, **named: Any
) -> Any:
    return original(key, options, _Loader(backend), *others, **named)


class _Loader:
    """Stands in for a backend, since JAX 0.10 loads no executable with callbacks."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def deserialize_executable(
        self, data: bytes, devices: Any, options: Any, given: Any = ()
    ) -> Any:
        callbacks = given or _callbacks(self._backend, devices)
        return self._backend.deserialize_executable(data, devices, options, callbacks)


def _callbacks(backend: Any, devices: Any) -> list[Callable[[], None]]:
    return [lambda: None] if backend.platform == "cpu" and len(devices) == 1 else []
