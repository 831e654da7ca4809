"""Chooses how an array gets its padding, and how it loses it."""

from typing import Any

import jax

from .. import _host
from .._host import Move
from .._padded import Padded


class Transfers:
    def stager(self, leaf: Any, room: tuple[int, ...]) -> Move | None:
        """What turns a leaf like this one into an argument, if it is not one already."""
        if isinstance(leaf, Padded):
            if leaf.capacity == room:
                return _buffer
            pad = _host.padder(leaf.shape, room, leaf.dtype)
            return lambda padded: pad(padded.unpad())
        if leaf.shape == room:
            return None
        return _host.padder(leaf.shape, room, jax.typeof(leaf).dtype)

    def trimmer(self, like: jax.Array, shape: tuple[int, ...]) -> Move:
        make, data = _host.maker(shape, like), _host.front(shape)
        return lambda output: make(_host.raw(output)[data])


def _buffer(padded: Padded) -> jax.Array:
    return padded._buffer
