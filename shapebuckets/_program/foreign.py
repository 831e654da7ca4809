"""Replaces other libraries' primitives with the JAX code that they stand for.

Equinox, lineax and diffrax define primitives to control `vmap` and differentiation. Both have
been applied by the time a function is traced. Such a primitive then only stands for a function of
plain JAX, which can be masked like any other.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jex

from .. import _jax
from .._jax.interrupts import reraise_if_from_a_signal
from .jaxprs import Rewriter
from .symbolic.symbols import is_symbol


def expand_foreign(jaxpr: _jax.Jaxpr, has_rule: Callable[[jex.Primitive], object]) -> _jax.Jaxpr:
    """`jaxpr` with a `closed_call` in place of each foreign primitive, at any depth.

    A primitive is kept if it is JAX's own, if `has_rule` says so, or if `jit` does not lower it by
    tracing a JAX function. With nothing to replace, the result is `jaxpr` itself.

    Where the sizes are symbolic, an error in tracing that function is raised, since the symbols
    may have caused it.
    """
    return _Expander(has_rule).jaxpr(jaxpr)


class _Expander(Rewriter):
    def __init__(self, has_rule: Callable[[jex.Primitive], object]) -> None:
        super().__init__()
        self._has_rule = has_rule
        self._bodies: dict[tuple[Any, ...], _jax.Jaxpr | None] = {}

    def equation(self, equation: _jax.Equation) -> _jax.Equation:
        if _jax.is_own(equation.primitive) or self._has_rule(equation.primitive):
            return super().equation(equation)
        body = self._body(equation)
        return equation if body is None else _jax.as_call(equation, body)

    def _body(self, equation: _jax.Equation) -> _jax.Jaxpr | None:
        types = tuple(variable.aval for variable in equation.invars)
        use = equation.primitive, types, tuple(equation.params.items()), equation.ctx
        if use not in self._bodies:
            self._bodies[use] = None  # stops the recursion if the body binds the same primitive
            body = _trace_lowering(equation)
            self._bodies[use] = None if body is None else self.jaxpr(body)
        return self._bodies[use]


def _trace_lowering(equation: _jax.Equation) -> _jax.Jaxpr | None:
    """What `jit` runs for an equation. The `impl` is what eager JAX runs, and may differ."""
    function = _jax.lowered_function(equation.primitive)
    if function is None:
        return None
    types = [variable.aval for variable in equation.invars]
    try:
        with _jax.equation_context(equation), _jax.equation_source(equation):
            body = jax.make_jaxpr(lambda *arrays: function(*arrays, **equation.params))(*types)
    except Exception as error:  # another library's; `jit` raises it too, if the result is used
        reraise_if_from_a_signal(error)
        if any(is_symbol(size) for each in types for size in getattr(each, "shape", ())):
            raise
        return None
    declared = [_array_type(variable.aval) for variable in equation.outvars]
    agrees = [*map(_array_type, body.out_avals)] == declared and body.effects <= equation.effects
    return body if agrees else None


def _array_type(aval: _jax.Aval) -> Any:
    return (aval.shape, aval.dtype) if isinstance(aval, _jax.ShapedArray) else aval
