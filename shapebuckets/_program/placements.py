"""The shardings that a traced program asks for by itself."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._jax.meshes import devices_of, is_spread, shard_count
from .jaxprs import nested
from .symbolic.symbols import is_symbol


class Spread(NamedTuple):
    devices: frozenset[Any] = frozenset()
    """The devices that the program names, or that hold its constants."""
    shards: Mapping[str, int] = {}
    """For each dimension that the program shards, a number that should divide the rungs."""


def spread_of(jaxpr: _jax.Jaxpr) -> Spread:
    if jax.device_count() == 1:
        return Spread()
    pairs = [pair for each in nested(jaxpr) for eqn in each.eqns for pair in requested(eqn)]
    shards: dict[str, int] = {}
    for variable, sharding in pairs:
        for axis, length in enumerate(getattr(variable.aval, "shape", ())):
            for name in length.expr.variables if is_symbol(length) else ():
                shards[name] = math.lcm(shards.get(name, 1), shard_count(sharding, axis))
    constants = (const for each in nested(jaxpr) for const in _jax.open_jaxpr(each)[1])
    held = {each.sharding for each in constants if is_spread(each)}
    return Spread(devices_of({*held, *(sharding for _, sharding in pairs)}), shards)


def requested(equation: _jax.Equation) -> Iterator[tuple[Any, Any]]:
    """The operands and results that an equation places, each with its sharding."""
    params, variables = equation.params, [*equation.invars, *equation.outvars]
    match equation.primitive.name:
        case "jit":
            shardings = [*params["in_shardings"], *params["out_shardings"]]
        case "shard_map":
            specs = (*params["in_specs"], *params["out_specs"])
            shardings = [jax.NamedSharding(params["mesh"], spec) for spec in specs]
        case "device_put":
            shardings = params["devices"]
        case _:
            variables = equation.outvars
            named = ("sharding", "out_sharding", "dst_sharding")
            shardings = [params[name] for name in named if name in params]
    pairs = zip(variables, shardings, strict=False)
    return (pair for pair in pairs if isinstance(pair[1], jax.sharding.Sharding))


def is_placed_call(equation: _jax.Equation) -> bool:
    """Whether an equation is a `jit` that sets the sharding of an operand or a result."""
    return equation.primitive.name == "jit" and any(requested(equation))
