"""The fallback: the user's function at its exact shape, just as `jit` would run it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _jax
from .._masking.program import SizeArguments
from .._padded import unpadded
from .._tracing.trace import ArrayType, FlatFunction


class ExactProgram:
    size_arguments = SizeArguments(())
    constants: Sequence[Any] = ()
    reported: Sequence[Any] = ()
    assumptions: Sequence[Any] = ()
    poison: jax.Array | None = None
    out_tree: Any
    outputs: Sequence[ArrayType]

    def __init__(self, function: FlatFunction, sizes: Mapping[str, int]) -> None:
        self._function = function
        self._sizes = sizes

    def __call__(self, _sizes: Any, _constants: Any, leaves: Sequence[Any], /) -> list[Any]:
        results, self.out_tree = jax.tree.flatten(self._function(leaves, self._sizes))
        arrays = filter(_jax.is_array_like, results)  # JAX has a good error for the rest
        self.outputs = [ArrayType.of(jax.typeof(array)) for array in arrays]
        return results


def run_eagerly(function: FlatFunction, leaves: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """Operation by operation, so that `sb.prefix` and `sb.compress` see concrete data."""
    with jax.disable_jit():
        result = function([jnp.asarray(unpadded(leaf)) for leaf in leaves], sizes)
        return jax.tree.map(jnp.asarray, result)
