"""Where a traced size behaves differently from the Python number that `jit` would see."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from ... import _jax
from .symbols import Symbol, SymbolicInt, apply, size_value_p

# Raising integers to a traced power, JAX reads only the exponent's lowest six bits.
_TRACED_EXPONENTS = 2**6


def _uses(jaxpr: _jax.Jaxpr) -> Iterator[tuple[_jax.Equation, int, Symbol]]:
    """Each equation that reads a size, converted or not, and which of its operands that is."""
    symbols: dict[int, Symbol] = {}  # by `id`, since a literal has no hash
    for equation in jaxpr.eqns:
        if equation.primitive is size_value_p:
            symbols[id(equation.outvars[0])] = equation.params["symbol"]
        for position, variable in enumerate(equation.invars):
            if id(variable) in symbols:
                yield equation, position, symbols[id(variable)]
                if equation.primitive is lax.convert_element_type_p:
                    symbols[id(equation.outvars[0])] = symbols[id(variable)]


def guard_values(jaxpr: _jax.Jaxpr) -> None:
    for equation, position, symbol in _uses(jaxpr):
        if equation.primitive is lax.convert_element_type_p:
            _guard_truncation(symbol, equation.params["new_dtype"])
        # An integer power is unrolled on the spot, into shifts of its exponent.
        is_exponent = equation.primitive is lax.shift_right_logical_p and position == 0
        if is_exponent and type(symbol) is SymbolicInt and not 0 <= symbol < _TRACED_EXPONENTS:
            symbol.session.refuse("concrete size")


def _guard_truncation(symbol: Symbol, new_dtype: Any) -> None:
    """`jnp.int32(0.29 * n)` truncates a float64 under `jit`; a size value is often a float32."""
    session, dtype = symbol.session, symbol.as_aval().dtype
    is_narrowed = np.dtype(new_dtype).kind in "iu" and np.dtype(new_dtype).itemsize < 4
    if is_narrowed and symbol.expr.variables.isdisjoint(session.ceilings):
        # `jnp.uint8(256)` raises under `jit`. The comparison keeps such sizes off this trace.
        bool(np.iinfo(new_dtype).min <= symbol <= np.iinfo(new_dtype).max)
    if dtype.kind == "f" and np.dtype(new_dtype).kind in "iu":
        rounded = apply(session, dtype.type, symbol)
        if apply(session, int, symbol) != apply(session, int, rounded):
            session.refuse("int(n)")
