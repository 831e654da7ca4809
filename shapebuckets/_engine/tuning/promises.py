"""Hands the cost model to the dashboard, so that it can say what another ladder would save.

Nothing is worked out until the dashboard asks, and no trace is kept alive for it.
"""

import weakref
from collections.abc import Mapping

from ..._observe.tally import Price
from ..._sizes.expr import evaluate
from ..._sizes.region import Bucket
from ..methods import Variant
from ..routing.route import Route
from .prices import Prices

_prices: weakref.WeakKeyDictionary[Variant, Prices] = weakref.WeakKeyDictionary()


def price_of(route: Route) -> Price:
    """What one call of a route's program would cost if its bucket had other rungs."""
    weak_signature, weak_variant = weakref.ref(route.signature), weakref.ref(route.variant)
    bucket = route.bucket

    def at(rungs: Mapping[str, int]) -> float | None:
        signature, variant = weak_signature(), weak_variant()
        if signature is None or variant is None:
            return None
        if (trace := variant.trace) is None:
            return signature.elements(rungs)
        if variant not in _prices:
            arrays = [*signature.inputs, *trace.arguments, *trace.outputs]
            _prices[variant] = Prices(trace.workload, arrays, signature.platform)
        lengths = {**rungs, **_capacities(bucket, rungs)}
        try:
            for name, ceiling in trace.data_sizes.items():
                lengths.setdefault(name, evaluate(ceiling or 1, lengths))
            quote = _prices[variant].padded(Bucket(tuple(lengths.items())))
        except ArithmeticError:  # a length may divide by zero at rungs that its guards rule out
            return None
        return quote.loss(exact_run=0)

    # A function that masks by hand has no trace, so only its arguments can be weighed.
    return Price(at, "time" if route.variant.trace else "elements")


def _capacities(bucket: Bucket, rungs: Mapping[str, int]) -> dict[str, int]:
    """A length with no formula is taken to follow a lone dimension, and otherwise to stay put."""
    (name, rung), *others = bucket.rungs
    growth = 1 if others or not rung else rungs[name] / rung
    return {each: round(capacity * growth) for each, capacity in bucket.capacities}
