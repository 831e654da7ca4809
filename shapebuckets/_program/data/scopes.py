"""Where in a program its data sizes are defined, and what they depend on."""

from collections.abc import Iterator

from ... import _jax
from ..._sizes.expr import variables
from ..jaxprs import nested, parameter_leaves
from ..symbolic.symbols import is_symbol
from .datasize import DEFINES, define_size_p

_CONTROL_FLOW = ("cond", "scan", "while")


def _equations(jaxpr: _jax.Jaxpr) -> Iterator[_jax.Equation]:
    return (equation for each in nested(jaxpr) for equation in each.eqns)


def _inner(equation: _jax.Equation) -> list[_jax.Jaxpr]:
    return [*filter(_jax.is_jaxpr, parameter_leaves(equation.params))]


def defined(jaxpr: _jax.Jaxpr) -> set[str]:
    return {each.params["name"] for each in _equations(jaxpr) if each.primitive is define_size_p}


def _defined_inside(equation: _jax.Equation) -> set[str]:
    is_control_flow = equation.primitive.name in _CONTROL_FLOW
    return set().union(*map(defined, _inner(equation))) if is_control_flow else set()


def local(jaxpr: _jax.Jaxpr) -> set[str]:
    """The sizes that are made in a loop or a branch, and so have any number of values in a call."""
    return set().union(*map(_defined_inside, _equations(jaxpr)))


def first_escape(jaxpr: _jax.Jaxpr) -> _jax.Equation | None:
    """A loop or branch with a result whose shape has a size that was made inside it."""
    for equation in _equations(jaxpr):
        lengths = (n for result in equation.outvars for n in getattr(result.aval, "shape", ()))
        names = {name for n in lengths if is_symbol(n) for name in variables(n.expr)}
        if names and names & _defined_inside(equation):
            return equation
    return None


def is_effect(equation: _jax.Equation) -> bool:
    """Whether an equation is an effect. Unlike JAX, we count `pure_callback`: its calls show."""
    has_effect = equation.effects - {DEFINES} or "callback" in equation.params
    return bool(has_effect) and not _inner(equation)


def has_effects(jaxpr: _jax.Jaxpr) -> bool:
    return any(map(is_effect, _equations(jaxpr)))


def sizes_follow_an_effect(jaxpr: _jax.Jaxpr) -> bool:
    """Whether a size may be computed from the result of an effect, such as a callback's."""
    affected: set[int] = set()  # by `id`, since a literal has no hash
    for equation in _jax.to_base_primitives(jaxpr).eqns:
        inner = _inner(equation)
        within = [equation, *(each for body in inner for each in _equations(body))]
        gives = any(is_effect(each) and each.outvars for each in within)
        takes = not affected.isdisjoint(map(id, equation.invars))
        if (gives or takes) and any(each.primitive is define_size_p for each in within):
            return True
        if gives or takes:
            affected.update(map(id, equation.outvars))
    return False
