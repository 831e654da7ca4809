"""The last resort: the function at its exact shape, just as `jit` would run it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import _jax
from ..._masking.program import Program
from ..._program.trace import ArrayType, FlatFunction
from ..._sizes.region import Bucket
from ..transfers.padded import unpadded
from . import Method, Request, Variant


class Exact(Method):
    name = "exact"
    pads = False

    def trace(self, request: Request, known: Sequence[Variant]) -> Variant:
        program = functools.partial(_ExactProgram, request.subject.function)
        return Variant(self, program)


class _ExactProgram(Program):
    def __init__(self, function: FlatFunction, bucket: Bucket) -> None:
        self._function = function
        self._sizes = dict(bucket.rungs)

    def __call__(self, _sizes: Any, _constants: Any, leaves: Any, *_: Any) -> list[Any]:
        results, self.out_tree = jax.tree.flatten(self._function(leaves, self._sizes))
        arrays = filter(_jax.is_array_like, results)  # JAX has a good error for the rest
        self.outputs = [ArrayType.of(jax.typeof(array)) for array in arrays]
        return results


def run_eagerly(function: FlatFunction, leaves: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """Operation by operation, so that a size that depends on data has its value."""
    return jax.tree.map(jnp.asarray, function([*map(as_argument, leaves)], sizes))


def as_argument(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Ref) else jnp.asarray(unpadded(leaf))
