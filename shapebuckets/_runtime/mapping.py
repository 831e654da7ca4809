"""`f.map`: groups examples by bucket, and runs each group in batches."""

from collections import defaultdict
from typing import Any

from .._arguments.examples import Examples
from .._jax import jit_is_disabled, outside_any_trace
from .cache import Key
from .compiler import Compiler
from .executable import Batch
from .signature import Route
from .supervision import current_supervisor

MAX_BATCH = 64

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
        for group in _grouped(compiler, examples):
            for start in range(0, len(group), max_batch):
                results |= _run(compiler, examples, group[start : start + max_batch], max_batch)
    supervisor = current_supervisor()
    return [
        results[i] if i in results else compiler.call(*examples.arguments(i), supervisor)
        for i in range(examples.count)
    ]


def _grouped(compiler: Compiler, examples: Examples) -> list[list[_Example]]:
    by_key: defaultdict[Key, list[_Example]] = defaultdict(list)
    by_route: dict[Route, list[_Example]] = {}  # a route hashes much faster than its key
    for index, (route, leaves) in enumerate(compiler.route_examples(examples)):
        if route not in by_route:
            by_route[route] = by_key[route.key]
        by_route[route].append((index, route, leaves))
    return list(by_key.values())


def _run(
    compiler: Compiler, examples: Examples, group: list[_Example], max_batch: int
) -> dict[int, Any]:
    """Results by index; none if these examples must run one by one."""
    indices, routes, own_leaves = zip(*group, strict=True)
    if len(group) == 1 or not routes[0].can_batch:
        return {}
    call = examples.call(indices[0])
    batch = Batch(batch_slots(len(group), max_batch), examples.own_positions(call))
    for position, column in zip(batch.mapped, zip(*own_leaves, strict=True), strict=True):
        call.leaves[position] = list(column)
    results = compiler.call_batch(routes, batch, call.leaves)
    return {} if results is None else dict(zip(indices, results, strict=True))
