"""Estimates the time that each of the user's lines loses to padding and to transfers.

Timing a call would make it wait for the device, and finding its line means walking the stack. So a
warm call only counts down. The call that reaches zero is priced by the cost model, and stands for
all the calls since the last such sample. The more a bucket's calls can lose, the more often they
are sampled. Only the report reads the results.
"""

import contextlib
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from ..._jax import host_arrays
from ..._observe import compiles
from ..._observe.losses import Losses
from ..._observe.warm_up import is_warming_up
from ..._program.trace import ArrayType
from ..._sizes.region import Bucket
from ..routing.route import Route
from ..transfers.moves import Transfers
from ..transfers.padded import Padded
from .prices import DETOUR, Prices, Quote, copy_seconds

# A bucket is sampled about once in this many seconds of its calls.
_SECONDS_PER_SAMPLE = 0.01
_QUICKEST_CALL = 5e-6
# With even gaps, a loop that calls from two lines could be sampled at one of them alone.
_jitter = random.Random(0)


class Meter:
    """Samples the calls of one executable."""

    __slots__ = ("_gap", "_padded", "_prices", "calls_left")

    def __init__(self) -> None:
        self.calls_left: float = 1
        """Each call takes one off, and calls `sample` if none is left."""
        self._gap = 1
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
            return
        calls, losses = self._gap, Losses()
        is_of_the_mode = route.signature.is_of_a_family
        seconds = detour = DETOUR * is_of_the_mode
        # A made-up value for a size that depends on data may turn out to be a divisor.
        with contextlib.suppress(ArithmeticError):
            padded, exact = self._runs(route, examples)
            arguments = _copied(route, leaves)
            trimmed = () if transfers.returns == "padded" else results
            trimming = sum(_copying(each, trimmed, route.bucket) for each in examples)
            copying = trimming + sum(_copying(each, arguments, route.bucket) for each in examples)
            losses.padding_seconds = calls * max(padded - exact, 0)
            losses.transfer_seconds = calls * (copying + detour)
            losses.trimming_seconds, losses.useful_seconds = calls * trimming, calls * exact
            seconds += padded + copying
        self._gap = math.ceil(_seconds_to_next_sample() / max(seconds, _QUICKEST_CALL))
        self.calls_left = self._gap
        if is_of_the_mode:
            compiles.charge_the_mode(losses, route.signature.has_a_ladder)
        else:
            compiles.charge_a_function(transfers.tally, losses)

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


class HostMeter:
    """Samples the process-wide mode's copies on the host, whose price is known at each call."""

    def __init__(self) -> None:
        self._seconds, self._due = 0.0, _SECONDS_PER_SAMPLE

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds >= self._due:
            losses, self._seconds = Losses(transfer_seconds=self._seconds), 0.0
            self._due = _seconds_to_next_sample()
            compiles.charge_the_mode(losses)


def _seconds_to_next_sample() -> float:
    return _jitter.uniform(0.5, 1.5) * _SECONDS_PER_SAMPLE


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


def _copying(example: Route, arrays: Sequence[ArrayType], bucket: Bucket) -> float:
    """The seconds to pad or trim those of the arrays that do not fill the bucket."""
    is_on_accelerator = example.signature.platform not in host_arrays.HOST_PLATFORMS
    true, padded = _sizes(example, example.all_sizes), _sizes(example, dict(bucket.lengths))
    sizes = ((each.bytes_at(true), each.bytes_at(padded)) for each in arrays if each.varies)
    return sum(copy_seconds(max(pair), is_on_accelerator) for pair in sizes if pair[0] != pair[1])
