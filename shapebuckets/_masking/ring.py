"""Moves rows between the shards of an axis, so that no device ever holds more than two shards.

Padding at the end of an axis and padding at the end of each shard are different layouts. With six
rows on two devices, and room for eight:

    [a b c d | e f . .]     four rows on each device
    [a b c . | d e f .]     three rows on each device
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import host_arrays


def regroup(block: jax.Array, axis: int, names: tuple[str, ...], held: Any, wanted: Any) -> Any:
    """Inside `shard_map`: go from `held` rows on each device to `wanted`, and then zeros.

    Both counts may be traced. The blocks travel round a ring, only as far as any row must go.
    """
    if host_arrays.is_key(block.dtype):
        bits = regroup(jax.random.key_data(block), axis, names, held, wanted)
        return host_arrays.wrapped(bits, block.dtype)
    if not block.size:
        return block
    count, own = lax.axis_size(names), lax.axis_index(names)
    held, wanted = jnp.int32(held), jnp.int32(wanted)
    # To hold more rows each, devices take them from those after them; to hold fewer, from before.
    step = jnp.where(wanted > held, 1, -1)
    gap, most = abs(wanted - held), jnp.maximum(jnp.maximum(wanted, held), 1)
    farthest = ((count - 1) * gap + most - 1) // most
    row = lax.iota(np.int32, block.shape[axis])

    def take_own_rows(distance: Any, visitor: jax.Array, result: jax.Array) -> jax.Array:
        owner = (own + step * distance) % count
        index = own * wanted + row - owner * held
        is_here = (row < wanted) & (index >= 0) & (index < held)
        rows = jnp.take(visitor, index, axis, mode="clip")
        return lax.select(lax.broadcast_in_dim(is_here, rows.shape, [axis]), rows, result)

    # `ppermute` counts devices in the mesh's order of axes, whatever order it is given them in.
    mesh = jax.sharding.get_abstract_mesh()
    ordered = tuple(name for name in mesh.axis_names if name in names)
    grid = np.arange(count).reshape([mesh.shape[name] for name in ordered])
    ring = grid.transpose([*map(ordered.index, names)]).ravel().tolist()

    def pass_on(by: int) -> Any:
        pairs = [(ring[(i + by) % count], ring[i]) for i in range(count)]
        return lambda visitor: lax.ppermute(visitor, ordered, pairs)

    def advance(distance: Any, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        visitor = lax.cond(step > 0, pass_on(1), pass_on(-1), state[0])
        return visitor, take_own_rows(distance, visitor, state[1])

    first = take_own_rows(0, block, jnp.zeros_like(block))
    return lax.fori_loop(jnp.int32(1), farthest + 1, advance, (block, first))[1]
