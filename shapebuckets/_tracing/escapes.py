"""Finds the symbols that outlive a trace, where one size would stand in for all the others."""

from collections.abc import Sequence
from typing import Any

import jax

from .. import _jax
from .jaxprs import nested
from .places import ABSENT, Change
from .state import Snapshot, reachable
from .symbols import is_symbol

_SHAPED = (jax.core.Tracer, jax.ShapeDtypeStruct, _jax.ShapedArray)
_CALLBACK_PARAMETERS = frozenset(["callback", "static_args"])


def holds_a_symbol(value: object) -> bool:
    def sizes(each: Any) -> Sequence[Any]:
        return getattr(each, "shape", ()) if issubclass(type(each), _SHAPED) else [each]

    return any(is_symbol(size) for each in reachable(value) for size in sizes(each))


def with_symbols(changes: Sequence[Change]) -> list[Change]:
    if not holds_a_symbol([(change.key, change.after) for change in changes]):  # the usual case
        return []
    return [change for change in changes if holds_a_symbol((change.key, change.after))]


def take_back(changes: Sequence[Change], concrete: Sequence[Change]) -> bool:
    """If a symbolic run kept a symbol, leave the state as the concrete run did, and say so.

    Only entries that are plainly the function's are undone: those with a symbol, and those that
    both runs changed, as `count` is beside `total += n`. The rest may be another thread's.
    """
    kept = with_symbols(changes)
    if kept:
        repeated = {change.address for change in concrete if change.place.has_keys}
        # An item that was replaced, or pushed out of a deque, shows as a removal beside it.
        ours = repeated | {change.address for change in kept}
        Snapshot.restore(
            change
            for change in changes
            if change in kept
            or (change.address in ours and (change.place.has_keys or change.after is ABSENT))
        )
    return bool(kept)


def in_a_callback(jaxpr: _jax.Jaxpr) -> bool:
    """A callback's Python runs at every call, long after the trace."""
    equations = (equation for each in nested(jaxpr) for equation in each.eqns)
    return holds_a_symbol(
        [
            each.params[name]
            for each in equations
            for name in _CALLBACK_PARAMETERS & each.params.keys()
        ]
    )
