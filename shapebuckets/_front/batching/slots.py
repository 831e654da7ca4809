"""How many examples go in one batch.

A batch has a power of two of slots, so that few batch sizes need compiling. An accelerator gets the
largest batch allowed. A CPU gains nothing once the fixed cost of a run is shared among enough
examples. Beyond that it gets slower, as the batch outgrows its caches.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ..._engine.routing.definition import Returns
from ..._engine.routing.route import Batch, Route
from ..._engine.routing.signature import Signature
from ..._engine.transfers.padded import Padded
from ..._engine.tuning.costs import Products, costs_of
from ..._jax import host_arrays
from ..._observe.tally import Rungs

MAX_BATCH = 64
# A batch is full when its examples cost this many times the fixed cost of a run.
_FULL = 10
# About two milliseconds, in multiplications.
_WORTH_A_THREAD = 2**28


def batch_for(
    signature: Signature,
    slots: int,
    mapped: tuple[int, ...],
    leaves: Sequence[Any],
    returns: Returns,
) -> Batch:
    """How to pass examples like the one with these leaves.

    Three kinds of leaf are passed separately for each slot, and not stacked: a `Padded`; with
    `returns="padded"`, any leaf that could be a `Padded` in a later call; and an array on an
    accelerator, in which case results are trimmed there too. The first batch fixes the choice, so
    that a `Padded` in place of an array never needs a compile.
    """
    if mapped not in signature.separate:
        is_padded = returns == "padded"
        kinds = (Padded, jax.Array) if is_padded else Padded
        results = {*signature.axes, *signature.donated} if is_padded else set()
        resident = {i for i in mapped if host_arrays.is_on_accelerator(leaves[i])}
        found = {i for i in mapped if i in results or isinstance(leaves[i], kinds)} | resident
        keeps_results = is_padded or bool(resident and returns == "jax")
        signature.separate.setdefault(mapped, (frozenset(found), keeps_results))
    return Batch(slots, mapped, *signature.separate[mapped])


def slots_for(examples: int, max_batch: int) -> int:
    return min(1 << (examples - 1).bit_length(), max_batch)


def most_slots(route: Route, max_batch: int) -> int:
    full = _FULL * _examples_per_run(route)
    return max_batch if full >= max_batch else _power_within(max(int(full), 1))


def batch_sizes(route: Route, examples: int, max_batch: int) -> Iterator[int]:
    """Batch sizes that add up to `examples`.

    Five examples run as four and one, if three empty slots would cost more than a second run.
    """
    most, affordable_spares = most_slots(route, max_batch), _examples_per_run(route)
    while examples:
        size = min(examples, most)
        if slots_for(size, most) - size > affordable_spares:
            size = _power_within(size)
        yield size
        examples -= size


def is_worth_a_thread(route: Route, examples: int) -> bool:
    """A run leaves some cores idle between its operations, which a second run can use."""
    run, example = _costs(route)
    return run + examples * example >= _WORTH_A_THREAD


def _power_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def _examples_per_run(route: Route) -> float:
    """How many more examples in a batch cost as much as one more run."""
    run, example = _costs(route)
    return run / example if example else math.inf


def _costs(route: Route) -> tuple[int, int]:
    """The fixed cost of a run, and the cost of each example. Both are 0 where they are unknown."""
    if route.signature.platform not in host_arrays.HOST_PLATFORMS:
        return 0, 0
    products = costs_of(route.variant).products
    return products.cost_of_a_run, _cost_of_an_example(products, route.bucket.rungs)


@functools.lru_cache(maxsize=1024)
def _cost_of_an_example(products: Products, rungs: Rungs) -> int:
    return products.cost_of_an_example(dict(rungs))
