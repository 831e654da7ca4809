"""Runs a call without its empty arrays, such as those of a mask that has selected nothing.

The mode leaves a call with an empty array to JAX, which compiles it for each length of its other
arrays. A server cannot, so it makes the empty arguments inside a program, and the empty results on
the host.
"""

from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._engine.arguments.leaves import placement
from ..._jax import host_arrays
from ..._jax.dispatching import Miss


def has_an_empty_array(miss: Miss) -> bool:
    return any(map(_is_empty, (*miss.jaxpr.in_avals, *miss.jaxpr.out_avals)))


def can_leave_out_empty_arrays(miss: Miss) -> bool:
    """Not if a result is made from empty arguments alone, since JAX compiles that only once."""
    inputs, outputs = miss.jaxpr.in_avals, miss.jaxpr.out_avals
    empty = [*filter(_is_empty, (*inputs, *outputs))]
    if not empty or (all(map(_is_empty, inputs)) and not all(map(_is_empty, outputs))):
        return False
    is_placed = any(map(placement, miss.arguments)) or any(miss.in_shardings + miss.out_shardings)
    has_options = is_placed or miss.compiler_options or any(miss.donated) or miss.jaxpr.effects
    return not (has_options or any(host_arrays.is_key(x.dtype) for x in empty))


def without_empty_arrays(miss: Miss) -> list[Any]:
    """The call's outputs. What is left of it is a jitted call like any other."""
    inputs, outputs = miss.jaxpr.in_avals, miss.jaxpr.out_avals

    def rest(*given: Any) -> list[Any]:
        arguments = iter(given)
        every = [_traced_empty(x) if _is_empty(x) else next(arguments) for x in inputs]
        return _not_empty(jex.jaxpr_as_fun(miss.jaxpr)(*every), outputs)

    rest.__name__ = miss.name
    is_needed = not all(map(_is_empty, outputs))
    results = iter(jax.jit(rest)(*_not_empty(miss.arguments, inputs)) if is_needed else ())
    return [_empty(x) if _is_empty(x) else next(results) for x in outputs]


def _is_empty(aval: _jax.Aval) -> bool:
    return 0 in getattr(aval, "shape", ())


def _not_empty(values: Any, avals: Any) -> list[Any]:
    return [value for value, aval in zip(values, avals, strict=True) if not _is_empty(aval)]


def _traced_empty(aval: _jax.Aval) -> Any:
    return _jax.with_weak_type(jnp.zeros(aval.shape, aval.dtype), aval.weak_type)


def _empty(aval: _jax.Aval) -> jax.Array:
    return host_arrays.uncommitted(np.empty(aval.shape, aval.dtype), aval.weak_type)
