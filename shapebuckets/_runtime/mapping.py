"""`f.map`: groups examples by bucket, and runs each group in batches."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .._arguments.examples import Examples
from .._jax import jit_is_disabled, outside_any_trace
from .._sizes.region import all_hold
from .cache import Key
from .compiler import Compiler
from .route import Route
from .supervision import current_supervisor

MAX_BATCH = 64
# A cache is read in many small products, which are slower for each byte than those of weights.
_COST_OF_OWN_BYTES = 2

_Example = tuple[int, Route, list[Any]]
"""Its index, its route, and the leaves that it does not share with the others."""


def batch_slots(examples: int, max_batch: int) -> int:
    return min(1 << (examples - 1).bit_length(), max_batch)


def map_examples(compiler: Compiler, examples: Examples, max_batch: int) -> list[Any]:
    if examples.count > 1 and (shared := compiler.parameters.donated - examples.names):
        raise ValueError(
            f"{min(shared)!r} is donated, so the examples cannot share it; "
            "mark it with sb.each, or do not donate it"
        )
    results: dict[int, Any] = {}
    if min(examples.count, max_batch) > 1 and outside_any_trace() and not jit_is_disabled():
        for group in _merged(_grouped(compiler, examples), examples, max_batch):
            for start in range(0, len(group), max_batch):
                results |= _run(compiler, examples, group[start : start + max_batch], max_batch)
    supervisor = current_supervisor()
    return [
        results[i] if i in results else compiler.call(*examples.arguments(i), supervisor)
        for i in range(examples.count)
    ]


def result_trees(compiler: Compiler, examples: Examples) -> list[Any]:
    """The tree that each of the examples' programs returns; None for one that falls back."""
    firsts = (examples.call(group[0][0]) for group in _grouped(compiler, examples))
    return [outline and outline.out_tree for _, outline in map(compiler.outline, firsts)]


def _grouped(compiler: Compiler, examples: Examples) -> list[list[_Example]]:
    by_key: defaultdict[Key, list[_Example]] = defaultdict(list)
    # A key is slow to hash, and routes that differ only in their sizes mostly share one `Bucket`.
    by_bucket: dict[int, list[_Example]] = {}
    for index, (route, leaves) in enumerate(compiler.route_examples(examples)):
        if (group := by_bucket.get(id(route.bucket))) is None:
            group = by_bucket[id(route.bucket)] = by_key[route.key]
        group.append((index, route, leaves))
    return list(by_key.values())


def _merged(
    groups: list[list[_Example]], examples: Examples, max_batch: int
) -> list[list[_Example]]:
    """Move growing caches up to a larger bucket of the same `map`, where one batch is cheaper.

    A light step takes as long as reading its arguments, and each batch
    reads the shared ones again. A cache is copied once, and then has the larger capacity.
    """
    growing = [g for g in groups if g[0][1].variant.is_light_step and len(g) < max_batch]
    if len(growing) < 2:
        return groups
    mapped = {id(g): examples.leaves(g[0][0])[1] for g in growing}
    growing.sort(key=lambda g: -_bytes(g[0][1], mapped[id(g)]))
    for index, small in enumerate(growing):
        for large in filter(None, reversed(growing[:index])):
            if _may_join(small, large[0][1]) and _pays(small, large, mapped[id(small)], max_batch):
                bucket = large[0][1].bucket
                large += [(i, dataclasses.replace(r, bucket=bucket), own) for i, r, own in small]
                small.clear()
                break
    return [*filter(None, groups)]


def _may_join(group: list[_Example], host: Route) -> bool:
    route, growth = group[0][1], host.bucket.growth
    if route.variant is not host.variant or route.instance or not route.can_batch:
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
        return batch_slots(count, max_batch) * _bytes(route, mapped)

    count, route, host = len(small) + len(large), small[0][1], large[0][1]
    added = own_bytes(count, host) - own_bytes(len(large), host) - own_bytes(len(small), route)
    every = _bytes(host, range(len(host.signature.inputs))) + host.variant.constant_bytes
    shared = every - _bytes(host, mapped)
    return count <= max_batch and added * _COST_OF_OWN_BYTES <= shared


def _bytes(route: Route, positions: Iterable[int]) -> int:
    lengths, inputs = dict(route.bucket.rungs), map(route.signature.inputs.__getitem__, positions)
    return sum(math.prod(x.shape_at(lengths)) * x.dtype.itemsize for x in inputs)


def _run(
    compiler: Compiler, examples: Examples, group: list[_Example], max_batch: int
) -> dict[int, Any]:
    """Results by index; none if these examples must run one by one."""
    indices, routes, own_leaves = zip(*group, strict=True)
    if len(group) == 1 or not routes[0].can_batch:
        return {}
    leaves, mapped = examples.leaves(indices[0])
    batch = compiler.batch(routes[0].signature, batch_slots(len(group), max_batch), mapped, leaves)
    for position, column in zip(batch.mapped, zip(*own_leaves, strict=True), strict=True):
        leaves[position] = list(column)
    results = compiler.call_batch(routes, batch, leaves)
    return {} if results is None else dict(zip(indices, results, strict=True))
