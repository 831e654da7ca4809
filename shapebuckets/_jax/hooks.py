"""What it takes to reach into JAX for sizes that depend on data."""

import contextlib
import functools
import pkgutil
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.extend.core as jex
from jax._src import effects

Hook = Callable[..., Any]
"""Takes the function that it stands in for, and then that function's arguments."""

# These private functions are hooked if they are there. Only their own idioms need them.
DIMENSION = "jax._src.core:_canonicalize_dimension"
CONCRETE = "jax._src.core:concrete_or_error"
GET = "jax._src.numpy.indexing:rewriting_take"
UPDATE = "jax._src.ops.scatter:_scatter_update"

# Part of the key of each of JAX's trace caches. JAX asks that it be made at import.
_cache_key = jax.make_user_context()


class Hooks:
    """Diverts JAX's functions while any thread is inside `installed`, and restores them after.

    A function's code is swapped, and not its name, so it makes no difference how it was imported.
    """

    def __init__(self, hooks: Mapping[str, Hook], is_wanted: Callable[[], object]) -> None:
        self._hooks = hooks
        self._is_wanted = is_wanted
        self._lock = threading.Lock()
        self._users = 0
        self._swapped: list[tuple[types.FunctionType, types.CodeType]] = []

    @property
    def missing(self) -> list[str]:
        """The functions that this version of JAX has moved or changed past recognition."""
        return [name for name in self._hooks if _plain_function(name) is None]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for name, hook in self._hooks.items() if self._users == 1 else ():
                if function := _plain_function(name):
                    self._swapped.append((function, function.__code__))
                    function.__code__ = self._diversion(function, hook)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._swapped and not self._users:
                    function, code = self._swapped.pop()
                    function.__code__ = code

    def _diversion(self, function: types.FunctionType, hook: Hook) -> types.CodeType:
        original = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        hooked = functools.partial(hook, original)

        def choose() -> Callable[..., Any]:
            return hooked if self._is_wanted() else original

        # The code runs in JAX's module and can have no closure, so `choose` goes in as a constant.
        code = _diverted.__code__
        return code.replace(co_consts=tuple(choose if c is ... else c for c in code.co_consts))


def _diverted(*args: Any, **kwargs: Any) -> Any:
    choose: Any = ...
    return choose()(*args, **kwargs)


def _plain_function(name: str) -> types.FunctionType | None:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None
    is_plain = isinstance(function, types.FunctionType) and not function.__closure__
    return function if is_plain else None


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
