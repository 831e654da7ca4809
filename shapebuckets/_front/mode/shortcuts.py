"""Sorts the calls that JAX is about to trace by all but their sizes. Each kind has a `Shortcut`."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import _jax
from ..._engine.arguments.leaves import placement
from ..._engine.routing.shortcut import Numbers, Shortcut
from ..._jax import entering
from ..._jax.devices import own_layout
from ..._jax.entering import Entry, Statics, Traced
from ..._program.jaxprs import parameter_leaves
from ..._sizes.formulas import SMALLEST_DISTINCTIVE_SIZE
from ..._tables import remember
from .statics import are_alike, users_objects

_MOST_KINDS = 256
_INTS = (int, np.int32, np.int64)
_SIZE = object()
"""Stands for a static int that may be a size. A smaller int is more likely an axis."""


class Sighting(NamedTuple):
    shortcut: Shortcut
    numbers: Numbers
    leaves: list[Any]
    key: Hashable
    """What one plan serves. A NumPy array and a JAX array are padded in different ways."""


class _Function:
    """The shortcuts of one jitted function, or of one primitive."""

    def __init__(self) -> None:
        self.shortcuts: dict[Hashable, Shortcut] = {}
        self.generation = entering.generation()


class Shortcuts:
    def __init__(self) -> None:
        self._of_primitives: dict[Any, _Function] = {}
        self._of_functions: weakref.WeakValueDictionary[int, _Function]
        self._of_functions = weakref.WeakValueDictionary()

    def after_clearing(self, keeps_programs: bool) -> None:
        """People clear JAX's caches to free memory, so we let go of their objects too."""
        for function in [*self._of_primitives.values(), *self._of_functions.values()]:
            function.shortcuts = {
                key: each
                for key, each in function.shortcuts.copy().items()
                if keeps_programs and not each.objects and each.forget_state()
            }

    def forget_calls(self) -> None:
        """Make every size new again, so that its next call checks the state that a trace read."""
        for function in [*self._of_primitives.values(), *self._of_functions.values()]:
            for each in [*function.shortcuts.values()]:
                each.warm.clear()

    def find(self, entry: Entry) -> Sighting | None:
        """None for a call that can have no shortcut, or whose error is JAX's to raise."""
        found: list[int] = []
        try:
            leaves, tree, statics = entry.split()
            kinds, values = _kinds(leaves, found), _without_sizes(statics.values(), found)
            key = tree, kinds, values, _jax.jit_key(), *statics
            function = self._function(entry)
            shortcut = function.shortcuts.get(key)
        except (OverflowError, TypeError, ValueError):
            return None
        if function.generation is not (generation := entering.generation()):
            function.generation = generation
            for each in [*function.shortcuts.values()]:
                each.forget_sizes()
        if shortcut is None:
            if entry.primitive and _has_a_program(statics):
                return None
            shortcut = Shortcut(_flat(entry.caller(tree), statics), [*map(jax.typeof, leaves)])
            shortcut.objects = [] if entry.primitive else users_objects(tree, statics)
            remember(function.shortcuts, key, shortcut, _MOST_KINDS)
        numbers = tuple(found)
        sighting = Sighting(shortcut, numbers, leaves, (numbers, *map(type, leaves)))
        # JAX takes equal objects for one at a size that it knows. At a new size it reads them anew.
        is_new = shortcut.objects and sighting.key not in shortcut.warm
        if is_new and not are_alike(shortcut.objects, users_objects(tree, statics)):
            return None
        return sighting

    def _function(self, entry: Entry) -> _Function:
        table: Any = self._of_primitives if entry.primitive else self._of_functions
        if (function := table.get(key := entry.primitive or entry.identity)) is None:
            function = table[key] = _Function()
            if not entry.primitive:
                entry.storage()[self] = function
        return function  # type: ignore[no-any-return]


def is_as_given(traced: Traced, leaves: Sequence[Any]) -> bool:
    """Whether JAX's program takes just these leaves, in this order and at their own types."""
    if len(leaves) != len(traced.arguments) or any(map(operator.is_not, leaves, traced.arguments)):
        return False
    return [*map(jax.typeof, leaves)] == [*traced.jaxpr.in_avals]


def _kinds(leaves: Sequence[Any], numbers: list[int]) -> Hashable:
    """All that matters of the leaves but their lengths, which are added to `numbers`."""
    kinds = []
    for leaf in leaves:
        is_array = type(leaf) is _jax.ArrayImpl
        kind, shape = _kind_and_shape(leaf.aval if is_array else jax.typeof(leaf))
        numbers += shape
        if (not is_array or _jax.is_committed(leaf)) and (where := placement(leaf)):
            kind = kind, where, own_layout(leaf)
        kinds.append(kind)
    return tuple(kinds)


@functools.lru_cache(maxsize=1024)
def _kind_and_shape(aval: _jax.Aval) -> tuple[Hashable, tuple[int, ...]]:
    if type(aval) is not _jax.ShapedArray:
        raise TypeError("a `Ref` or a token cannot be padded")
    # JAX broadcasts an axis of length 1, and takes paths of its own for an empty array.
    axes = tuple([min(n, 2) for n in aval.shape])
    return (aval.dtype, aval.weak_type, axes), aval.shape


def _without_sizes(values: Iterable[Any], numbers: list[int]) -> Hashable:
    """All that matters of static values but the sizes among them, which are added to `numbers`."""
    rest: list[Any] = []
    for value in values:
        if (kind := type(value)) is tuple:
            rest += kind, value and _without_sizes(value, numbers)
        elif kind in _INTS and value >= SMALLEST_DISTINCTIVE_SIZE:
            numbers.append(int(value))
            rest += kind, _SIZE
        else:
            rest += kind, value  # 1 and 1.0 are equal, but do not trace alike
    return tuple(rest)


def _with_sizes(value: Any, sizes: Iterator[Any]) -> Any:
    """The inverse of `_without_sizes`, on a value like the one that it was given."""
    if (kind := type(value)) is tuple:
        return tuple([_with_sizes(each, sizes) for each in value])
    if kind in _INTS and value >= SMALLEST_DISTINCTIVE_SIZE:
        return kind(size) if type(size := next(sizes)) is int else size
    return value


def _flat(
    call: Callable[[Sequence[Any], Statics], Any], statics: Statics
) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    places, values = [*statics], (*statics.values(),)

    def call_at(leaves: Sequence[Any], sizes: Sequence[Any]) -> Any:
        return call(leaves, dict(zip(places, _with_sizes(values, iter(sizes)), strict=True)))

    return call_at


def _has_a_program(statics: Statics) -> bool:
    """Whether a primitive has a body that works on arrays. JAX traced that for one size alone."""
    bodies = filter(_jax.is_jaxpr, parameter_leaves(statics))
    avals = (v.aval for body in bodies for v in _jax.open_jaxpr(body)[0].invars)
    return any(getattr(aval, "shape", True) for aval in avals)
