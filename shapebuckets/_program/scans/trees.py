"""Runs a scan's combining function over a whole axis, forwards or for a gradient.

The axis may end in padding. No true element is ever computed from it, and no cotangent leaves it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ... import _jax
from ..._jax import scans

T = TypeVar("T")
Arrays = list[jax.Array]
Flags = tuple[bool, ...]
Join = Callable[[Arrays, Arrays, jax.Array], Arrays]
"""Takes the early and late halves of some pairs, and a vector that is False for padding pairs."""

PREFIXES = "prefixes"
"""The tree of `associative_scan`."""
TOTAL = "total"
"""The tree of a product's derivative. It leaves an axis of length 1."""


class Pullback(NamedTuple):
    """The transpose of a combining function, for when only some results have a cotangent."""

    takes: Flags
    """Which linear leaves have a cotangent."""
    gives: Flags
    """Which of the linear constants, early leaves and late leaves then get a cotangent."""
    jaxpr: _jax.Jaxpr
    """A function of the known constants, early leaves and late leaves, and the cotangents."""


@dataclass(frozen=True)
class Tree:
    kind: str
    axis: int
    evaluate: Callable[[_jax.Jaxpr, Arrays], Arrays]
    length: jax.Array | None = None
    """How many elements are true, if the rest is padding. There are at least two."""
    needs_true_pairs: bool = False
    """Whether the function must not even run on padding."""

    def combine(self, jaxpr: _jax.Jaxpr, consts: Arrays, leaves: Arrays) -> Arrays:
        def join(early: Arrays, late: Arrays, is_true: jax.Array) -> Arrays:
            return self._map(jaxpr, consts, self._pairs(leaves, early, late, is_true))

        return self._walk(join, leaves)

    def transpose(
        self,
        known: _jax.Jaxpr,
        pullbacks: Sequence[Pullback],
        consts: tuple[Arrays, Arrays],
        leaves: tuple[Arrays, Arrays],
        cotangents: Arrays,
    ) -> Arrays:
        """The cotangents of the linear constants and leaves.

        `consts` and `leaves` are each `(known, linear)`, and only the types of the linear arrays
        matter. JAX transposes the tree of joins, and `pullbacks` transpose each join. The first
        pullback says which results the `cotangents` are for.
        """
        count = len(leaves[0])

        def join(linear_consts: Arrays, early: Arrays, late: Arrays, is_true: jax.Array) -> Arrays:
            pairs = self._pairs(leaves[0], early[:count], late[:count], is_true)
            saved = consts[0], pairs, is_true
            linear = linear_step(saved, linear_consts, early[count:], late[count:])
            return [*(self._map(known, consts[0], pairs) if count else ()), *linear]

        def run(linear_consts: Arrays, linear_leaves: Arrays) -> Arrays:
            results = self._walk(lambda *a: join(linear_consts, *a), [*leaves[0], *linear_leaves])
            return chosen(results[count:], pullbacks[0].takes)

        linear_step = self._step_with_transpose(pullbacks, len(consts[1]))
        zeros = jax.tree.map(jnp.zeros_like, (consts[1], leaves[1]))
        return jax.tree.leaves(jax.vjp(run, *zeros)[1](cotangents))

    def _step_with_transpose(self, pullbacks: Sequence[Pullback], const_count: int) -> Any:
        """A stand-in for the linear part of a join. Only its transpose is used, not its results."""

        @jax.custom_vjp
        def step(_saved: Any, _consts: Arrays, _early: Arrays, late: Arrays) -> Arrays:
            return late

        def forward(*arguments: Any) -> tuple[Arrays, Any]:
            saved, _, _, late = jax.tree.map(lambda each: each.value, arguments)
            return late, saved

        def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
            consts, pairs, is_true = saved
            # A zero that is not left out would cost time, and make NaN of an infinite slope.
            given = tuple(type(each) is not SymbolicZero for each in cotangents)
            takes, gives, jaxpr = next(p for p in pullbacks if union(p.takes, given) == p.takes)
            arrays = [
                x if type(x) is not SymbolicZero else jnp.zeros(x.shape, x.dtype)
                for x in chosen(cotangents, takes)
            ]
            summed = sum(gives[:const_count])
            axes = [0] * summed + [self.axis] * (sum(gives) - summed)
            found = self._map(jaxpr, consts, [*pairs, *arrays], axes)
            if self.length is not None:
                found = [_select(is_true, axis, x, 0) for axis, x in zip(axes, found, strict=True)]
            results = placed([*(x.sum(0) for x in found[:summed]), *found[summed:]], gives)
            middle = const_count + len(cotangents)
            return None, results[:const_count], results[const_count:middle], results[middle:]

        step.defvjp(forward, backward, symbolic_zeros=True)
        return step

    def _map(self, jaxpr: _jax.Jaxpr, consts: Arrays, pairs: Arrays, axes: Any = None) -> Arrays:
        def one(*elements: jax.Array) -> Arrays:
            return self.evaluate(jaxpr, [*consts, *elements])

        return jax.vmap(one, self.axis, self.axis if axes is None else axes)(*pairs)

    def _pairs(self, leaves: Arrays, early: Arrays, late: Arrays, is_true: jax.Array) -> Arrays:
        """The first two elements are a pair at any length, so they can stand in for padding."""
        if not self.needs_true_pairs:
            return [*early, *late]
        return [
            _select(is_true, self.axis, x, lax.index_in_dim(leaf, position, self.axis))
            for position, side in enumerate([early, late])
            for x, leaf in zip(side, leaves, strict=True)
        ]

    def _walk(self, join: Join, leaves: Arrays) -> Arrays:
        if self.kind == TOTAL:
            return _total(join, leaves, self.axis, self.length)
        room = leaves[0].shape[self.axis]
        return _prefixes(join, leaves, self.axis, room if self.length is None else self.length)


def _prefixes(join: Join, leaves: Arrays, axis: int, length: Any) -> Arrays:
    """JAX builds each prefix in the same way at any length, so its own scan serves for padding."""

    def join_flagged(early: Arrays, late: Arrays) -> Arrays:
        is_true = late[-1]  # if the late half is, so is all that comes before it
        if not is_true.size:
            return late
        return [*join(early[:-1], late[:-1], is_true.ravel()), is_true]

    positions = lax.broadcasted_iota(np.int32, (*[1] * axis, leaves[0].shape[axis]), axis)
    with scans.as_usual():
        results: Arrays = lax.associative_scan(
            join_flagged, [*leaves, positions < length], axis=axis
        )
    return results[:-1]


def _total(join: Join, leaves: Arrays, axis: int, length: jax.Array | None) -> Arrays:
    """Joins element `i` of the first half with element `i` of the second, until one is left."""
    room = leaves[0].shape[axis]
    is_data = jnp.ones(room, bool)
    if length is not None:
        sources = _paired_by_halves(length, room)
        leaves, is_data = [jnp.take(x, sources, axis, mode="clip") for x in leaves], sources < room
    while (room := is_data.shape[0]) > 1:
        halves = [(room + 1) // 2] * 2
        sides = [lax.split(_lengthened(x, axis, room % 2), halves, axis) for x in leaves]
        early, late = map(list, zip(*sides, strict=True))
        is_data, is_true = lax.split(_lengthened(is_data, 0, room % 2), halves)
        joined = zip(join(early, late, is_true), early, strict=True)
        leaves = [_select(is_true, axis, both, alone) for both, alone in joined]
    return leaves


def _paired_by_halves(length: jax.Array, room: int) -> jax.Array:
    """Indices that spread out the true elements, so that halving the padded axis pairs them.

    The pairs are the same as in halving `length` elements. For a length of 6 the indices are 0 1 2
    _ 3 4 5 _, with `room` in the gaps. XLA would be slow to split at traced positions.
    """
    levels = (room - 1).bit_length()
    places = lax.iota(np.int32, 2**levels)

    def add_level(bit: jax.Array, sources: jax.Array) -> jax.Array:
        whole = ((length - 1) >> (levels - 1 - bit)) + 1
        sources += (whole + 1) // 2 * (places >> bit & 1)
        return jnp.where(sources < whole, sources, room)

    # Unrolled, XLA would copy these steps into each operation that reads them.
    sources: jax.Array = lax.fori_loop(0, levels, add_level, jnp.zeros_like(places))
    return sources


def _lengthened(x: jax.Array, axis: int, by: int) -> jax.Array:
    return jnp.pad(x, [(0, by * (i == axis)) for i in range(x.ndim)]) if by else x


def _select(flags: jax.Array, axis: int, x: jax.Array, otherwise: Any) -> jax.Array:
    mask = lax.broadcast_in_dim(flags, x.shape, [axis])
    return lax.select(mask, x, jnp.broadcast_to(jnp.asarray(otherwise, x.dtype), x.shape))


def chosen(items: Iterable[T], flags: Iterable[bool], wanted: bool = True) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def placed(items: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    """The inverse of `chosen`, with None in the other places."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def union(*rows: Iterable[bool]) -> Flags:
    return tuple(map(any, zip(*rows, strict=True)))
