"""The warm path: pad, run and trim, with every decision made beforehand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import jax
import numpy as np

from .. import _host, _jax
from .._host import Move
from .._observe.tally import Charge
from .._padded import Padded, held_array
from .._sizes.region import all_hold
from .executable import Executable, clock
from .router import Route
from .transfers import Transfers

Returns: TypeAlias = Literal["jax", "numpy", "padded"]

# Putting the true sizes on the device costs as much as passing them from the host this many times.
_RUNS_PER_DEVICE_PUT = 20


class Plan:
    """How to run one executable for arguments of one exact shape and kind."""

    def __init__(
        self,
        executable: Executable,
        route: Route,
        leaves: Sequence[Any],
        donated: Sequence[int],
        returns: Returns,
        transfers: Transfers,
    ) -> None:
        self.executable = executable
        self.route = route
        self.context = _jax.trace_context()
        self._returns = returns
        self._donated = donated
        self._transfers = transfers
        self._head = executable.size_arguments(route.sizes)
        self._runs_left_on_host = -1 if route.signature.is_placed else _RUNS_PER_DEVICE_PUT
        self._stagers = [
            (i, stage)
            for i, leaf in enumerate(leaves)
            if (i in route.signature.axes or type(leaf) is Padded)
            and (stage := transfers.stager(leaf, executable.rooms[i]))
        ]
        self._finishers: list[tuple[int, Move]] | None = None
        self._charge: Charge | None = None

    def at(self, sizes: Mapping[str, int]) -> Self:
        """This plan for other true sizes of its `Padded` arguments."""
        plan, route = object.__new__(type(self)), self.route
        plan.__dict__ = self.__dict__.copy()
        plan._finishers, plan._charge, plan._runs_left_on_host = None, None, -1
        plan.route = Route(route.signature, sizes, route.variant, route.bucket)
        plan._head = self.executable.size_arguments(sizes)
        return plan

    def count(self, hits: int) -> None:
        charge = self._charge or self._work_out_charge()
        row = charge.row
        row.hits += hits
        row.useful_elements += charge.useful_elements
        row.padded_elements += charge.padded_elements
        for count in charge.counts:
            count.value += 1

    def _work_out_charge(self) -> Charge:
        """Only after the first run, so that the device is busy meanwhile."""
        route, executable, tally = self.route, self.executable, self.executable.tally
        useful, counts = route.signature.elements(route.sizes), tally.size_counts(route.sizes)
        if route.fallback:
            counts.append(tally.fallback_count(route.fallback))
        padding = executable.elements - useful
        self._charge = Charge(tally.row(executable.label), useful, padding, counts)
        return self._charge

    def run(self, compiled: Callable[..., list[Any]], constants: Any, leaves: list[Any]) -> Any:
        """The caller reads `compiled` and `constants` first, in case they are evicted meanwhile."""
        executable = self.executable
        executable.last_used = next(clock)
        self._runs_left_on_host -= 1
        if not self._runs_left_on_host:
            self._head = jax.device_put(self._head)
        staged = leaves.copy()
        for i, stage in self._stagers:
            staged[i] = stage(staged[i])
        try:
            outputs = compiled(*self._head, *constants, *staged)
        except _jax.DebugNansError as error:
            raise _jax.as_public_error(error) from None

        finishers = self._finishers
        if finishers is None:
            finishers = self._plan_finish(outputs)
        for i, finish in finishers:
            outputs[i] = finish(outputs[i])
        if self._donated:
            invalidate([leaves[i] for i in self._donated])
        return executable.out_tree.unflatten(outputs)

    def _plan_finish(self, outputs: list[Any]) -> list[tuple[int, Move]]:
        executable, sizes = self.executable, self.route.sizes
        if executable.reported:
            sizes = with_data_sizes(executable, sizes, np.asarray(outputs.pop()))
        finishers = []
        for i, (output, axes) in enumerate(zip(outputs, executable.out_axes, strict=True)):
            shape = executable.outputs[i].shape_at(sizes) if axes else output.shape
            if finish := finisher(output, shape, axes, self._returns, self._transfers):
                finishers.append((i, finish))
        if not executable.reported:
            self._finishers = finishers
        return finishers


class AssumptionFailed(Exception):
    """A data size turned out to be one that the trace is not true for."""


def with_data_sizes(
    executable: Executable, sizes: Mapping[str, int], reported: np.ndarray
) -> dict[str, int]:
    known = {**sizes, **dict(zip(executable.reported, reported.tolist(), strict=True))}
    if not all_hold(executable.assumptions, known):
        raise AssumptionFailed
    return known


def finisher(
    like: Any, shape: tuple[int, ...], axes: tuple[int, ...], returns: Returns, transfers: Transfers
) -> Move | None:
    """What turns an output like this one into a result, if it is not one already."""
    if type(like) is np.ndarray:  # a float0 gradient
        return None if like.shape == shape else lambda output: output[_host.front(shape)]
    if returns == "padded":
        return (lambda output: Padded._of(output, shape, axes)) if axes else None
    if returns == "numpy" and not _host.is_key(like.dtype):
        data = _host.front(shape)
        return np.asarray if like.shape == shape else lambda output: np.asarray(output)[data]
    return None if like.shape == shape else transfers.trimmer(like, shape)


def invalidate(donated: Sequence[Any]) -> None:
    """A donated array is gone at every size, whether or not XLA got to reuse its memory."""
    for leaf in donated:
        array = held_array(leaf)
        if hasattr(array, "is_deleted") and not array.is_deleted():
            array.delete()
