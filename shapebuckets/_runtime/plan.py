"""The warm path: pad, run, trim and count, with every decision made beforehand."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _host, _jax
from .._arguments.leaves import is_too_wide, named_shape
from .._host import Move
from .._observe.tally import Count, Row, Tally
from .._padded import Padded
from .._sizes.region import Checklist
from .._tracing.trace import ArrayType
from .cache import Slot
from .executable import Executable
from .guessing import read_report
from .route import Route
from .transfers import Transfers

# Putting the true sizes on the device costs as much as passing them from the host this many times.
_RUNS_PER_DEVICE_PUT = 20

_Charge = tuple[Row, int, int, int, list[Count]]
"""A run's row of the tally, its calls, its elements of data and of padding, and other counts."""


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
        self._may_repeat_donation = bool(
            route.batch and route.batch.separate_results and route.signature.donated
        )
        self._finishers: list[tuple[int, Move]] | None = None
        self._charge: _Charge | None = None
        self.largest: dict[str, int] = {}
        """The greatest value of each data size in the latest run."""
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
        if self._may_repeat_donation:
            self._transfers.copy_repeated(staged, self.route.signature.donated)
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
        row, calls, useful, padding, counts = self._charge or self._work_out_charge(tally)
        if is_hit:
            row.hits += calls
        else:
            row.misses += calls
        row.useful_elements += useful
        row.padded_elements += padding
        for count in counts:
            count.value += 1

    def at(self, route: Route, executable: Executable) -> "Plan":
        """This plan for other true sizes of its `Padded` arguments."""
        plan = object.__new__(Plan)
        plan.__dict__ = self.__dict__.copy()
        plan._finishers, plan._charge, plan._runs_left_on_host = None, None, -1
        plan.route, plan.examples = route, (route,)
        plan._true_sizes = executable.size_arguments(route.sizes)
        return plan

    def _plan_sizes(self, executable: Executable) -> list[Any]:
        batch, examples = self.route.batch, self.examples
        if batch is None:
            return _size_arguments(self.route, executable)
        # Spare slots repeat a real example, since garbage could keep a loop running.
        slots = [*examples, *[examples[0]] * (batch.slots - len(examples))]
        if executable.size_arguments.are_only_sizes:
            read = operator.itemgetter(*executable.size_arguments.names)
            vectors = np.array([read(route.all_sizes) for route in slots], np.int32)
            sizes = [vectors.reshape(batch.slots, -1)]
        else:
            of = {route: _size_arguments(route, executable) for route in set(examples)}
            sizes = [*map(_host.stacked, zip(*map(of.__getitem__, slots), strict=True))]
        if batch.is_stacked:
            return sizes
        origins = [*range(len(examples)), *[0] * (batch.slots - len(examples))]
        return [np.array(origins, np.int32), *sizes]

    def _plan_staging(
        self, executable: Executable, leaves: Sequence[Any]
    ) -> list[tuple[int, Move]]:
        signature, batch, stagers = self.route.signature, self.route.batch, []
        for i, (leaf, capacity) in enumerate(zip(leaves, executable.capacities, strict=True)):
            if batch and i in batch.separate:
                is_donated = batch.separate_results and i in signature.donated
                stagers.append((i, self._transfers.lister(batch.slots, capacity, is_donated)))
            elif batch and i in batch.mapped:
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
            reports = np.asarray(outputs.pop()).reshape(-1, len(executable.reported), 2).tolist()
            sizes = [read_report(executable, *each) for each in zip(sizes, reports, strict=False)]
            self.largest = {n: max(each.get(n, 0) for each in sizes) for n in executable.reported}
        finishers, batch, transfers = [], self.route.batch, self._transfers
        last, true_shapes = None, []
        for i, (output, axes) in enumerate(zip(outputs, executable.out_axes, strict=True)):
            # The leaves of a cache are many, and mostly of one shape.
            if axes and (kind := executable.outputs[i]).shape != last:
                last, true_shapes = kind.shape, _shapes(kind, sizes)
            if batch is None:
                finish = transfers.finisher(output, true_shapes[0] if axes else output.shape, axes)
            elif batch.separate_results:
                shapes = true_shapes if axes else [output[0].shape] * len(sizes)
                finish = transfers.wrapper(shapes, axes, bool(self.route.signature.donated))
            else:
                finish = transfers.dealer(true_shapes if axes else [output.shape[1:]] * len(sizes))
            if finish:
                finishers.append((i, finish))
        if not executable.reported:
            self._finishers = finishers
        return finishers

    def _work_out_charge(self, tally: Tally) -> _Charge:
        """Only after the first run, so that the device is busy meanwhile."""
        useful, counts = 0, []
        for example in self.examples:
            elements, own_counts = example.charge(tally)
            useful += elements
            counts += own_counts
        row = self._row = self._row or tally.row(self.route.rungs)
        self._charge = row, len(self.examples), useful, self._all_elements - useful, counts
        return self._charge


def _size_arguments(route: Route, executable: Executable) -> list[Any]:
    constants = route.instance.constants if route.instance else ()
    return executable.size_arguments(route.all_sizes, constants)


def _shapes(output: ArrayType, sizes: Sequence[Mapping[str, int]]) -> list[tuple[int, ...]]:
    """Examples of one route share their sizes, so each such shape is worked out once."""
    if len(sizes) == 1:
        return [output.shape_at(sizes[0])]
    shapes = {key: output.shape_at(each) for key, each in {id(s): s for s in sizes}.items()}
    return [*map(shapes.__getitem__, map(id, sizes))]


def invalidate(donated: Any) -> None:
    """A donated array is gone at every size, whether or not XLA got to reuse its memory."""
    for leaf in donated if type(donated) is list else [donated]:
        array = leaf._release() if type(leaf) is Padded else leaf
        if hasattr(array, "is_deleted") and not array.is_deleted():
            array.delete()


class WarmRoute:
    """The route of arguments that were served before, and the other sizes that may take it.

    A `Padded` has a new true size on nearly every call, so it is known by its capacity, and one
    entry serves every size that the executable is valid for. `leaves` are those at `positions`
    in the call; all others must stay as they were.
    """

    def __init__(
        self,
        route: Route,
        leaves: Sequence[Any],
        positions: Sequence[int],
        given_sizes: Sequence[str],
    ) -> None:
        self.route = route
        axes, lengths = route.signature.axes, dict(route.bucket.rungs)
        pairs = zip(positions, leaves, strict=True)
        padded = {i: leaf for i, leaf in pairs if type(leaf) is Padded}
        may_change = not (route.is_exact or route.instance) and all(
            leaf.capacity == route.signature.inputs[i].shape_at(lengths)
            for i, leaf in padded.items()
        )
        self.padded: dict[tuple[str | int, ...], list[int]] = {}
        """The `Padded` leaves by shape: for each axis, a name or a length that must not change."""
        for index, (i, leaf) in enumerate(zip(positions, leaves, strict=True)):
            if i in padded:
                shape = named_shape(leaf.shape, axes.get(i) if may_change else None)
                self.padded.setdefault(shape, []).append(index)
        pinned = {*given_sizes, *(n for i, names in axes.items() if i not in padded for n in names)}
        free = {name for shape in self.padded for name in shape} - pinned
        self._pinned = {name: size for name, size in route.sizes.items() if name not in free}
        self._guards = Checklist(route.guards if self.padded else ())

    def route_for(self, leaves: Sequence[Any]) -> Route | None:
        sizes, route = self._pinned.copy(), self.route
        for expected, indices in self.padded.items():
            shape = leaves[indices[0]]._shape
            for i in indices:
                if leaves[i]._shape != shape:
                    return None
            for name, size in zip(expected, shape, strict=True):
                if size != (sizes.setdefault(name, size) if type(name) is str else name):
                    return None
        if sizes == route.sizes:
            return route
        if not self._guards.passes(sizes):
            return None
        return Route(route.signature, sizes, route.variant, route.bucket, route.refusals)


class WarmCall(WarmRoute):
    """What the `Compiler` keeps for a call that it has served: its plan and its slot."""

    def __init__(
        self, plan: Plan, slot: Slot, leaves: Sequence[Any], given_sizes: Sequence[str]
    ) -> None:
        super().__init__(plan.route, leaves, range(len(leaves)), given_sizes)
        self.plan = plan
        self.slot = slot
        self.context = _jax.trace_context()

    def plan_for(self, leaves: Sequence[Any], executable: Executable) -> Plan | None:
        route = self.route_for(leaves)
        if route is None:
            return None
        return self.plan if route is self.route else self.plan.at(route, executable)
