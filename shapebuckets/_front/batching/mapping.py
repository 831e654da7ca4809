"""`f.map`: groups examples by bucket, and runs each group in batches."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..._engine import batches
from ..._engine.arguments.examples import Examples, FlatMapCall
from ..._engine.engine import Engine
from ..._engine.routing.route import Key, Route
from ..._engine.routing.supervision import current_supervisor
from ..._engine.tuning.costs import costs_of
from ..._jax import jit_is_disabled, outside_any_trace
from ..._sizes.region import all_hold
from ..threads import run_together
from .slots import batch_for, batch_sizes, is_worth_a_thread, slots_for

# A byte of an example's own arguments costs this many bytes of shared weights. A key-value cache is
# read in many small matrix products, which are slower for each byte.
_COST_OF_OWN_BYTES = 2

_Example = tuple[int, Route, list[Any]]
"""An example's index, its route, and the leaves that it does not share with other examples."""


def map_examples(
    engine: Engine, examples: Examples, max_batch: int, call: Callable[..., Any]
) -> list[Any]:
    """`call(args, kwargs)` makes the calls that are not batched."""
    if examples.count > 1 and (shared := engine.parameters.donated - examples.names):
        raise ValueError(
            f"{min(shared)!r} is donated, so the examples cannot share it; "
            "mark it with sb.each, or do not donate it"
        )
    results: dict[int, Any] = {}
    if min(examples.count, max_batch) > 1 and outside_any_trace() and not jit_is_disabled():
        whole = examples.whole() if examples.count <= max_batch else None
        if whole and (served := batches.call_warm(engine, whole, max_batch)):
            return served  # type: ignore[no-any-return]
        pieces = [*_pieces(engine, examples, max_batch)]
        if len(pieces) > 1 and sum(piece.may_overlap for piece in pieces) > 1:
            results = _two_at_a_time([piece for piece in pieces if piece.may_overlap])
            pieces = [piece for piece in pieces if not piece.may_overlap]
        for piece in pieces:
            results |= piece.run(whole)
    return [
        results[i] if i in results else call(*examples.arguments(i)) for i in range(examples.count)
    ]


def _pieces(engine: Engine, examples: Examples, max_batch: int) -> Iterator["_Piece"]:
    for group in _merged(_grouped(engine, examples), examples, max_batch):
        if (route := group[0][1]).can_batch:
            ends = itertools.accumulate(batch_sizes(route, len(group), max_batch), initial=0)
            for start, end in itertools.pairwise(ends):
                yield _Piece(engine, examples, group[start:end], max_batch)


def _two_at_a_time(pieces: Sequence["_Piece"]) -> dict[int, Any]:
    """JAX runs the calls of one thread in turn, so overlapping them takes two threads."""
    results: dict[int, Any] = {}
    jobs = [functools.partial(lambda piece: results.update(piece.run()), each) for each in pieces]
    run_together(jobs, 2, "shapebuckets-map")
    return results


def result_trees(engine: Engine, examples: Examples) -> list[Any]:
    """The tree that each of the examples' programs returns, or None if only a run can show it."""
    routes = {
        (route.key, route.binding): i
        for i, (route, _) in enumerate(batches.routes(engine, examples))
    }
    outlines = (engine.outline(examples.call(i)) for i in routes.values())
    return [None if route.variant.assumptions or not x else x.out_tree for route, x in outlines]


def _grouped(engine: Engine, examples: Examples) -> list[list[_Example]]:
    by_key: defaultdict[Key, list[_Example]] = defaultdict(list)
    # A key is slow to hash, and routes that differ only in their sizes mostly share one `Bucket`.
    by_bucket: dict[int, list[_Example]] = {}
    for index, (route, leaves) in enumerate(batches.routes(engine, examples)):
        if (group := by_bucket.get(id(route.bucket))) is None:
            group = by_bucket[id(route.bucket)] = by_key[route.key]
        group.append((index, route, leaves))
    return list(by_key.values())


def _merged(
    groups: list[list[_Example]], examples: Examples, max_batch: int
) -> list[list[_Example]]:
    """Move examples with growing key-value caches to a larger bucket, if one batch is cheaper.

    The larger bucket is one that this `map` already uses. A light step is one whose time goes to
    reading its arguments, and each extra batch reads the shared arguments again. A moved cache is
    copied once, and then keeps the larger capacity.
    """
    growing = [g for g in groups if len(g) < max_batch and _is_light_step(g[0][1])]
    if len(growing) < 2:
        return groups
    mapped = {id(g): examples.leaves(g[0][0])[1] for g in growing}
    growing.sort(key=lambda g: -_bytes(g[0][1], mapped[id(g)]))
    for index, small in enumerate(growing):
        for large in filter(None, reversed(growing[:index])):
            if _may_join(small, large[0][1]) and _pays(small, large, mapped[id(small)], max_batch):
                bucket = large[0][1].bucket
                large += [(i, dataclasses.replace(r, bucket=bucket), own) for i, r, own in small]
                large.sort(key=lambda example: example[0])  # a kept plan has them in order
                small.clear()
                break
    return [*filter(None, groups)]


def _is_light_step(route: Route) -> bool:
    return bool(route.variant.growth) and costs_of(route.variant).is_light_step


def _may_join(group: list[_Example], host: Route) -> bool:
    route, growth = group[0][1], host.bucket.growth
    if route.variant is not host.variant or route.is_for_one_size or not route.can_batch:
        return False
    growing, rungs = {name for guard in growth for name in guard.expr.variables}, dict(host.rungs)
    return all(
        0 < rung <= rungs[name] if name in growing else rung == rungs[name]
        for name, rung in route.rungs
    ) and all(all_hold(growth, each.sizes) for _, each, _ in group)


def _pays(
    small: list[_Example], large: list[_Example], mapped: Sequence[int], max_batch: int
) -> bool:
    def own_bytes(count: int, route: Route) -> int:
        return slots_for(count, max_batch) * _bytes(route, mapped)

    count, route, host = len(small) + len(large), small[0][1], large[0][1]
    added = own_bytes(count, host) - own_bytes(len(large), host) - own_bytes(len(small), route)
    every = _bytes(host, range(len(host.signature.inputs))) + costs_of(host.variant).constant_bytes
    shared = every - _bytes(host, mapped)
    return count <= max_batch and added * _COST_OF_OWN_BYTES <= shared


def _bytes(route: Route, positions: Iterable[int]) -> int:
    lengths, inputs = dict(route.bucket.rungs), map(route.signature.inputs.__getitem__, positions)
    return sum(x.bytes_at(lengths) for x in inputs)


class _Piece:
    """Examples of one bucket that run together."""

    def __init__(
        self, engine: Engine, examples: Examples, group: list[_Example], max_batch: int
    ) -> None:
        self._engine, self._examples, self._max_batch = engine, examples, max_batch
        self._indices, self._routes, own_leaves = zip(*group, strict=True)
        self._batch = None
        if len(group) > 1:
            self._leaves, mapped = examples.leaves(self._indices[0])
            signature, slots = self._routes[0].signature, slots_for(len(group), max_batch)
            self._batch = batch_for(
                signature, slots, mapped, self._leaves, engine.definition.returns
            )
            for position, column in zip(mapped, zip(*own_leaves, strict=True), strict=True):
                self._leaves[position] = list(column)

    @functools.cached_property
    def may_overlap(self) -> bool:
        """Only a plain run goes to another thread, and never a trace, a compile or a donation."""
        route = self._routes[0]
        return (
            is_worth_a_thread(route, len(self._routes))
            and not (route.variant.learned or route.variant.assumptions or route.signature.donated)
            and self._engine.compiler.is_compiled(
                route.batched(self._batch) if self._batch else route
            )
        )

    def run(self, whole: FlatMapCall | None = None) -> dict[int, Any]:
        """Results by index; none if these examples must run one by one."""
        if self._batch is None:
            (index,) = self._indices
            arguments = self._examples.arguments(index)
            return {index: self._engine.call(*arguments, current_supervisor())}
        keep_for = (
            (whole, self._max_batch) if whole and len(self._indices) == whole.examples else None
        )
        results = batches.call(self._engine, self._routes, self._batch, self._leaves, keep_for)
        return {} if results is None else dict(zip(self._indices, results, strict=True))
