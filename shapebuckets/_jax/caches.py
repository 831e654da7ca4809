"""Keeps JAX's caches and ours in step."""

import functools
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import jax
from jax._src import ad_checkpoint, pjit, util, xla_bridge
from jax._src.interpreters import mlir, partial_eval

from . import versions

_TRACES_BETWEEN_SWEEPS = 1024
_MOST_TRACES_OF_A_FUNCTION = 64
# A trace leaves an entry for each of JAX's functions that it calls at a new shape.
_EQUATIONS_PER_ENTRY, _MOST_ENTRIES = 8, 64

_traces_since_sweep = 0


def bound_traces(equations: int, also_the_users: bool = False) -> None:
    """JAX keeps a trace of each jitted function, such as `jnp.sum`, at each shape, for ever.

    Beside an executable that is little, but we trace sizes that we never compile. A trace that is
    dropped is made again when it is needed. For a function of the user's, that runs their Python.
    A function with few traces keeps them, since an eager loop compiles anew for a new trace.

    Call it after each trace. Entries are estimated from its `equations`, and not counted, since a
    warm disk cache would change the count, and with it how often the user's Python runs.
    """
    global _traces_since_sweep
    _traces_since_sweep += min(1 + equations // _EQUATIONS_PER_ENTRY, _MOST_ENTRIES)
    if not versions.BOUNDED_TRACES.is_on() or _traces_since_sweep < _TRACES_BETWEEN_SWEEPS:
        return
    _traces_since_sweep = 0
    traces: Any = partial_eval.trace_to_jaxpr
    for function, count in _traced_functions():
        if count > _MOST_TRACES_OF_A_FUNCTION and (also_the_users or _is_jaxs(function)):
            traces.evict_weakref(function)
    forget_input_types()


def users_functions_traced(more_than: int) -> list[Any]:
    """Those that JAX has more traces of than this, in the form that `forget_traces` takes."""
    if not (versions.BOUNDED_TRACES.is_on() and versions.SHORTCUTS.is_on()):
        return []
    return [x for x, count in _traced_functions() if count > more_than and _runs_the_users_code(x)]


def forget_traces(function: Any) -> None:
    """JAX will run the function's Python again, at each size that it has no executable for."""
    caches: Any = (
        partial_eval.trace_to_jaxpr,
        pjit._infer_params_cached,
        ad_checkpoint._trace_to_jaxpr,
    )
    for cache in caches:
        cache.evict_weakref(function)


def _traced_functions() -> list[tuple[Any, int]]:
    """Each function that JAX has traces of, and how many."""
    traces: Any = partial_eval.trace_to_jaxpr
    functions = [each for key in traces.cache_keys() if (each := key[0]()) is not None]
    counts = Counter(map(id, functions))
    return [*{id(each): (each, counts[id(each)]) for each in functions}.values()]


def _is_jaxs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("jax.")


def _runs_the_users_code(function: Any) -> bool:
    """It may be JAX's wrapper of the user's function, such as the body that `fori_loop` scans."""
    reached, seen = [function], set()
    for each in reached:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if type(each) is weakref.ref:
            reached.append(each())
        elif isinstance(each, functools.partial):
            reached += each.func, *each.args, *each.keywords.values()
        elif callable(each) and not _is_jaxs(each):
            return True
        elif type(each) is FunctionType:
            reached += gc.get_referents(*each.__closure__ or ())
    return False


def forget_input_types() -> None:
    """JAX 0.10 also records each input type. Most records are empty, and then need not be there."""
    seen: Any = getattr(pjit, "_seen_qdds", None)
    # Copies are made in one step each, since other threads may be tracing.
    for by_types in filter(None, [*seen.data.values()] if seen else ()):
        for types, records in by_types.copy().items():
            if records in ([], [[]]):
                by_types.pop(types, None)


class Toolchain:
    """What an executable depends on, beyond the keys of JAX's caches.

    People call `jax.clear_caches()` after they change one of these: a backend, a lowering rule or a
    setting. More often they call it only to free memory, and then our buckets are still right.
    """

    def __init__(self) -> None:
        self._parts: dict[Hashable, Any] = {}
        self._may_differ = False

    def note(self) -> None:
        """Call it at each compile."""
        now = _toolchain()
        changed = (part != now.get(name) for name, part in self._parts.items())
        self._may_differ = self._may_differ or any(changed) or bool(versions.LOWERINGS.lacks)
        self._parts = now

    def has_changed(self) -> bool:
        """Whether anything has changed since the last time that this was asked."""
        self.note()
        has_changed, self._may_differ = self._may_differ, False
        return has_changed


def _toolchain() -> dict[Hashable, Any]:
    settings = jax.config.values.items()  # we ourselves set the transfer guards as we compile
    parts: dict[Any, Any] = {name: value for name, value in settings if "_guard" not in name}
    parts |= xla_bridge._backends
    if not versions.LOWERINGS.lacks:
        tables = {"": mlir._lowerings, **mlir._platform_specific_lowerings}
        parts |= {(name, key): rule for name, each in tables.items() for key, rule in each.items()}
    return parts


class OnClear:
    """Calls a function at each `jax.clear_caches()`, for as long as this object lives."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self.cache_clear = clear
        util.register_cache(self, "shapebuckets")

    def cache_info(self) -> None:
        """JAX asks each of its caches for this, when it reports on them."""
