"""Estimates the time that each of the user's lines loses to padding and to transfers.

Timing a call would make it wait for the device, and finding its line means walking the stack. So a
warm call only counts down. The call that reaches zero is priced by the cost model; see
`_observe/sampling.py`. Only the report reads the results.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..._jax import host_arrays
from ..._observe import compiles, ledger
from ..._observe.losses import Losses
from ..._observe.sampling import Sampler
from ..._observe.sightings import of_bucketed
from ..._observe.warm_up import is_warming_up
from ..._program.trace import ArrayType
from ..._sizes.region import Bucket
from ..routing.route import Route
from ..transfers.moves import Transfers
from ..transfers.padded import Padded
from .prices import DETOUR, Prices, Quote, copy_seconds

_QUICKEST_CALL = 5e-6


class Meter(Sampler):
    """Samples the calls of one executable."""

    __slots__ = ("_padded", "_prices")

    def __init__(self) -> None:
        super().__init__()
        self._prices: Prices | None = None
        self._padded = Quote(0, 0, 0, 0, 0)

    def sample(
        self,
        route: Route,
        examples: Sequence[Route],
        transfers: Transfers,
        leaves: Sequence[Any],
        results: Sequence[ArrayType],
    ) -> None:
        if route.is_exact or route.bucket.is_tight:
            self.calls_left = math.inf
            return
        if is_warming_up():
            self.calls_left += 1
            return
        losses, is_of_the_mode = Losses(), route.signature.is_of_a_family
        seconds = detour = DETOUR * is_of_the_mode
        # A made-up value for a size that depends on data may turn out to be a divisor.
        with contextlib.suppress(ArithmeticError):
            padded, exact = self._runs(route, examples)
            arguments, bucket = _copied(route, leaves), route.bucket
            trimmed = () if transfers.returns == "padded" else results
            copying = sum(
                _padding(each, arguments, bucket) + _trimming(each, trimmed, bucket, transfers)
                for each in examples
            )
            losses.repadding_seconds = sum(_padding(each, trimmed, bucket) for each in examples)
            losses.padding_seconds, losses.useful_seconds = max(padded - exact, 0), exact
            losses.transfer_seconds = copying + detour
            seconds += padded + copying
        if is_of_the_mode:
            sighting = compiles.served_by_the_mode(route.signature.has_a_ladder)
        else:
            sighting = of_bucketed(transfers.tally, "")
        ledger.charge_a_sample(sighting, self, losses, max(seconds, _QUICKEST_CALL))

    def _runs(self, route: Route, examples: Sequence[Route]) -> tuple[float, float]:
        """The seconds of one run in the bucket, and of its examples at their own shapes."""
        trace, bucket = route.variant.trace, route.bucket
        if trace is None:  # the function masks by hand, so its program is not known
            return 0, 0
        if self._prices is None:
            prices = Prices(trace.workload, (), route.signature.platform)
            whole = Bucket((*_sizes(route, dict(bucket.lengths)).items(),), pinned=bucket.pinned)
            self._padded, self._prices = prices.padded(whole), prices
        slots = route.batch.slots if route.batch and route.batch.is_stacked else len(examples)
        exact = sum(self._prices.exactly(_sizes(each, each.all_sizes)).run for each in examples)
        return slots * (self._padded.run + self._padded.masks), exact


class HostMeter(Sampler):
    """Samples the process-wide mode's copies on the host, whose price is known at each call.

    A copy counts as many of the quickest calls as would take as long.
    """

    def add(self, seconds: float) -> None:
        self.calls_left -= seconds / _QUICKEST_CALL
        if self.calls_left <= 0:
            each = Losses(transfer_seconds=_QUICKEST_CALL)
            ledger.charge_a_sample(compiles.served_by_the_mode(), self, each, _QUICKEST_CALL)


def _sizes(route: Route, known: Mapping[str, int]) -> dict[str, int]:
    """Plain `jit` cannot run a size that depends on data, so its padding counts as no loss."""
    of_data = route.variant.trace.data_sizes if route.variant.trace else ()
    return {**dict.fromkeys(of_data, 1), **dict(route.bucket.capacities), **known}


def _copied(route: Route, leaves: Sequence[Any]) -> list[ArrayType]:
    """The arguments that vary, except those that came with their padding."""
    firsts = {
        i: leaves[i][0] if type(leaves[i]) is list else leaves[i] for i in route.signature.axes
    }
    return [route.signature.inputs[i] for i, leaf in firsts.items() if type(leaf) is not Padded]


def _padding(example: Route, arrays: Sequence[ArrayType], bucket: Bucket) -> float:
    """The seconds to copy the arrays into the bucket."""
    resized = _resized(example, arrays, bucket)
    return sum(copy_seconds(whole, _is_on_accelerator(example)) for _, _, whole in resized)


def _trimming(
    example: Route, arrays: Sequence[ArrayType], bucket: Bucket, transfers: Transfers
) -> float:
    """The seconds to cut the arrays out of the bucket. On a CPU, most become views."""
    if _is_on_accelerator(example):
        return _padding(example, arrays, bucket)
    seconds = 0.0
    for array, kept, whole in _resized(example, arrays, bucket):
        # Unlike NumPy, JAX needs an array's elements to be next to each other.
        _, *inner = itertools.dropwhile(lambda length: length == 1, array.shape)
        has_gaps = transfers.returns != "numpy" and not all(type(n) is int for n in inner)
        is_copied = has_gaps or host_arrays.is_cut_by_copying(kept, whole)
        seconds += copy_seconds(kept * is_copied, False)
    return seconds


def _resized(
    example: Route, arrays: Sequence[ArrayType], bucket: Bucket
) -> list[tuple[ArrayType, float, float]]:
    """The arrays that do not fill the bucket, each with its true bytes and its padded bytes."""
    true, padded = _sizes(example, example.all_sizes), _sizes(example, dict(bucket.lengths))
    sizes = ((each, each.bytes_at(true), each.bytes_at(padded)) for each in arrays if each.varies)
    return [(each, min(a, b), max(a, b)) for each, a, b in sizes if a != b]


def _is_on_accelerator(example: Route) -> bool:
    return example.signature.platform not in host_arrays.HOST_PLATFORMS
