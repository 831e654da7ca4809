"""The warm path: pad, run, trim and count, with every decision made beforehand."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._jax import ArrayImpl, host_arrays, resident
from .._jax.host_arrays import Move
from .._observe.events import Run
from .._observe.tally import Row
from .._observe.warm_up import is_warming_up
from .._program.trace import ArrayType
from .._tables import remember
from .arguments.leaves import is_too_wide, placement
from .compiling.executable import Executable
from .methods import NOTHING_BOUND
from .routing.capacities import read_report
from .routing.route import Route
from .transfers.moves import ResultMoves, Transfers, is_resized_on_its_device
from .transfers.padded import Padded

# Putting the true sizes on the device costs as much as passing them from the host this many times.
_RUNS_PER_DEVICE_PUT = 20
_MOST_PLANS = 256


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
        self._trees = [each.binding.out_tree or executable.out_tree for each in self.examples]
        if executable.is_first_half:
            self._trees = [executable.out_tree]
        self._has_callbacks = bool(route.binding.callbacks)
        self._true_sizes = self._plan_sizes(executable)
        is_placed = any(route.signature.placements) or route.variant.spread.devices
        self._runs_left_on_host = self._runs_on_host = -1 if is_placed else _RUNS_PER_DEVICE_PUT
        self._argument_moves = self._plan_arguments(executable, leaves)
        self._may_repeat_donation = bool(
            route.batch and route.batch.separate_results and route.signature.donated
        )
        self._result_moves: list[tuple[int, Move]] | None = None
        self._unfinished: Sequence[tuple[int, Transfers]] | None = None
        """The outputs that may need a move, at any sizes."""
        self._any_shape: dict[int, ResultMoves | None] = {}
        """What gives each such output's move. Plans made by `at` share it."""
        self.events: Run | None = None
        """What each run records, once `describe_run` has worked that out."""
        self.largest: dict[str, int] = {}
        """The greatest value of each data size in the latest run."""
        self._row: Row | None = None
        slots = route.batch.slots if route.batch else 1
        self._all_elements = slots * route.signature.elements(dict(route.bucket.lengths))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._true_sizes)

    def run(self, executable: Executable, leaves: list[Any]) -> Any:
        self._runs_left_on_host -= 1
        if not self._runs_left_on_host:
            sizes = self._true_sizes
            self._true_sizes = [x if isinstance(x, jax.Array) else resident.put(x) for x in sizes]
        staged = leaves.copy()
        for i, stage in self._argument_moves:
            staged[i] = stage(staged[i])
        if self._may_repeat_donation:
            self._transfers.copy_repeated(staged, self.route.signature.donated)
        try:
            outputs = executable.compiled(*self._true_sizes, *executable.constants, *staged)
        except (RuntimeError, ValueError):  # JAX refuses a deleted argument before anything runs
            if not self._revive(executable):
                raise
            outputs = executable.compiled(*self._true_sizes, *executable.constants, *staged)

        if self._has_callbacks:  # the callbacks live only as long as this plan's route
            jax.block_until_ready(outputs or jax.effects_barrier())
        moves = self._result_moves
        if moves is None:
            moves = self._plan_results(executable, outputs)
        for i, finish in moves:
            outputs[i] = finish(outputs[i])
        if self.route.batch is None:
            return self._trees[0].unflatten(outputs)
        rows = zip(*outputs, strict=True) if outputs else [()] * len(self.examples)
        return [tree.unflatten(row) for tree, row in zip(self._trees, rows, strict=True)]

    def describe_run(self) -> Run:
        """Work out what each run records. This follows the first run, while the device is busy."""
        tally = self._transfers.tally
        if is_warming_up():
            return Run(tally, Row(), [])  # not kept in `events`, so that later calls do count
        row = self._row = self._row or tally.row(self.route.rungs)
        if self.route.batch:
            calls = [example.event(tally) for example in self.examples]
        else:
            calls = [self.route.event(tally)]
        self.events = Run(tally, row, calls, self._all_elements)
        return self.events

    def at(self, examples: Sequence[Route], executable: Executable) -> "Plan":
        """This plan at other true sizes, if its arguments' moves take any shape."""
        plan = object.__new__(Plan)
        plan.__dict__ = self.__dict__.copy()
        plan._result_moves = plan.events = None
        plan._runs_left_on_host = self._runs_on_host
        plan.examples = examples
        if batch := self.route.batch:
            plan.route = examples[0].batched(batch)
            plan._true_sizes = plan._plan_sizes(executable)
        else:
            plan.route = examples[0]
            plan._true_sizes = executable.size_arguments(examples[0].sizes)
        return plan

    def _revive(self, executable: Executable) -> bool:
        """Replace any of our arrays that the user has deleted. Return whether there were any."""
        before = [*self._true_sizes, *executable.constants]
        self._true_sizes = [*map(resident.alive, self._true_sizes)]
        executable.constants[:] = map(resident.alive, executable.constants)
        return any(map(operator.is_not, before, [*self._true_sizes, *executable.constants]))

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
            sizes = [*map(host_arrays.stacked, zip(*map(of.__getitem__, slots), strict=True))]
        if batch.is_stacked:
            return sizes
        origins = [*range(len(examples)), *[0] * (batch.slots - len(examples))]
        return [np.array(origins, np.int32), *sizes]

    def _plan_arguments(
        self, executable: Executable, leaves: Sequence[Any]
    ) -> list[tuple[int, Move]]:
        signature, batch, moves = self.route.signature, self.route.batch, []
        for i, (leaf, capacity) in enumerate(zip(leaves, executable.capacities, strict=True)):
            if batch and i in batch.separate:
                is_donated = batch.separate_results and i in signature.donated
                moves.append(
                    (i, self._transfers.move_into_slots(batch.slots, capacity, is_donated))
                )
            elif batch and i in batch.mapped:
                dtype = signature.inputs[i].dtype
                moves.append((i, self._transfers.stacking_move(batch.slots, capacity, dtype)))
            elif (i in signature.axes or type(leaf) is Padded or is_too_wide(leaf)) and (
                stage := self._transfers.argument_move(leaf, capacity)
            ):
                moves.append((i, stage))
        return moves

    def _plan_results(self, executable: Executable, outputs: list[Any]) -> list[tuple[int, Move]]:
        """Choose each output's move. This follows the first run, whose outputs show placements."""
        batch = self.route.batch
        sizes = [each.all_sizes for each in self.examples] if batch else [self.route.all_sizes]
        if executable.reported:
            reports = np.asarray(outputs.pop()).reshape(-1, len(executable.reported), 2).tolist()
            facts = executable.reported, executable.assumptions
            sizes = [read_report(*facts, *each) for each in zip(sizes, reports, strict=False)]
            self.largest = {n: max(each.get(n, 0) for each in sizes) for n in executable.reported}
        moves, unfinished = [], []
        last, true_shapes = None, []
        if (candidates := self._unfinished) is None:
            every = self._transfers.for_each_output(self._trees[0])
            candidates = [*zip(range(len(outputs)), every, strict=False)]
        for i, transfers in candidates:
            output, axes = outputs[i], executable.out_axes[i]
            # A decoder's cache has many leaves, mostly of one shape, so reuse the last shapes.
            if axes and (kind := executable.outputs[i]).shape != last:
                last, true_shapes = kind.shape, _shapes(kind, sizes)
            if batch is None and axes:
                if i not in self._any_shape:
                    self._any_shape[i] = transfers.result_moves(output, axes)
                for_shape, shape = self._any_shape[i], true_shapes[0]
                finish = (
                    for_shape(shape) if for_shape else transfers.result_move(output, shape, axes)
                )
            elif batch is None:
                finish = transfers.result_move(output, output.shape, axes)
            elif batch.separate_results:
                shapes = true_shapes if axes else [output[0].shape] * len(sizes)
                finish = transfers.move_out_of_slots(
                    shapes, axes, bool(self.route.signature.donated)
                )
            else:
                finish = transfers.unstacking_move(
                    true_shapes if axes else [output.shape[1:]] * len(sizes)
                )
            if finish:
                moves.append((i, finish))
            if finish or axes:
                unfinished.append((i, transfers))
        self._unfinished = unfinished
        if not executable.reported:
            self._result_moves = moves
        return moves


def plan_for(
    route: Route, executable: Executable, leaves: Sequence[Any], transfers: Transfers
) -> Plan:
    """The plan of one call. On a CPU, the first plan in a bucket is the pattern for the others."""
    signature = route.signature
    if route.binding is not NOTHING_BOUND or route.is_exact:
        return Plan(route, executable, leaves, transfers)
    kinds = [x.aval.dtype if type(x) is ArrayImpl else type(x) for x in leaves]
    key: Any = route.variant, route.bucket, transfers.returns, transfers.tally, *kinds
    first: Plan | None = signature.plans.get(key)
    if first:
        return first.at((route,), executable)
    plan = Plan(route, executable, leaves, transfers)
    # A committed array may have a layout of its own, which changes its move.
    varying = (leaves[i] for i in signature.axes)
    is_special = (placement(x) or is_resized_on_its_device(x) for x in varying)
    if not (Padded in map(type, leaves) or any(is_special)):
        remember(signature.plans, key, plan, _MOST_PLANS)
    return plan


def _size_arguments(route: Route, executable: Executable) -> list[Any]:
    return executable.size_arguments(route.all_sizes, route.binding.constants)


def _shapes(output: ArrayType, sizes: Sequence[Mapping[str, int]]) -> list[tuple[int, ...]]:
    """An output's true shape in each example, worked out once for examples that share a route."""
    if len(sizes) == 1:
        return [output.shape_at(sizes[0])]
    shapes = {key: output.shape_at(each) for key, each in {id(s): s for s in sizes}.items()}
    return [*map(shapes.__getitem__, map(id, sizes))]


def invalidate(donated: Any) -> None:
    """Delete donated arrays at every size, whether or not XLA got to reuse their memory."""
    for leaf in donated if type(donated) is list else [donated]:
        if type(leaf) is Padded:
            leaf._mark_donated()
        elif (type(leaf) is ArrayImpl or isinstance(leaf, jax.Array)) and not leaf.is_deleted():
            leaf.delete()
