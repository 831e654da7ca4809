"""A call as plain `jit` would make it, where shapes are the business of an outer trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments.call import Call
from .._jax.source import standing_for
from .._masking.moves import fit
from .._padded import unpadded
from .._tracing import datasize
from .route import Route


def plain_caller(function: Callable[..., Any]) -> Callable[[Call], Any]:
    """What runs a call as `jax.jit(function)` would."""

    def run(leaves: list[Any], call: Call) -> Any:
        return call.flat_function(function)(leaves, call.sizes)

    jitted = jax.jit(standing_for(function, lambda *args: run(*args)), static_argnums=1)

    def call_plainly(call: Call) -> Any:
        leaves = [*map(unpadded, call.leaves)]
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if is_traced and datasize.current.get() is None:
            call.form.require_hashable(call.static)
            try:
                return jitted(leaves, call._replace(leaves=()))
            except datasize.JAX_REFUSALS:  # `grad` has data to offer, but not through `jit`
                pass
        # With no tracer among the arguments one may be in the closure, so nothing is cached.
        return run([x if isinstance(x, jax.Ref) else jnp.asarray(x) for x in leaves], call)

    return call_plainly


def call_padded(call: Call, route_of: Callable[[Call], Route]) -> Any:
    """For a function that needs its padding, which `jnp` can add here."""
    leaves = [jnp.asarray(unpadded(leaf)) for leaf in call.leaves]
    structs = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
    route = route_of(call._replace(leaves=structs))
    program = route.variant.program(route.bucket)
    padded = [fit(x, like.shape) for x, like in zip(leaves, route.padded_inputs(), strict=True)]
    outputs = program([*map(jnp.asarray, program.size_arguments(route.sizes))], (), padded, None)
    shapes = (output.shape_at(route.sizes) for output in program.outputs)
    return program.out_tree.unflatten(map(fit, outputs, shapes))
