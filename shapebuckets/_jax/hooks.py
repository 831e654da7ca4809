"""Patches that last for one trace, and what else such a trace needs of JAX."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.extend.core as jex
from jax._src import core, effects

from . import patches, versions

_OURS = "shapebuckets."

# Part of the key of each of JAX's trace caches. JAX asks that it be made at import.
_cache_key = jax.make_user_context()


class Hooks:
    """Diverts JAX's helpers while any thread is inside `installed`, and restores them after.

    A thread in which `is_wanted()` is false goes straight on to JAX's own helper.
    """

    def __init__(self, hooks: Mapping[str, patches.Patch], is_wanted: Callable[[], object]) -> None:
        self.hooks = hooks
        self._is_wanted = is_wanted
        self._lock = threading.Lock()
        self._users = 0
        self._undo: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.retain()
        try:
            yield
        finally:
            self.release()

    def retain(self) -> None:
        with self._lock:
            self._users += 1
            for name, hook in self.hooks.items() if self._users == 1 else ():
                if versions.can_divert(name):
                    self._undo.append(patches.divert(name, hook, lambda *_: self._is_wanted()))

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                self._undo.pop()()


class Caller:
    """The function that called a hooked helper, and its variables, as `caller["size"]`.

    A helper is given only the value that JAX wants. What bounds that value is in its caller.
    """

    def __init__(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and (
            frame.f_globals is vars(core) or frame.f_globals.get("__name__", "").startswith(_OURS)
        ):
            frame = frame.f_back
        self._frame = frame
        self._module = frame.f_globals.get("__name__", "")
        self.name = frame.f_code.co_name if self._module.startswith("jax.") else ""
        """Empty if the function is not JAX's."""

    def __getitem__(self, variable: str) -> Any:
        if variable not in self._frame.f_locals:
            name = f"the variable {variable} of {self._module}.{self.name}"
            raise versions.missing(name, f"this use of `{self.name}` cannot be traced")
        return self._frame.f_locals[variable]


def fresh_trace_caches() -> contextlib.AbstractContextManager[Any]:
    """JAX reuses no earlier trace in this context, and no trace from it afterwards."""
    return _cache_key(object())  # type: ignore[no-any-return]


def lasting_effect() -> jex.Effect:
    """An effect that is allowed anywhere, and only stops JAX from dropping its equation."""

    class Lasting(jex.Effect):
        pass

    for allowed in (
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.lowerable_effects,
        effects.partial_eval_kept_effects,
        effects.remat_allowed_effects,
    ):
        allowed.add_type(Lasting)
    return Lasting()


@contextlib.contextmanager
def where_made(*values: Any) -> Iterator[object]:
    """Go back to the trace that made these tracers, if one did, as from a loop's body to outside.

    It yields whichever trace is then current.
    """
    traces = {id(x._trace): x._trace for x in values if isinstance(x, jax.core.Tracer)}
    trace = traces.popitem()[1] if len(traces) == 1 else jex.find_top_trace(())
    with jex.set_current_trace(trace):
        yield trace
