"""Conditions on array values, for rules that match `jit` only when the condition holds.

The program reports a condition to the host as if it were a data-dependent size: a count of
failures, which is assumed to be 0. If a condition fails, the call runs again with no padding.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from .. import _jax
from .._errors import Fallback
from .._jax.source import user_line
from .._program.jaxprs import INLINED, parameter_leaves
from .._sizes.expr import Var
from .._sizes.region import Guard
from . import table


@dataclass(frozen=True)
class Condition:
    reason: str
    detail: str
    applies: Callable[[_jax.Equation], bool]
    holds: Callable[..., jax.Array]
    """Takes the `Step`, its operands and its first result."""

    @property
    def name(self) -> str:
        """The name of the reported size. It is not an identifier, so it is never a user's name."""
        return f"#{self.reason}"


BY_PRIMITIVE: dict[str, Condition] = {}


def of(equation: _jax.Equation) -> Condition | None:
    condition, primitive = BY_PRIMITIVE.get(equation.primitive.name), equation.primitive
    is_ours = condition and _jax.is_own(primitive) and primitive not in table.REGISTERED
    return condition if condition and is_ours and condition.applies(equation) else None


def assumed(jaxpr: _jax.Jaxpr) -> dict[str, Guard]:
    """The conditions of a program by name, each with the line of its first use."""
    guards: dict[str, Guard] = {}
    for condition, stack in _uses(jaxpr):
        # An equation inside a `jit` knows its callers only as far out as that `jit`.
        source = user_line(frame for each in stack for frame in _jax.equation_frames(each))
        guards.setdefault(condition.name, Guard(Var(condition.name), operator.eq, source))
    return guards


def in_loops(jaxpr: _jax.Jaxpr) -> set[str]:
    """The names of the conditions in bodies that are not inlined, such as loops and branches."""
    return {
        condition.name
        for condition, (_, *around) in _uses(jaxpr)
        if any(each.primitive.name not in INLINED for each in around)
    }


def fallback(name: str, source: str) -> Fallback | None:
    """Why a call falls back, if this reported size stands for a condition."""
    found = (each for each in BY_PRIMITIVE.values() if each.name == name)
    return next((Fallback(each.reason, each.detail, source) for each in found), None)


def _uses(
    jaxpr: _jax.Jaxpr, around: tuple[_jax.Equation, ...] = ()
) -> Iterator[tuple[Condition, tuple[_jax.Equation, ...]]]:
    """Each use of a condition, with its equation and the enclosing equations, innermost first."""
    for equation in jaxpr.eqns:
        if condition := of(equation):
            yield condition, (equation, *around)
        for body in filter(_jax.is_jaxpr, parameter_leaves(equation.params)):
            yield from _uses(body, (equation, *around))


def finite(applies: Callable[[_jax.Equation], bool]) -> Condition:
    """For an algorithm in which the true length decides where an inf or NaN ends up."""
    return Condition(
        "not finite",
        "the data has an inf or NaN, and which results that spoils depends on the exact length; "
        "replace them first, as `jnp.nan_to_num` does",
        applies,
        lambda _step, _operands, result: jnp.isfinite(result.filled(0)).all(),
    )
