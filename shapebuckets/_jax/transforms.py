"""Looks at the `jvp`, `linearize`, `vjp` or `vmap` that a call is made under.

JAX runs each as an interpreter whose tracers wrap a value: with a tangent, or with a mapped axis.
Outside `jit`, unwrapping them all leaves ordinary arrays, which can be padded on the host.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.extend.core as jex
from jax._src import core
from jax._src.interpreters import ad, batching
from jax.interpreters.ad import Zero

from . import versions

_INTERPRETERS = (
    () if versions.TRANSFORMATIONS.lacks else (ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace)
)


def is_eager() -> bool:
    """Whether transformations are all that stand between here and real arrays."""
    trace: Any = core.trace_ctx.trace
    while type(trace) in _INTERPRETERS:
        trace = trace.parent_trace
    return versions.TRANSFORMATIONS.is_on() and trace is core.eval_trace


def is_in_an_eager_vjp() -> bool:
    """Whether one `grad` or `vjp` is all that stands between here and real arrays."""
    trace: Any = core.trace_ctx.trace
    if not _INTERPRETERS or type(trace) is not ad.LinearizeTrace:
        return False
    return bool(trace.is_vjp) and trace.parent_trace is core.eval_trace and not has_named_axes()


def is_live_tracer(value: Any) -> bool:
    """Whether it belongs to a transformation that is running, and was not left by an old one."""
    if not issubclass(type(value), jax.core.Tracer):
        return False
    trace: Any = core.trace_ctx.trace
    while type(trace) in _INTERPRETERS:
        if getattr(value._trace, "tag", None) is trace.tag:
            return True
        trace = trace.parent_trace
    return False


def has_named_axes() -> bool:
    return core.trace_ctx.axis_env is not core.top_axis_env


def untransformed() -> contextlib.AbstractContextManager[None]:
    return core.set_current_trace(core.eval_trace)


class Linear(Protocol):
    """A linear function of tangents. Its `residuals` come before them in its operands."""

    residuals: list[Any]
    out_avals: list[Any]

    def __call__(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]: ...

    def transposed(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """None stands for a zero, among the cotangents and in the result."""


class Transformation:
    """The innermost transformation. A value's tag is its tangent or mapped axis, or else None."""

    def __init__(self) -> None:
        self._trace: Any = core.trace_ctx.trace
        self.is_vmap = type(self._trace) is batching.BatchTrace
        self.is_jvp = type(self._trace) is ad.JVPTrace
        self.is_vjp = type(self._trace) is ad.LinearizeTrace and bool(self._trace.is_vjp)

    def unwrap(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The values, and their tags."""
        trace = self._trace
        split = trace.to_batch_info if self.is_vmap else trace.to_primal_tangent_pair
        pairs = [split(x) if isinstance(x, jax.core.Tracer) else (x, None) for x in leaves]
        return [x for x, _ in pairs], [None if type(t) is Zero else t for _, t in pairs]

    def wrap(self, value: Any, tag: Any) -> Any:
        if tag is None:
            return value
        if self.is_vmap:
            return batching.BatchTracer(self._trace, value, tag)
        return (ad.JVPTracer if self.is_jvp else ad.LinearizeTracer)(self._trace, value, tag)

    def outside(self) -> contextlib.AbstractContextManager[None]:
        return core.set_current_trace(self._trace.parent_trace)

    def record(self, linear: Linear, tangents: Sequence[Any]) -> list[Any]:
        """Add a step to the linear function that `linearize` or `vjp` is building."""
        with core.set_current_trace(self._trace.tangent_trace):
            return [*jex.Primitive.bind(_linear_p, *linear.residuals, *tangents, linear=linear)]


class _LinearPrimitive(jex.Primitive):
    """It exists only in that linear function. To evaluate it, under any trace, is to call it."""

    multiple_results = True

    def bind(self, *operands: Any, linear: Linear) -> list[Any]:
        count = len(linear.residuals)
        return linear(operands[:count], operands[count:])


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: Linear) -> list[Any]:
    count = len(linear.residuals)
    given = [None if type(each) is Zero else each for each in cotangents]
    return [*[None] * count, *linear.transposed(operands[:count], given)]


_linear_p: Any = _LinearPrimitive("bucketed_derivative")
_linear_p.def_abstract_eval(lambda *_operands, linear: list(linear.out_avals))
if not versions.TRANSFORMATIONS.lacks:
    ad.primitive_transposes[_linear_p] = _transpose
