"""A jitted call that has missed JAX's C++ cache, before JAX traces it.

JAX's `cache_miss` calls `_infer_params`, which traces, and then runs what that returned through
`_pjit_call_impl_python`. To answer with no trace, we return the results in place of a program, and
hand them back when JAX comes to run it.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax._src import config, pjit

from . import ArrayImpl, Jaxpr, dispatching, flatten, outside_any_trace, transforms, versions
from .dispatching import Answered
from .hooks import Hooks
from .stored import UnspecifiedValue

Statics = Mapping[Any, Any]
"""The static arguments by their positions, in order, and then by their names."""

_MISS = None
if not versions.SHORTCUTS.lacks:
    _MISS = next(c for c in pjit._cpp_pjit.__code__.co_consts if inspect.iscode(c))
# Between `cache_miss` and our patch there is only the frame of `patches.divert`.
_FRAMES_TO_MISS = 2
_BARE = frozenset([ArrayImpl, np.ndarray, bool, float, int])


class Traced(NamedTuple):
    """What JAX's trace of a call gave."""

    for_jax: Any
    jaxpr: Jaxpr
    out_tree: Any
    arguments: Sequence[Any]


class Entry:
    """The call of a jitted function, or of one primitive."""

    __slots__ = (
        "_args",
        "_frame",
        "_info",
        "_kwargs",
        "_original",
        "_params",
        "function",
        "primitive",
    )

    def __init__(self, original: Any, frame: Any, function: Any, info: Any, args: Any, kwargs: Any):
        self._original, self._frame, self.function, self._info = original, frame, function, info
        self._args, self._kwargs = args, kwargs
        self.primitive = self._params = None
        # For an eager primitive, JAX jits a new closure for each set of parameters.
        if getattr(function, "_apply_primitive", False):
            params, primitive = function.__closure__
            self._params, self.primitive = params.cell_contents, primitive.cell_contents

    @property
    def identity(self) -> int:
        """The same for each call of one jitted function, for as long as `storage` lives."""
        return id(self._info)

    @property
    def has_options(self) -> bool:
        """Whether the `jit` was given more than its static arguments, such as a device."""
        info = self._info
        given = (*info.in_shardings_leaves, *info.out_shardings_leaves)
        others = info.donate_argnums, info.donate_argnames, info.compiler_options_kvs
        is_placed = info.device or info.backend or {*map(type, given)} != {UnspecifiedValue}
        return bool(is_placed or any(others))

    def storage(self) -> "weakref.WeakKeyDictionary[Any, Any]":
        """A table that the jitted function owns, so its values may refer to that function."""
        cache_miss = self._frame.f_back.f_locals["fun"]
        if type(storage := vars(cache_miss).get("shapebuckets")) is not _Storage:
            storage = cache_miss.shapebuckets = _Storage()
        return storage

    def replace_arguments(self, replaced: Callable[[Any], Any]) -> None:
        """Have JAX go on with other arrays of the same types. `replaced` maps (args, kwargs)."""
        self._args, self._kwargs = replaced((self._args, self._kwargs))

    def split(self) -> tuple[list[Any], Any, Statics]:
        """The leaves, their tree and the static arguments. Bare arrays need no tree."""
        args, kwargs, info = [*self._args], self._kwargs, self._info
        if self._params is not None:
            return args, None, self._params
        statics: dict[Any, Any] = {}
        if info.static_argnums or info.static_argnames:
            kwargs = kwargs.copy()
            for place in _static_places(
                info.static_argnums, info.static_argnames, len(args), *kwargs
            ):
                is_named = type(place) is str
                statics[place] = kwargs.pop(place) if is_named else args.pop(place - len(statics))
        if not kwargs and _BARE.issuperset(map(type, args)):
            return args, None, statics
        return *flatten(((*args,), kwargs)), statics

    def caller(self, tree: Any) -> Callable[[Sequence[Any], Statics], Any]:
        """The inverse of `split`: a function that runs the call's Python on other values."""
        function, primitive = None if self.primitive else self.function, self.primitive

        def call(leaves: Sequence[Any], statics: Statics) -> Any:
            if primitive:
                return primitive.bind(*leaves, **statics)
            positional, named = tree.unflatten(leaves) if tree else (leaves, {})
            args = [*positional]
            for place, value in statics.items():
                if type(place) is int:
                    args.insert(place, value)
                else:
                    named[place] = value
            return function(*args, **named)  # type: ignore[misc]

        return call

    def trace(self) -> Traced:
        """As JAX would. It runs the Python unless JAX has a trace for these very types."""
        found = self._original(self.function, self._info, self._args, self._kwargs)
        return Traced(found, found[0].params["jaxpr"], found[0].out_tree, found[1])

    def run_exactly(self, copy: Callable[[Any], Any]) -> list[Any]:
        """Plain JAX's outputs, for a copy of each argument. Call it with the mode paused."""
        params, arguments = self.trace().for_jax
        call = self.function, self._args, self._kwargs
        return [*pjit._run_python_pjit(params, [*map(copy, arguments)], *call)[1]]


@functools.lru_cache(maxsize=1024)
def _static_places(
    positions: tuple[int, ...], names: tuple[str, ...], count: int, *given: str
) -> tuple[Any, ...]:
    """The keys of the `Statics` of a call with `count` positional arguments and these keywords."""
    present = {i % count for i in positions if -count <= i < count}
    return *sorted(present), *(name for name in given if name in names)


class _Storage(weakref.WeakKeyDictionary[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A jitted function can be pickled, and its copy starts afresh."""
        return dict, ()


class _Results(NamedTuple):
    """It stands in for the `PjitParams` that a trace would have given."""

    params: Mapping[str, Any]
    out_tree: Any


def intercepting(
    answer: Callable[[Entry], Traced | tuple[list[Any], Any]],
    is_wanted: Callable[[], object],
    misses: Hooks,
) -> Hooks:
    """`answer` gives JAX's trace, or else the outputs and their tree. `misses` hands those back."""

    def patch(original: Callable[..., Any], *call: Any) -> Any:
        frame = sys._getframe(_FRAMES_TO_MISS)
        if frame.f_code is not _MISS or config.debug_key_reuse.value:  # as from `f.lower`
            return original(*call)
        found = answer(Entry(original, frame, *call))
        if type(found) is Traced:
            return found.for_jax
        misses.retain()  # another thread may uninstall the mode before JAX comes to run it
        on_delivery = misses.release
        if not outside_any_trace():  # JAX would bind the program to `grad`, and not run it
            undo = contextlib.ExitStack()
            undo.callback(on_delivery)
            undo.enter_context(transforms.untransformed())
            on_delivery = undo.close
        return _Results({"jaxpr": Answered(found[0], on_delivery)}, found[1]), []

    def is_eager() -> object:
        return (outside_any_trace() or transforms.is_in_an_eager_vjp()) and is_wanted()

    return Hooks({versions.INFER: patch}, is_eager)


def generation() -> object:
    """Another object after `jax.clear_caches()`, and after any function's `clear_cache()`."""
    return pjit._infer_params_cached(generation, None, None, None, None)  # type: ignore[arg-type]


dispatching.hide_from_tracebacks(__file__)
