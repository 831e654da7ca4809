"""Sees through a `jit` or a `checkpoint` that returns an argument as it is.

`nnx.jit` puts every value of a module back after a call, so each is a new tracer, changed or not.
"""

from typing import Any

import jax

from . import Equation, open_jaxpr

_CALLS = ("jit", "remat2")


def identity(value: Any) -> int:
    """As `id`, but the same for a tracer that has only been passed through such calls."""
    while issubclass(type(value), jax.core.Tracer) and (call := getattr(value, "parent", None)):
        if (position := _forwarded(call, value.val)) is None:
            break
        value = call.in_tracers[position]
    return id(value)


def _forwarded(call: Equation, result: Any) -> int | None:
    """The position of the operand that an equation returns as `result`."""
    if call.primitive.name not in _CALLS or result not in call.outvars:
        return None
    jaxpr, _ = open_jaxpr(call.params["jaxpr"])
    variable = jaxpr.outvars[call.outvars.index(result)]
    for equation in reversed(jaxpr.eqns):
        if any(variable is each for each in equation.outvars):
            if (position := _forwarded(equation, variable)) is None:
                return None
            variable = equation.invars[position]
    return next((i for i, each in enumerate(jaxpr.invars) if each is variable), None)
