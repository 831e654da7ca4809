"""The warm path: pad, run, trim and count, with every decision made beforehand."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._arguments.leaves import is_too_wide, named_shape
from .._host import Move
from .._observe.tally import Count, Row, Tally
from .._padded import Padded, held_array
from .._sizes.region import all_hold
from .cache import Slot
from .executable import Executable
from .signature import Route
from .transfers import Transfers

# Putting the true sizes on the device costs as much as passing them from the host this many times.
_RUNS_PER_DEVICE_PUT = 20


class AssumptionFailed(Exception):
    """A size that depends on data turned out to be one that the trace is not true for."""


class Plan:
    """How to run one executable on arguments of one exact shape, or on one batch of examples.

    For a batch, `examples` has the route of each, a leaf that differs between them is a list, and
    the result is a list too. A plan does not keep its executable, which the cache may evict.
    """

    def __init__(
        self,
        route: Route,
        executable: Executable,
        leaves: Sequence[Any],
        transfers: Transfers,
        examples: Sequence[Route] = (),
    ) -> None:
        self.route = route
        self.examples = examples or (route,)
        self._transfers = transfers
        # A template's result may have the size in its metadata, so each example has its own tree.
        self._trees = [(each.instance or executable).out_tree for each in self.examples]
        if executable.is_first_half:
            self._trees = [executable.out_tree]
        self._has_callbacks = bool(route.instance and route.instance.callbacks)
        self._true_sizes = self._plan_sizes(executable)
        is_placed = any(route.signature.placements)
        self._runs_left_on_host = -1 if is_placed else _RUNS_PER_DEVICE_PUT
        self._stagers = self._plan_staging(executable, leaves)
        self._finishers: list[tuple[int, Move]] | None = None
        self._charge: tuple[int, int, list[Count]] | None = None
        self._row: Row | None = None
        slots = route.batch.slots if route.batch else 1
        self._all_elements = slots * route.signature.elements(dict(route.bucket.rungs))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._true_sizes)

    def run(self, executable: Executable, leaves: list[Any]) -> Any:
        self._runs_left_on_host -= 1
        if not self._runs_left_on_host:
            self._true_sizes = jax.device_put(self._true_sizes)
        staged = leaves.copy()
        for i, stage in self._stagers:
            staged[i] = stage(staged[i])
        try:
            outputs = executable.compiled(*self._true_sizes, *executable.constants, *staged)
        except _jax.DebugNansError as error:
            raise _jax.as_public_error(error) from None

        if self._has_callbacks:  # they live only as long as this plan's route
            jax.block_until_ready(outputs or jax.effects_barrier())
        finishers = self._finishers
        if finishers is None:
            finishers = self._plan_finishing(executable, outputs)
        for i, finish in finishers:
            outputs[i] = finish(outputs[i])
        if self.route.batch is None:
            return self._trees[0].unflatten(outputs)
        rows = zip(*outputs, strict=True) if outputs else [()] * len(self.examples)
        return [tree.unflatten(row) for tree, row in zip(self._trees, rows, strict=True)]

    def count(self, tally: Tally, is_hit: bool) -> None:
        calls, useful, counts = self._charge or self._work_out_charge(tally)
        row = self._row = self._row or tally.row(self.route.rungs)
        if is_hit:
            row.hits += calls
        else:
            row.misses += calls
        row.useful_elements += useful
        row.padded_elements += self._all_elements - useful
        for count in counts:
            count.value += 1

    def at(self, sizes: Mapping[str, int], executable: Executable) -> "Plan":
        """This plan for other true sizes of its `Padded` arguments."""
        plan, route = object.__new__(Plan), self.route
        plan.__dict__ = self.__dict__.copy()
        plan._finishers, plan._charge, plan._runs_left_on_host = None, None, -1
        plan.route = Route(route.signature, sizes, route.variant, route.bucket)
        plan.examples = (plan.route,)
        plan._true_sizes = executable.size_arguments(sizes)
        return plan

    def _plan_sizes(self, executable: Executable) -> list[Any]:
        batch, examples = self.route.batch, self.examples
        if batch is None:
            return _size_arguments(self.route, executable)
        of = {route: _size_arguments(route, executable) for route in set(examples)}
        # Spare slots repeat a real example, since garbage could keep a loop running.
        slots = [*examples, *[examples[0]] * (batch.slots - len(examples))]
        return [*map(np.array, zip(*map(of.__getitem__, slots), strict=True))]

    def _plan_staging(
        self, executable: Executable, leaves: Sequence[Any]
    ) -> list[tuple[int, Move]]:
        signature, batch, stagers = self.route.signature, self.route.batch, []
        for i, (leaf, capacity) in enumerate(zip(leaves, executable.capacities, strict=True)):
            if batch and i in batch.mapped:
                dtype = signature.inputs[i].dtype
                stagers.append((i, self._transfers.stacker(batch.slots, capacity, dtype)))
            elif (i in signature.axes or type(leaf) is Padded or is_too_wide(leaf)) and (
                stage := self._transfers.stager(leaf, capacity)
            ):
                stagers.append((i, stage))
        return stagers

    def _plan_finishing(self, executable: Executable, outputs: list[Any]) -> list[tuple[int, Move]]:
        """Only after the first run, since an output's placement shows in the output itself."""
        sizes = [example.all_sizes for example in self.examples]
        if executable.reported:
            found = np.asarray(outputs.pop()).reshape(-1, len(executable.reported)).tolist()
            sizes = [
                {**known, **dict(zip(executable.reported, row, strict=True))}
                for known, row in zip(sizes, found, strict=False)
            ]
            if not all(all_hold(executable.assumptions, each) for each in sizes):
                raise AssumptionFailed
        finishers = []
        for i, (output, axes) in enumerate(zip(outputs, executable.out_axes, strict=True)):
            shape_at = executable.outputs[i].shape_at
            if self.route.batch:
                shapes = [*map(shape_at, sizes)] if axes else [output.shape[1:]] * len(sizes)
                finishers.append((i, self._transfers.dealer(shapes, axes)))
            else:
                shape = shape_at(sizes[0]) if axes else output.shape
                if finish := self._transfers.finisher(output, shape, axes):
                    finishers.append((i, finish))
        if not executable.reported:
            self._finishers = finishers
        return finishers

    def _work_out_charge(self, tally: Tally) -> tuple[int, int, list[Count]]:
        """Only after the first run, so that the device is busy meanwhile."""
        useful, counts = 0, []
        for example in self.examples:
            elements, own_counts = example.charge(tally)
            useful += elements
            counts += own_counts
        self._charge = len(self.examples), useful, counts
        return self._charge


def _size_arguments(route: Route, executable: Executable) -> list[Any]:
    constants = route.instance.constants if route.instance else ()
    return executable.size_arguments(route.all_sizes, constants)


def invalidate(donated: Any) -> None:
    """A donated array is gone at every size, whether or not XLA got to reuse its memory."""
    for leaf in donated if type(donated) is list else [donated]:
        array = held_array(leaf)
        if hasattr(array, "is_deleted") and not array.is_deleted():
            array.delete()


class WarmCall:
    """What the `Compiler` keeps for arguments that it has served: their plan and its slot.

    A `Padded` has a new true size on nearly every call, so it is known by its capacity, and one
    entry serves every size that the executable is valid for.
    """

    def __init__(
        self, plan: Plan, slot: Slot, leaves: Sequence[Any], given_sizes: Sequence[str]
    ) -> None:
        self.plan = plan
        self.slot = slot
        self.context = _jax.trace_context()
        route, axes = plan.route, plan.route.signature.axes
        padded = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) is Padded}
        lengths = dict(route.bucket.rungs)
        may_change = not (route.is_exact or route.instance) and all(
            leaf.capacity == route.signature.inputs[i].shape_at(lengths)
            for i, leaf in padded.items()
        )
        self.padded = [
            (i, named_shape(leaf.shape, axes.get(i) if may_change else None))
            for i, leaf in padded.items()
        ]
        """For each axis of a `Padded`, its dimension's name or a length that must stay as it is."""
        pinned = {*given_sizes, *(n for i, names in axes.items() if i not in padded for n in names)}
        free = {name for _, shape in self.padded for name in shape} - pinned
        self._pinned = {name: size for name, size in route.sizes.items() if name not in free}
        self._guards = route.guards

    def plan_for(self, leaves: Sequence[Any], executable: Executable) -> Plan | None:
        sizes = self._pinned.copy()
        for i, expected in self.padded:
            for name, size in zip(expected, leaves[i]._shape, strict=True):
                if size != (sizes.setdefault(name, size) if type(name) is str else name):
                    return None
        if sizes == self.plan.route.sizes:
            return self.plan
        return self.plan.at(sizes, executable) if all_hold(self._guards, sizes) else None
