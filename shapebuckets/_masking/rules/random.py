"""Random bits. Threefry counts by flat index, so a longer flat draw begins with the shorter."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..moves import aligned, merge, unmerge
from ..operand import Operand
from ..size import Shape, Unmaskable, capacities, length, varies
from ..step import Step, require_fixed
from ..table import rule
from .elementwise import elementwise

_LIMIT = "keys other than threefry, or `jax_threefry_partitionable=False`"


def _require_threefry(keys: Operand, drawn: Shape) -> None:
    if not _jax.is_threefry(keys.dtype):
        raise Unmaskable(f"the bits of {keys.dtype} depend on the whole shape", "use threefry keys")
    if varies(*drawn) and not jax.threefry_partitionable.value:
        raise Unmaskable(
            "the bits depend on the whole shape", "turn `jax_threefry_partitionable` on"
        )


@rule("philox2x32 philox4x32 random_clone random_fold_in random_seed threefry2x32 threefry4x32")
def key_by_key(step: Step, *operands: Operand, **_: Any) -> Any:
    return elementwise(step, *operands)


@rule("random_unwrap")
def unwrap(step: Step, keys: Operand) -> Any:
    return step.bind(keys.array)


@rule("random_wrap")
def wrap(step: Step, bits: Operand, **_: Any) -> Any:
    require_fixed(bits.shape[len(step.shape) :], "the length of a key")
    return step.bind(bits.array)


@rule("random_bits random_split raw_bits", limit=_LIMIT)
def draw(step: Step, keys: Operand, *, shape: Shape, **_: Any) -> Any:
    _require_threefry(keys, shape)
    if not varies(*shape[1:]):
        return step.bind(keys.array)
    flat = step.bind(keys.array, shape=(math.prod(capacities(shape)),))
    return jax.tree.map(lambda bits: unmerge(bits, keys.ndim, shape), flat)


@rule("random_gamma", limit=_LIMIT)
def gamma(step: Step, keys: Operand, alpha: Operand, **_: Any) -> jax.Array:
    """Each key is split once for each element that it serves, by flat index."""
    drawn = alpha.shape[keys.ndim :]
    _require_threefry(keys, drawn)
    # The sampler loops until it accepts a draw, which might never happen for garbage.
    flat = merge(alpha.filled(1), keys.ndim, drawn)
    return unmerge(step.bind(aligned(keys, alpha.shape).array, flat), keys.ndim, drawn)


@rule("iota_2x32_shape", limit="over 2³² elements")
def flat_positions(step: Step, *, shape: Shape, out_sharding: Any = None) -> list[jax.Array]:
    """The high and the low half of each element's flat index, which threefry counts by."""
    padded = capacities(shape)
    if math.prod(padded) > 2**32:
        raise Unmaskable("its flat indices need more than 32 bits")
    low = lax.full(padded, 0, np.uint32)
    for axis, dim in enumerate(shape):
        low = low * jnp.asarray(length(dim)).astype(np.uint32) + lax.broadcasted_iota(
            np.uint32, padded, axis
        )
    return [lax.full(padded, 0, np.uint32), low]
