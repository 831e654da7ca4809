"""A call that several processes make together.

Whether a process would use a bucket or an exact executable depends on timing, and on what it has
run alone. So the processes vote: a bucket serves the call only if all of them chose that bucket,
and otherwise JAX compiles it exactly.
"""

import dataclasses
import weakref
import zlib
from typing import Any

from ..._engine import processes
from ..._engine.routing.route import Route
from ..._jax.dispatching import Miss
from ..._jax.meshes import devices_of
from ..._observe.tally import label
from ..._program.placements import spread_of

_named: weakref.WeakKeyDictionary[Any, frozenset[Any]] = weakref.WeakKeyDictionary()
"""The devices that each jaxpr names."""


class Vote:
    """Each process casts one vote for each call. With no peers, any choice carries."""

    def __init__(self, peers: tuple[int, ...] = (), call: str = "") -> None:
        self._peers, self._call = peers, call
        self._is_cast = False

    def all_agree_on(self, route: Route | None) -> bool:
        if not self._peers:
            return True
        was_cast, self._is_cast = self._is_cast, True
        return not was_cast and processes.agree(self._peers, self._call, _spelled(route))


_ALONE = Vote()


def with_vote(miss: Miss) -> tuple[Miss, Vote]:
    """Give a call its `Vote`. If other processes share the call, leaving it to JAX votes "exact".

    Such a call is also kept off JAX's fast path. A process on the fast path would not vote, and the
    others would wait for it.
    """
    if not (processes.are_several() and (peers := processes.of(_devices(miss)))):
        return miss, _ALONE
    vote = Vote(peers, f"{miss.name} on the shapes {[x.shape for x in miss.jaxpr.in_avals]}")

    def exactly(*arguments: Any, **_params: Any) -> Any:
        vote.all_agree_on(None)
        return miss.answered(miss.left_to_jax(arguments)[0])

    return dataclasses.replace(miss, _original=exactly), vote


def _devices(miss: Miss) -> frozenset[Any]:
    if (named := _named.get(miss.jaxpr)) is None:
        named = _named[miss.jaxpr] = spread_of(miss.jaxpr).devices
    given = {getattr(each, "sharding", None) for each in miss.arguments}
    return named | devices_of({*given, *miss.shardings})


def _spelled(route: Route | None) -> str:
    if route is None:
        return "exact"
    assert route.variant.trace
    shapes = [each.shape for each in (*route.signature.inputs, *route.variant.trace.outputs)]
    return f"{label(route.rungs)} {zlib.crc32(repr(shapes).encode())}"
