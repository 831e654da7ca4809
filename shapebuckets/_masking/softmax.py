"""Finds each softmax, so that one mask can do the work of three.

    e = exp(x - max(x))      x is masked with -inf for `max`. If the subtraction takes that x too,
    p = e / sum(e)           the padding of e is 0, so `sum` needs no mask,
    p @ v                    and nor does p

Where a row's maximum is not finite, its padding may be NaN instead. But then so is some of its
data, and a sum over the whole row is NaN either way. An empty row has no data, so an axis that
may be empty needs every mask.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._program.jaxprs import CALLS, body_of
from .._program.trace import ArrayType

Axes = frozenset[int]

_CALLS = frozenset(CALLS.split())


class Softmaxes(NamedTuple):
    """The first two are by the `id` of an equation."""

    shifts: dict[int, Axes]
    """The subtractions whose first operand is to be masked, along these axes."""
    sums: dict[int, list[int]]
    """The equations that add up whole rows, with the operands whose padding adds nothing."""
    rows: dict[Any, Axes]
    """The variables whose padding adds nothing to a sum over these axes."""


def softmaxes_in(jaxpr: _jax.Jaxpr) -> Softmaxes:
    rows: dict[Any, Axes] = {}
    found = Softmaxes({}, {}, rows)
    makers = {variable: each for each in jaxpr.eqns for variable in each.outvars}

    def maker(atom: Any) -> Any:
        return None if type(atom) is jex.Literal else makers.get(atom)

    def reduced(atom: Any, primitive: jex.Primitive, operand: Any) -> Axes:
        """The axes over which `atom` is that reduction of `operand`, with the axes kept."""
        kept = None
        while (equation := maker(atom)) and equation.primitive is not primitive:
            if equation.primitive is lax.broadcast_in_dim_p and kept is None:
                kept = equation.params["broadcast_dimensions"]
            elif not _changes_nothing(equation):
                return frozenset()
            atom = equation.invars[-1]
        if not equation or equation.invars[0] is not operand:
            return frozenset()
        axes, ndim = frozenset(equation.params["axes"]), operand.aval.ndim
        return axes if [*(kept or ())] == [i for i in range(ndim) if i not in axes] else frozenset()

    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLS:  # from JAX 0.12, `jax.nn.softmax` is a call
            body = _jax.open_jaxpr(body_of(equation.params))[0]
            within = softmaxes_in(body).rows
            for outer, inner in zip(equation.outvars, body.outvars, strict=True):
                if type(inner) is not jex.Literal and inner in within:
                    rows[outer] = within[inner]
        first, *others = equation.invars or [None]
        if equation.primitive is lax.exp_p and (shift := maker(first)):
            is_shift = shift.primitive is lax.sub_p and first.aval.dtype in _WITH_INFINITIES
            is_shift = is_shift and _keeps_its_shape(shift)
            if is_shift and (axes := reduced(shift.invars[1], lax.reduce_max_p, shift.invars[0])):
                found.shifts[id(shift)] = rows[equation.outvars[0]] = axes
        is_share = equation.primitive is lax.div_p and maker(first) and first in rows
        is_share = is_share and _keeps_its_shape(equation)
        if is_share and reduced(others[0], lax.reduce_sum_p, first) == rows[first]:
            rows[equation.outvars[0]] = rows[first]
        for i, axes in _summed(equation) if rows else ():
            if maker(operand := equation.invars[i]) and rows.get(operand) == axes:
                found.sums.setdefault(id(equation), []).append(i)
    return found


_WITH_INFINITIES = [*map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64))]


def _keeps_its_shape(equation: _jax.Equation) -> bool:
    """Whether the first operand is not broadcast."""
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    return ArrayType.of(before).shape == ArrayType.of(after).shape


def _changes_nothing(equation: _jax.Equation) -> bool:
    """For the steps that `jax.nn.softmax` puts after its maximum."""
    if equation.primitive is lax.max_p and isinstance(floor := equation.invars[0], jex.Literal):
        return bool(np.all(floor.val == -np.inf))
    return bool(equation.primitive.name == "stop_gradient")


def _summed(equation: _jax.Equation) -> Iterator[tuple[int, Axes]]:
    if equation.primitive is lax.reduce_sum_p:
        yield 0, frozenset(equation.params["axes"])
    elif equation.primitive is lax.dot_general_p:
        yield from enumerate(map(frozenset, equation.params["dimension_numbers"][0]))
