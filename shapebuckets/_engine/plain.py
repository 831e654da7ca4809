"""Runs a call as plain `jit` would, for when an outer trace decides the shapes."""

from typing import Any

import jax
import jax.numpy as jnp

from .._jax.source import standing_for
from .._masking.moves import fit
from .._program.data import datasize
from .arguments.call import Call
from .arguments.leaves import struct
from .methods.exact import as_argument
from .routing.router import Router
from .transfers.padded import unpadded


class PlainFunction:
    """Runs calls as `jax.jit(function)` would."""

    def __init__(self, router: Router) -> None:
        self._router = router
        function = router.definition.function

        def run(leaves: list[Any], call: Call) -> Any:
            return call.flat_function(function)(leaves, call.sizes)

        run.__name__ = run.__qualname__ = router.definition.name
        self._run, self._jitted = run, jax.jit(standing_for(function, run), static_argnums=1)

    def __call__(self, call: Call) -> Any:
        if self._router.definition.methods[0].shows_padding:
            return self._call_padded(call)
        leaves = [*map(unpadded, call.leaves)]
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if is_traced and datasize.current.get() is None:
            call.form.require_hashable(call.static)
            try:
                return self._jitted(leaves, call._replace(leaves=()))
            except datasize.JAX_REFUSALS:  # `grad` has concrete values, but `jit` hides them
                pass
        # Even with no tracer among the arguments, the closure may hold one, so nothing is cached.
        return self._run([*map(as_argument, leaves)], call)

    def _call_padded(self, call: Call) -> Any:
        """For a `pad_to_bucket` function, which must see padding: pad and trim with JAX ops."""
        leaves = [*map(as_argument, call.leaves)]
        route = self._router.route_of(call._replace(leaves=[struct(jax.typeof(x)) for x in leaves]))
        program = route.variant.program(route.bucket)
        padded = [fit(x, like.shape) for x, like in zip(leaves, route.padded_inputs(), strict=True)]
        sizes = [*map(jnp.asarray, program.size_arguments(route.sizes))]
        outputs = program(sizes, (), padded, None, False)
        shapes = (output.shape_at(route.sizes) for output in program.outputs)
        return program.out_tree.unflatten(map(fit, outputs, shapes))
