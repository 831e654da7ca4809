"""Keeps JAX's caches and ours in step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from jax._src import pjit, util
from jax._src.interpreters import partial_eval

from . import versions

_TRACES_BETWEEN_SWEEPS = 1024
_MOST_TRACES_OF_A_FUNCTION = 64

_traces_after_sweep = 0


def bound_traces(also_the_users: bool = False) -> None:
    """JAX keeps a trace of each jitted function, such as `jnp.sum`, at each shape, for ever.

    Beside an executable that is little, but we trace sizes that we never compile. A trace that is
    dropped is made again when it is needed. For a function of the user's, that runs their Python.
    """
    global _traces_after_sweep
    if not versions.BOUNDED_TRACES.is_on():
        return
    traces: Any = partial_eval.trace_to_jaxpr
    count = traces.cache_info().currsize
    _traces_after_sweep = min(_traces_after_sweep, count)
    if count < _traces_after_sweep + _TRACES_BETWEEN_SWEEPS:
        return
    functions = [each for key in traces.cache_keys() if (each := key[0]()) is not None]
    counts = Counter(map(id, functions))
    for function in {id(each): each for each in functions}.values():
        is_jaxs = str(getattr(function, "__module__", "")).startswith("jax.")
        if is_jaxs or (also_the_users and counts[id(function)] > _MOST_TRACES_OF_A_FUNCTION):
            traces.evict_weakref(function)
    _traces_after_sweep = traces.cache_info().currsize
    forget_input_types()


def forget_input_types() -> None:
    """JAX 0.10 also records each input type. Most records are empty, and then need not be there."""
    seen: Any = getattr(pjit, "_seen_qdds", None)
    # Copies are made in one step each, since other threads may be tracing.
    for by_types in filter(None, [*seen.data.values()] if seen else ()):
        for types, records in by_types.copy().items():
            if records in ([], [[]]):
                by_types.pop(types, None)


class OnClear:
    """Calls a function at each `jax.clear_caches()`, for as long as this object lives."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self.cache_clear = clear
        util.register_cache(self, "shapebuckets")

    def cache_info(self) -> None:
        """JAX asks each of its caches for this, when it reports on them."""
