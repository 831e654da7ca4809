"""Decides when the mode traces a parallel scan as one equation, in place of JAX's unrolled tree.

Such traces are cleared from JAX's caches when the mode is uninstalled.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax

from ... import _jax
from ..._engine import processes
from ..._jax.scans import as_usual
from ..._program.jaxprs import nested
from ..._program.scans.primitives import SCAN_PRIMITIVES
from ..._program.scans.staging import SCANS


class Scans:
    """A program whose scans all have one length is left to JAX's own traces, and pays nothing."""

    def __init__(self, is_on: Callable[[], object], is_served: Callable[[], bool | None]) -> None:
        """`is_served` says whether a server's model has lengths that vary. It is None elsewhere."""
        self._is_on, self._is_served = is_on, is_served
        self._first_length: int | None = None
        self._have_varied = False
        """True once scan lengths have varied. From then on JAX's caches may hold our equations."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with SCANS.in_any_thread(self._takes):
            yield
        if self._have_varied:
            jax.clear_caches()
        self._first_length, self._have_varied = None, False

    def paused(self) -> contextlib.AbstractContextManager[object]:
        return as_usual() if self._have_varied else contextlib.nullcontext()

    def _takes(self, length: object) -> bool:
        if type(length) is not int or not self._is_on():  # `jax.export` has symbols of its own
            return False
        if (varies := self._is_served()) is not None:  # its traces must not depend on other models
            return varies
        self._first_length = self._first_length or length
        # Several processes must trace a shared call alike, whatever each has traced alone.
        self._have_varied |= length != self._first_length or processes.are_several()
        return self._have_varied


def has_staged_scan(jaxpr: _jax.Jaxpr) -> bool:
    """Whether the jaxpr has one of our scan equations, so JAX has already traced another length."""
    return any(each.primitive in SCAN_PRIMITIVES for inner in nested(jaxpr) for each in inner.eqns)
