"""The table of masking rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax.extend.core as jex
import numpy as np

from .. import _jax
from .._program.data.datasize import define_size_p
from .._program.data.scopes import is_effect
from .._program.foreign import expand_foreign
from .._program.jaxprs import nested
from .._program.scans.primitives import SCAN_PRIMITIVES
from .._program.symbolic.symbols import size_value_p

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)


@dataclass(frozen=True)
class Entry:
    rule: Rule
    family: str
    limit: str
    """What the rule leaves to the fallback, for the documentation."""


# JAX's own primitives go by name: which of them exist, and where, differs between versions.
BUILT_IN: dict[str, Entry] = {}
REGISTERED: dict[jex.Primitive, Rule] = {}
GUARDS: dict[str, Callable[[_jax.Equation], None]] = {}
"""Functions that compare sizes while tracing, to record the guards that a rule depends on."""


def rule(names: str, limit: str = "") -> Callable[[R], R]:
    """Register a rule for the primitives in `names`, which spaces separate."""

    def register(function: R) -> R:
        family = function.__module__.rpartition(".")[2]
        BUILT_IN.update(dict.fromkeys(names.split(), Entry(function, family, limit)))
        return function

    return register


def register_rule(primitive: jex.Primitive) -> Callable[[R], R]:
    """Teach `bucketed` a primitive of your own. Experimental: it exposes internals.

    The rule is called as `rule(step, *operands, **params)`, and returns the padded result, whose
    padding may hold anything. It raises `NotImplementedError` to make a call fall back; any other
    error reaches the caller. A rule comes before masking through `mlir.lower_fun`.

        @sb.register_rule(total_p)
        def total(step, x, *, axis):
            return step.bind(x.filled(0, [axis]))

    `step.bind(*arrays)` applies the primitive to padded arrays. An operand `x` has:

        x.array                 the padded data
        x.shape                 an int for each fixed axis, and for each varying one a `Size`,
                                with a `.capacity` and a traced `.length`
        x.filled(value, axes)   the array with `value` in the padding of those axes
        x.mask(axes)            a boolean array that is true at the data
    """
    if not isinstance(primitive, jex.Primitive):
        raise TypeError(f"register_rule takes a jax.extend.core.Primitive, not {primitive!r}")

    def register(function: R) -> R:
        REGISTERED[primitive] = function
        return function

    return register


def find(primitive: jex.Primitive) -> Rule | None:
    if primitive in REGISTERED:
        return REGISTERED[primitive]
    if primitive.name in BUILT_IN and (_jax.is_own(primitive) or primitive in SCAN_PRIMITIVES):
        return BUILT_IN[primitive.name].rule
    return None


def family(primitive: jex.Primitive) -> str:
    """The module of its built-in rule, such as "elementwise". Empty if it has none."""
    is_built_in = primitive not in REGISTERED and find(primitive)
    return BUILT_IN[primitive.name].family if is_built_in else ""


def follows_mesh_types(primitive: jex.Primitive) -> bool:
    """Whether its rule keeps the shardings of an explicit mesh, as one with a body must."""
    entry = BUILT_IN.get(primitive.name)
    families = ("callbacks", "control", "devices", "loops")
    return primitive.name == "reduce" or bool(entry and entry.family in families)


def prepare(jaxpr: _jax.Jaxpr) -> _jax.Jaxpr:
    """Expand other libraries' primitives, and make the comparisons that the rules depend on."""
    jaxpr = expand_foreign(jaxpr, find)
    add_guards(jaxpr)
    return jaxpr


def add_guards(jaxpr: _jax.Jaxpr) -> None:
    for equation in (equation for each in nested(jaxpr) for equation in each.eqns):
        if equation.primitive.name in GUARDS and find(equation.primitive):
            GUARDS[equation.primitive.name](equation)


def has_foreign_primitives(jaxpr: _jax.Jaxpr) -> bool:
    primitives = {equation.primitive for each in nested(jaxpr) for equation in each.eqns}
    return not primitives <= {*_jax.own_primitives(), size_value_p, *SCAN_PRIMITIVES}


def can_batch(jaxpr: _jax.Jaxpr) -> bool:
    """Whether `vmap` gives what a loop would.

    That holds for every primitive that has a rule, except that among random keys only threefry
    draws the same bits under `vmap`.
    """
    equations = [equation for each in nested(jaxpr) for equation in each.eqns]
    primitives = {each.primitive for each in equations} - {size_value_p, define_size_p}
    dtypes = {getattr(v.aval, "dtype", np.dtype(bool)) for each in equations for v in each.invars}
    keys = (dtype for dtype in dtypes if not isinstance(dtype, np.dtype))
    is_pure = not any(map(is_effect, equations))
    return is_pure and all(map(find, primitives)) and all(map(_jax.is_threefry, keys))
