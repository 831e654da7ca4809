"""How many examples go in one batch.

A batch has a power of two of slots, so that few need compiling. An accelerator takes the largest
that it is allowed. A CPU gains nothing once the cost of a run is shared among enough examples, and
beyond that it loses, as the batch outgrows its caches.
"""

import functools
import math
from collections.abc import Iterator

from .. import _host
from .._observe.tally import Rungs
from .._tracing.costs import Products
from .route import Route

MAX_BATCH = 64
# A batch is full when its examples cost this many times what the run itself does.
_FULL = 10
# About two milliseconds, in multiplications.
_WORTH_A_THREAD = 2**28


def slots_for(examples: int, max_batch: int) -> int:
    return min(1 << (examples - 1).bit_length(), max_batch)


def most_slots(route: Route, max_batch: int) -> int:
    full = _FULL * _examples_per_run(route)
    return max_batch if full >= max_batch else _power_within(max(int(full), 1))


def batch_sizes(route: Route, examples: int, max_batch: int) -> Iterator[int]:
    """Counts that add up to `examples`. Five run as four and one if three spare slots cost more."""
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
    """Those of a run and of each example in it. Both are 0 where they are unknown."""
    products = route.variant.products
    if products is None or route.signature.platform not in _host.HOST_PLATFORMS:
        return 0, 0
    return products.cost_of_a_run, _cost_of_an_example(products, route.bucket.rungs)


@functools.lru_cache(maxsize=1024)
def _cost_of_an_example(products: Products, rungs: Rungs) -> int:
    return products.cost_of_an_example(dict(rungs))
