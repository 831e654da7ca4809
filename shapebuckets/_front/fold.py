"""`sb.fold`: a loop over a Python iterator, which `lax.fori_loop` cannot be."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

from .._engine.transfers.padded import unpadded
from .bucketed import Bucketed
from .decorators import bucketed

State = TypeVar("State")

# Each step's bucketed versions, kept so that a second epoch compiles nothing. When a step is
# garbage collected, its executables go too.
_steps: weakref.WeakKeyDictionary[Any, dict[str, Bucketed[..., Any]]] = weakref.WeakKeyDictionary()


def fold(
    step: Callable[[State, Any], State], init: State, iterable: Iterable[Any], dims: Any = None
) -> State:
    """`state = step(state, item)` for each item, compiled once per bucket of item sizes.

    The iterable is consumed lazily, once and in order, and the state stays on the device.
    `dims` is the spec of an item, such as `"n, _"` or a prefix tree of specs; without it the
    spec is inferred. A `step` that is already bucketed is called as it is. As under `jit`, a
    changed global or closure shows only at a new size, so keep whatever changes in the state.
    """
    run = step if isinstance(step, Bucketed) else _bucketed_step(step, dims)
    state = init
    for item in iterable:
        # Waiting one step behind overlaps loading with computing, but lets no queue build up.
        previous, state = state, run(state, item)
        if run is not step:  # a step that the user bucketed may have donated `previous`
            jax.block_until_ready(previous)
    return jax.tree.map(unpadded, state) if run is not step else state


def _bucketed_step(step: Callable[..., Any], dims: Any) -> Bucketed[..., Any]:
    try:  # a method's instance may have changed since the last fold, so it is traced afresh
        by_spec = {} if inspect.ismethod(step) else _steps.setdefault(step, {})
        reference: Callable[[], Any] = weakref.ref(step)
    except TypeError:  # it cannot be hashed, or weakly referenced
        by_spec, reference = {}, lambda: step

    def fold_step(state: Any, item: Any) -> Any:
        return reference()(state, item)

    if (key := repr(dims)) not in by_spec:
        name = f"fold({getattr(step, '__qualname__', type(step).__qualname__)})"
        by_spec[key] = bucketed(None if dims is None else {"item": dims}, name=name)(fold_step)
    return by_spec[key]
