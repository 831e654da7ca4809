"""Pads and trims an array that spans devices, on the host: shard by shard, compiling nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ... import _jax
from ..._jax import host_arrays
from ..._jax.host_arrays import Move
from ..._jax.meshes import Shape, fitted

Box = tuple[tuple[int, int], ...]
"""Where a shard starts and stops, along each axis of the whole array."""


def resizer(like: jax.Array, shape: Shape) -> Move:
    """Cut or zero-pad the end of each axis. All rows that change shards must be in this process."""
    sharding = fitted(like.sharding, shape)
    sources = {box: i for i, box in enumerate(_boxes(like.sharding, like.shape))}
    targets = _boxes(sharding, shape)
    copies: dict[Box, list[Any]] = {
        target: [(i, *found) for box, i in sources.items() if (found := _overlap(box, target))]
        for target in targets
    }

    def resize(shards: Sequence[np.ndarray]) -> list[np.ndarray]:
        made = {}  # replicas share one buffer
        for target, parts in copies.items():
            made[target] = _zeros([stop - start for start, stop in target], shards[0])
            for i, taken, written in parts:
                made[target][written] = shards[i][taken]
        return [made[target] for target in targets]

    return _by_shards(like, shape, sharding, resize)


def each_resizer(like: jax.Array, shape: Shape) -> Move:
    """Cut or zero-pad the end of each shard, so that no row changes shards."""
    part = like.sharding.shard_shape(shape)
    kept = host_arrays.front(tuple(map(min, part, like.sharding.shard_shape(like.shape))))

    def resize(shard: np.ndarray) -> np.ndarray:
        resized = _zeros(part, shard)
        resized[kept] = shard[kept]
        return resized

    return _by_shards(like, shape, like.sharding, lambda shards: [*map(resize, shards)])


def repeated(array: jax.Array, shape: Shape) -> Any:
    """A copy in which each shard is repeated or cut, for a run whose result does not matter."""
    part = array.sharding.shard_shape(shape)
    return _by_shards(
        array, shape, array.sharding, lambda shards: [host_arrays.repeated(x, part) for x in shards]
    )(array)


def _by_shards(
    like: jax.Array, shape: Shape, sharding: Any, change: Callable[..., list[np.ndarray]]
) -> Move:
    """`change` maps this process's shards to the new ones, both in the order of their devices."""
    if host_arrays.is_key(like.dtype):
        bits, dtype = jax.random.key_data(like), like.dtype
        move = _by_shards(bits, (*shape, *bits.shape[like.ndim :]), sharding, change)
        return lambda keys: host_arrays.wrapped(move(jax.random.key_data(keys)), dtype)
    make = _jax.shards_maker(shape, sharding, like)
    return lambda array: make(change([np.asarray(each.data) for each in array.addressable_shards]))


def _zeros(shape: Sequence[int], like: np.ndarray) -> np.ndarray:
    return np.zeros((*shape, *like.shape[len(shape) :]), like.dtype)  # keys have more axes


def _boxes(sharding: Any, shape: Shape) -> list[Box]:
    return [
        tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))
        for index in sharding.addressable_devices_indices_map(shape).values()
    ]


def _overlap(a: Box, b: Box) -> tuple[tuple[slice, ...], ...] | None:
    """The part that two boxes share, as an index into each."""
    shared = [(max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True)]
    if any(start >= stop for start, stop in shared):
        return None
    return tuple(
        tuple(slice(lo - at, hi - at) for (lo, hi), (at, _) in zip(shared, box, strict=True))
        for box in (a, b)
    )
