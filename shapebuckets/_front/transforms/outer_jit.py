"""Notices a `jax.jit` around a bucketed function, which compiles for each size all the same."""

import cachetools
import numpy as np

from ..._engine.arguments.call import Call
from ..._errors import Fallback
from ..._jax.compiling import outermost_jit
from ..._observe.compiles import is_working_for_a_function
from ..mode.install import is_on

# Two sizes may be only a full batch and a last short batch, which cost little.
_SIZES_BEFORE_WARNING = 3
_MOST_CALLERS = 64
_WAY_OUT = (
    "that `jax.jit` traces this function at each size, so nothing is bucketed; put `sb.bucketed` "
    "in its place, or run the program with `python -m shapebuckets`"
)


class OuterJits:
    """For one bucketed function: the shapes at which each `jit` has traced it."""

    def __init__(self) -> None:
        self._shapes: cachetools.LRUCache[str, dict[object, object]]
        self._shapes = cachetools.LRUCache(_MOST_CALLERS)

    def note(self, call: Call) -> Fallback | None:
        """Why this call is not bucketed, once that has happened at several sizes."""
        if is_working_for_a_function() or is_on() or not (outer := outermost_jit()):
            return None
        function, line, outer_types = outer
        shapes = self._shapes.setdefault(function, {})
        # One trace may call the function at many shapes, and still be one compile.
        own = (*map(np.shape, call.leaves), *call.given_sizes)
        if len(shapes) < _SIZES_BEFORE_WARNING and own not in shapes.values():
            shapes.setdefault(outer_types, own)
        is_often = len(shapes) >= _SIZES_BEFORE_WARNING
        return Fallback("outer jit", _WAY_OUT, line) if is_often else None
