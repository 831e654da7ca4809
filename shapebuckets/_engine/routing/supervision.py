"""Lets a host, such as a server, watch and restrict the bucketed calls of code that it runs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Supervisor:
    """Sees each bucketed call that is made while it is `watching`."""

    before_call: Callable[[Any, tuple[Any, ...], Mapping[str, Any]], None]
    """Gets the function and its arguments; for `map`, some are `Each`. It may raise."""
    max_batch: int
    forbids_compiles: bool = False
    forbids_fallbacks: bool = False
    wants_numpy: bool = False
    """Whether results that would be JAX arrays are NumPy ones, as they go straight to a client."""
    admit: Callable[[Mapping[str, int]], None] = lambda _sizes: None
    """Gets the sizes of each call or example before it is traced or run. It may raise."""
    delegate: Callable[[Any, tuple[Any, ...], Mapping[str, Any], int | None], Any] | None = None
    """Makes each call in place of its caller, so that a host can batch the calls of many callers.

    It gets the arguments of `before_call`, and then the `max_batch` of a `map` or else None.
    """

    default: ClassVar["Supervisor | None"] = None
    """The supervisor of threads that have no other. It must have a `delegate`."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Supervisor | None]
_current = contextvars.ContextVar("supervisor", default=None)
current_supervisor = _current.get
