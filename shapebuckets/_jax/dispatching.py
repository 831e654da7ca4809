"""The one place where every `jit` call and every eager operation goes when JAX has no executable.

JAX keeps its executables in a C++ cache, keyed by the function and its arguments' types. A miss is
traced, and then arrives at `_pjit_call_impl_python` with a concrete jaxpr and concrete arguments.
What that function returns goes into the cache, so that the next such call never reaches Python.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core as jex
from jax._src import config, pjit, source_info_util, traceback_util

from . import Jaxpr, versions
from .hooks import Hooks
from .stored import UnspecifiedValue

_NAME = "jax._src.pjit:_pjit_call_impl_python"
_PLACEMENTS = ("in_shardings", "out_shardings", "in_layouts", "out_layouts")
_PARAMETERS = {
    *("args", "jaxpr", "name", "donated_invars", "compiler_options_kvs"),
    *("ctx_mesh", "keep_unused", "inline", *_PLACEMENTS),
}


class _NotCached:
    """JAX leaves a call out of its cache while it is being profiled, so this poses as a profiler.

    Returning no executable is not enough: the call would be sent to Python for ever after.
    """

    def is_enabled(self) -> bool:
        return True

    def is_fdo_consumed(self) -> bool:
        return False


@dataclass(slots=True)
class Answered:
    """It poses as the jaxpr of a call whose outputs we already have; see `entering.py`."""

    outputs: Sequence[Any]
    on_delivery: Callable[[], None]

    is_high = False
    consts = effects = in_avals = out_avals = ()
    jaxpr = property(lambda self: self)


@dataclass(slots=True)
class Miss:
    """A call for which JAX is about to compile."""

    arguments: Sequence[Any]
    _params: Mapping[str, Any]
    _original: Callable[..., Any]

    @property
    def jaxpr(self) -> Jaxpr:
        """The same object for each call of one function on the same types."""
        return self._params["jaxpr"]

    @property
    def name(self) -> str:
        return str(self._params["name"])

    @property
    def donated(self) -> tuple[bool, ...]:
        return tuple(self._params["donated_invars"])

    @property
    def compiler_options(self) -> tuple[tuple[str, Any], ...]:
        return tuple(self._params["compiler_options_kvs"])

    @property
    def in_shardings(self) -> list[Any]:
        """For each argument, the `jit`'s own sharding or None."""
        return [None if type(s) is UnspecifiedValue else s for s in self._params["in_shardings"]]

    @property
    def out_shardings(self) -> list[Any]:
        return [None if type(s) is UnspecifiedValue else s for s in self._params["out_shardings"]]

    @property
    def shardings(self) -> tuple[Any, ...]:
        """All that the `jit` and its context name."""
        mesh = self._params["ctx_mesh"]
        context = () if mesh.empty else (jax.NamedSharding(mesh, jax.P()),)
        return *self._params["in_shardings"], *self._params["out_shardings"], *context

    @property
    def names_a_layout(self) -> bool:
        return any((*self._params["in_layouts"], *self._params["out_layouts"]))

    def placed_jaxpr(self) -> Jaxpr:
        """The jaxpr, inside a `jit` that has the call's shardings if it has any."""
        given = (*self._params["in_shardings"], *self._params["out_shardings"])
        if all(type(each) is UnspecifiedValue for each in given):
            return self.jaxpr
        own = {"donated_invars": (False,) * len(self.arguments), "compiler_options_kvs": ()}
        call = functools.partial(jex.primitives.jit_p.bind, **{**self._params, **own})
        return jax.make_jaxpr(lambda *arguments: call(*arguments))(*self.jaxpr.in_avals)

    def left_to_jax(self, arguments: Sequence[Any] | None = None) -> Any:
        """JAX's own answer. It compiles for these very shapes, and will not ask again."""
        return self._original(*self.arguments if arguments is None else arguments, **self._params)

    @staticmethod
    def answered(outputs: Sequence[Any]) -> Any:
        """An answer with these outputs. JAX will ask again at the next such call."""
        return [*outputs], None, _NotCached(), []


def is_being_inspected() -> bool:
    """Whether a setting asks for something of JAX's own executable, such as a profile."""
    return bool(config.enable_pgle.value or config.no_execution.value)


def intercepting(answer: Callable[[Miss], Any], is_wanted: Callable[[], object]) -> Hooks:
    """While it is installed, `answer` gets each miss in a thread where `is_wanted()`."""

    def patch(original: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        if type(answered := params["jaxpr"]) is Answered:
            answered.on_delivery()
            return Miss.answered(answered.outputs)
        if not is_wanted():
            return original(*arguments, **params)
        return answer(Miss(arguments, params, original))

    return Hooks({_NAME: patch}, lambda: True)


def require_a_known_jax() -> None:
    versions.MODE.require()
    found = {*inspect.signature(pjit._pjit_call_impl_python).parameters}
    if found != _PARAMETERS or not pjit._need_to_rebuild_with_fdo(_NotCached()):
        name = f"{_NAME.replace(':', '.')}({', '.join(sorted(_PARAMETERS))})"
        raise versions.missing(name, versions.MODE.loss)
    if not versions.is_tested():
        message = "the process-wide mode has been tested with JAX %s, and this is JAX %s"
        logging.getLogger("shapebuckets").warning(message, versions.TESTED, jax.__version__)


def hide_from_tracebacks(path: str) -> None:
    """Code that stands in for JAX's own is left out of errors and profiles, as JAX's is."""
    source_info_util.register_exclusion(path)
    traceback_util.register_exclusion(path)


hide_from_tracebacks(__file__)
