"""Chooses how an array gets its padding, and how it loses it.

On a CPU the host can do both with no compile. From an accelerator that is a round trip, so each
shape goes that way only until the trips have cost more than compiling a program for it.
"""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import cachetools
import jax

from .. import _host, _jax
from .._host import Move
from .._masking.moves import fit
from .._observe import compiles
from .._observe.tally import Tally
from .._padded import Padded, held_array

HOST_PLATFORMS = frozenset(["cpu"])
LABEL = "pad-or-trim"


@dataclass
class Costs:
    """Guesses at first, then the latest measurements."""

    compile_seconds: float = 0.02
    dispatch_seconds: float = 5e-5


@dataclass
class _Resize:
    lost_seconds: float = 0.0
    compiled: Any = None


costs = Costs()
_resizes: cachetools.LRUCache[Hashable, _Resize] = cachetools.LRUCache(1024)
_lock = threading.Lock()


class Transfers:
    def __init__(self, tally: Tally, may_compile: bool) -> None:
        self._tally = tally
        self.may_compile = may_compile

    def stager(self, leaf: Any, room: tuple[int, ...]) -> Move | None:
        """What turns a leaf like this one into an argument, if it is not one already."""
        if isinstance(leaf, Padded):
            if leaf.capacity == room:
                return _buffer
            on_host = _host.padder(leaf.shape, room, leaf.dtype)
            shape = leaf.shape
            move = self._choose(
                leaf._buffer, room, lambda buffer: on_host(_host.trimmed(buffer, shape))
            )
            return lambda padded: move(padded._buffer)
        if leaf.shape == room:
            return None
        on_host = _host.padder(leaf.shape, room, jax.dtypes.canonicalize_dtype(leaf.dtype, True))
        return self._choose(leaf, room, on_host) if isinstance(leaf, jax.Array) else on_host

    def trimmer(self, like: jax.Array, shape: tuple[int, ...]) -> Move:
        make, data = _host.maker(shape, like), _host.front(shape)
        return self._choose(like, shape, lambda output: make(_host.raw(output)[data]))

    def _choose(self, like: jax.Array, shape: tuple[int, ...], on_host: Move) -> Move:
        if not is_on_accelerator(like):
            return on_host
        key = jax.typeof(like), like.sharding, like.committed, shape, _jax.trace_context()
        is_spread = len(like.devices()) > 1  # a true size need not divide among the devices

        def move(array: jax.Array) -> Any:
            with _lock:
                resize = _resizes.setdefault(key, _Resize())
            worth_it = resize.lost_seconds > costs.compile_seconds
            if resize.compiled is None and worth_it and self.may_compile and not is_spread:
                resize.compiled = self._compile(array, shape)
            if resize.compiled is not None:
                return resize.compiled(array)
            array.block_until_ready()
            start = time.perf_counter()
            result = on_host(array)
            resize.lost_seconds += time.perf_counter() - start - costs.dispatch_seconds
            self._tally.host_round_trips += 1
            return result

        return move

    def _compile(self, array: jax.Array, shape: tuple[int, ...]) -> Any:
        weak_type = jax.typeof(array).weak_type
        start = time.perf_counter()
        with compiles.counted(self._tally, LABEL):
            resize = jax.jit(lambda x: _jax.with_weak_type(fit(x, shape), weak_type))
            compiled = resize.lower(array).compile()
        costs.compile_seconds = time.perf_counter() - start
        compiled(array).block_until_ready()  # the first call is slow
        start = time.perf_counter()
        compiled(array)
        costs.dispatch_seconds = time.perf_counter() - start
        return compiled


def is_on_accelerator(leaf: Any) -> bool:
    array = held_array(leaf)
    return (
        isinstance(array, jax.Array) and next(iter(array.devices())).platform not in HOST_PLATFORMS
    )


def _buffer(padded: Padded) -> jax.Array:
    return padded._buffer
