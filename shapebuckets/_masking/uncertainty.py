"""Finds the results whose bits under `jit` cannot be reproduced, and keeps them out of integers.

In `1 - jnp.arange(n) / n`, a processor may multiply and subtract in one step, with one rounding.
Whether `jit` does so depends on how far LLVM unrolls the loop for that very `n`. A float can bear
the difference in its last bit. An index or a count cannot, so such a program is compiled exactly.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._program.jaxprs import nested, parameter_leaves
from . import table
from .operand import Operand
from .origin import Known
from .size import Unmaskable

_WHY = "the last bits of floats such as `start + step * jnp.arange(n)` depend on the exact length"
_WAY_OUT = "compute them with NumPy"
_SUMMING_FAMILIES = ("fourier", "linalg", "reductions", "scans", "windows")
_TO_WHOLE_NUMBERS = ("ceil", "floor", "round")


def followed(
    equation: _jax.Equation, operands: Sequence[Operand], results: Sequence[Operand]
) -> list[Operand]:
    """The results of an equation, marked as uncertain or as sums where their operands are."""
    name = equation.primitive.name
    adds_up = table.family(equation.primitive) in _SUMMING_FAMILIES and "max" not in name
    adds_up = adds_up and "min" not in name and any(_is(x, np.inexact) for x in operands)
    if adds_up or any(x.origin.follows_a_sum for x in operands):
        return [replace(y, origin=replace(y.origin, follows_a_sum=True)) for y in results]
    if not (_may_be_fused(name, operands) or any(x.origin.is_uncertain for x in operands)):
        return [*results]
    makes_integers = any(_is(y, np.integer) for y in results) and _floats_affect_integers(equation)
    if makes_integers or name in _TO_WHOLE_NUMBERS:
        raise Unmaskable(
            f"an integer depends on rounding, and {_WHY}", f"{_WAY_OUT}, or use integers throughout"
        )
    return [
        replace(y, origin=replace(y.origin, is_uncertain=True))
        if y.origin.literal != 0 and not _is(y, np.integer)
        else y
        for y in results
    ]


def require_certain(results: Sequence[Operand]) -> None:
    """For a program whose floats are the operands of a later one, which may make them integers."""
    if any(y.origin.is_uncertain for y in results):
        raise Unmaskable(_WHY, _WAY_OUT)


def _may_be_fused(name: str, operands: Sequence[Operand]) -> bool:
    origins = [x.origin for x in operands]
    if name not in ("add", "add_any", "sub") or any(each.literal == 0 for each in origins):
        return False
    return any(x.known is Known.FROM_IOTA and x.is_passed and x.is_inexact_product for x in origins)


def _floats_affect_integers(equation: _jax.Equation) -> bool:
    """Whether a float can affect the equation's integer results.

    A loop's counter is an integer too, but it is affected only if the body tests a float.
    """
    bodies = [*filter(_jax.is_jaxpr, parameter_leaves(equation.params))]
    inside = (each for body in bodies for jaxpr in nested(body) for each in jaxpr.eqns)
    return not bodies or any(
        any(_is(x.aval, np.floating) for x in each.invars)
        and not all(_is(y.aval, np.inexact) for y in each.outvars)
        for each in inside
    )


def _is(value: Any, kind: type) -> bool:
    dtype = getattr(value.array if isinstance(value, Operand) else value, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, kind)
