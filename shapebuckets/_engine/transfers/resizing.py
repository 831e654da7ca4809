"""Pads and trims a JAX array where it is, with the fewest compiles that this allows.

On a CPU the host does it, and nothing compiles. An accelerator needs a small program for each pair
of shapes, since an executable takes one shape and gives one. Every function shares those programs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import cachetools
import jax
import numpy as np
from jax import lax

from ... import _jax
from ..._errors import CompileForbiddenError
from ..._jax import host_arrays
from ..._jax.devices import own_layout
from ..._jax.host_arrays import Move
from ..._jax.meshes import Shape, fitted, is_spread, mesh_axes, shard_count
from ..._masking.ring import regroup
from ..tuning import prices
from . import shards

_programs: cachetools.LRUCache[Hashable, Any] = cachetools.LRUCache(4096)
_lost: cachetools.LRUCache[Hashable, float] = cachetools.LRUCache(4096)
"""The seconds that round trips have cost, for each program that is not compiled."""
_lock = threading.Lock()


class Account(Protocol):
    """Says whether a resize may compile, and counts its compiles and round trips to the host."""

    @property
    def may_compile(self) -> Callable[[], bool]: ...
    @property
    def is_thrifty(self) -> bool:
        """Whether a shape goes through the host until its trips have cost a compile."""

    def compiling(self) -> AbstractContextManager[None]: ...
    def note_round_trip(self) -> None: ...


def resizer(like: jax.Array, shape: Shape, account: Account) -> Move:
    """A function that cuts or zero-pads the end of each axis of an array like this one."""
    if not like.is_fully_addressable and (axes := _split_and_resized(like, shape)):
        return _across_processes(like, shape, axes, account)
    on_host = shards.resizer(like, shape) if is_spread(like) else host_arrays.resizer(like, shape)
    fit = functools.partial(_fit, shape=shape)
    return _on_device_if_possible(
        like, ("fit", shape), fit, fitted(like.sharding, shape), on_host, account
    )


def _on_device_if_possible(
    like: jax.Array, job: Hashable, on_device: Move, sharding: Any, on_host: Move, account: Account
) -> Move:
    """Where compiles are forbidden, an array on an accelerator makes a round trip to the host."""
    if not host_arrays.is_on_accelerator(like) or like.sharding.memory_kind == "pinned_host":
        return on_host
    key, sharding = _key(like, job), sharding if like.committed else None
    nbytes = like.size * like.dtype.itemsize

    def move(array: jax.Array) -> Any:
        program = _known(key)
        if program is None and account.may_compile() and _has_earned(key, account, nbytes):
            with contextlib.suppress(CompileForbiddenError):
                program = _program(key, account, on_device, sharding, array)
        if program is not None:
            return program(array)
        account.note_round_trip()
        return on_host(array)

    return move


def _has_earned(key: Hashable, account: Account, nbytes: int) -> bool:
    """Note one more trip that a program would save, and say whether to compile that program."""
    if not account.is_thrifty:
        return True
    with _lock:
        lost = _lost[key] = _lost.get(key, 0) + prices.copy_seconds(nbytes, is_on_accelerator=True)
    return lost > prices.RESIZING_COMPILE


def _fit(array: jax.Array, shape: Shape) -> Any:
    if host_arrays.is_key(array.dtype):
        bits = jax.random.key_data(array)
        resized = _fit(bits, (*shape, *bits.shape[array.ndim :]))
        return host_arrays.wrapped(resized, array.dtype)
    kind = jax.typeof(array)
    widths = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]

    def pad(x: jax.Array) -> jax.Array:
        return _jax.with_weak_type(lax.pad(x, np.zeros((), x.dtype), widths), kind.weak_type)

    if not kind.sharding.mesh.explicit_axes:
        return pad(array)
    return jax.sharding.auto_axes(pad, out_sharding=fitted(kind.sharding, shape))(array)


def _split_and_resized(like: jax.Array, shape: Shape) -> list[int]:
    changed = (axis for axis, length in enumerate(shape) if length != like.shape[axis])
    return [axis for axis in changed if shard_count(like.sharding, axis) > 1]


def _across_processes(like: Any, shape: Shape, axes: list[int], account: Account) -> Move:
    """Resize an array whose rows must move between processes, which needs a compiled program.

    Each shard first gets room for both shapes, so one program serves a whole bucket. That program
    is compiled even if compiles are forbidden, since the other processes will run it.
    """
    sharding = fitted(like.sharding, shape)
    spec, room = sharding.spec, tuple(map(max, like.shape, shape))
    counts = [shard_count(sharding, axis) for axis in axes]
    rows = np.array(
        [(like.shape[a] // k, shape[a] // k) for a, k in zip(axes, counts, strict=True)]
    )

    def in_each_shard(block: jax.Array, rows: jax.Array) -> jax.Array:
        for i, axis in enumerate(axes):
            if names := mesh_axes(spec, axis):
                block = regroup(block, axis, names, rows[i, 0], rows[i, 1])
        return block

    def program(array: jax.Array, rows: jax.Array) -> Any:
        specs = {"in_specs": (spec, jax.P()), "out_specs": spec}
        return jax.shard_map(in_each_shard, mesh=sharding.mesh, **specs)(array, rows)

    def resize_each(array: jax.Array, shape: Shape) -> Any:
        if array.shape == shape:
            return array
        fit = functools.partial(_fit, shape=sharding.shard_shape(shape))
        each = jax.shard_map(fit, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
        on_host, job = shards.each_resizer(array, shape), ("fit each shard", shape)
        return _on_device_if_possible(array, job, each, sharding, on_host, account)(array)

    def move(array: jax.Array) -> Any:
        if array.sharding != sharding:  # the true length does not divide
            key = _key(array, "replicate", sharding)
            array = _program(key, account, lambda x: x, sharding, array)(array)
        array, given = resize_each(array, room), rows.astype(np.int32)
        run = _program(_key(array, "regroup", *axes), account, program, sharding, array, given)
        return resize_each(run(array, given), shape)

    return move


def _key(array: jax.Array, *job: Hashable) -> Hashable:
    kind = jax.typeof(array), array.sharding, array.committed
    return *job, *kind, _jax.jit_key(), own_layout(array)


def _known(key: Hashable) -> Any:
    with _lock:
        return _programs.get(key)


def _program(
    key: Hashable, account: Account, function: Callable[..., Any], sharding: Any, *args: Any
) -> Any:
    if (compiled := _known(key)) is None:

        def pad_or_trim(*arrays: Any) -> Any:
            return function(*arrays)

        with account.compiling():
            compiled = jax.jit(pad_or_trim, out_shardings=sharding).lower(*args).compile()
        with _lock:
            _programs[key] = compiled
    return compiled
