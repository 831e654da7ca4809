"""Stacks examples that share a bucket, runs them as one, and deals the results out."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _host, _jax
from .._host import Move
from .._observe.tally import Count
from .._padded import Padded
from .dispatcher import Dispatcher
from .executable import Executable, clock
from .plan import Returns, invalidate, with_data_sizes
from .router import Route
from .transfers import is_on_accelerator


class Member:
    """What the examples of one exact shape have in common. Most is filled in at the first run."""

    __slots__ = ("counts", "fronts", "route", "size_arguments", "useful")

    def __init__(self, route: Route, own_leaves: Sequence[Any]) -> None:
        self.route = route
        self.fronts = [_host.front(getattr(leaf, "shape", ())) for leaf in own_leaves]
        self.useful = route.signature.elements(route.sizes)
        self.size_arguments: list[np.ndarray] | None = None
        self.counts: list[Count] = []


def run_batch(
    dispatcher: Dispatcher,
    executable: Executable,
    route: Route,
    leaves: Sequence[Any],
    members: Sequence[Member],
    own_leaves: Sequence[Sequence[Any]],
) -> list[Any] | None:
    """`leaves` are those of any one example. None if the executable has just been evicted."""
    constants, compiled = executable.constants, executable.compiled
    if compiled is None:
        return None
    assert route.batch is not None
    executable.last_used = next(clock)
    signature, count = route.signature, route.batch.count
    for member in members:
        if member.size_arguments is None:
            member.counts = dispatcher.tally.size_counts(member.route.sizes)
            member.size_arguments = executable.size_arguments(member.route.sizes)

    # Spare slots repeat a real example, since garbage could keep a loop running.
    slots = [*members, *[members[0]] * (count - len(members))]
    sizes = [
        np.array(column) for column in zip(*(m.size_arguments or () for m in slots), strict=True)
    ]
    staged = list(leaves)
    for own, i in enumerate(route.batch.mapped):
        parts = [(m.fronts[own], each[own]) for m, each in zip(members, own_leaves, strict=True)]
        staged[i] = _stacked(parts, count, executable.rooms[i], signature.inputs[i].dtype)
    for i, leaf in enumerate(leaves):
        if i not in route.batch.mapped and (i in signature.axes or type(leaf) is Padded):
            stage = dispatcher.transfers.stager(leaf, executable.rooms[i])
            staged[i] = stage(leaf) if stage else leaf

    try:
        outputs = compiled(*sizes, *constants, *staged)
    except _jax.DebugNansError as error:
        raise _jax.as_public_error(error) from None
    if outputs and is_on_accelerator(outputs[0]):  # a batch is stacked and dealt on the host
        trips = sum(is_on_accelerator(leaf) for each in own_leaves for leaf in each)
        dispatcher.tally.host_round_trips += trips + len(outputs) * (dispatcher.returns != "numpy")
    results = _dealt(executable, outputs, members, dispatcher.returns)
    own_donated = [own for own, i in enumerate(route.batch.mapped) if i in signature.donated]
    invalidate([each[own] for own in own_donated for each in own_leaves])
    return results


def count_batch(executable: Executable, route: Route, members: Sequence[Member], hit: bool) -> None:
    assert route.batch is not None
    row, useful = executable.tally.row(route.label), sum(member.useful for member in members)
    row.hits += len(members) * hit
    row.misses += len(members) * (not hit)
    row.useful_elements += useful
    row.padded_elements += route.batch.count * executable.elements - useful
    for member in members:
        for count in member.counts:
            count.value += 1


def _stacked(parts: Sequence[tuple[Any, Any]], count: int, room: Sequence[int], dtype: Any) -> Any:
    if _host.is_key(dtype):
        bits = [
            (front, _host.raw(keys.unpad() if type(keys) is Padded else keys))
            for front, keys in parts
        ]
        first = bits[0][1]
        return _host.as_keys(
            _stacked(bits, count, (*room, *first.shape[len(room) :]), first.dtype), dtype
        )
    stack = np.zeros((count, *room), dtype)
    for slot, (front, leaf) in enumerate(parts):
        stack[slot, *front] = leaf
    stack[len(parts) :] = stack[0]
    return stack


def _dealt(
    executable: Executable, outputs: list[Any], members: Sequence[Member], returns: Returns
) -> list[Any]:
    hosts = [*map(_host.raw, outputs)]
    sizes = [member.route.sizes for member in members]
    if executable.reported:
        sizes = [*map(functools.partial(with_data_sizes, executable), sizes, hosts.pop())]
    columns = []
    for batched, host, output, axes in zip(
        outputs, hosts, executable.outputs, executable.out_axes, strict=False
    ):
        finisher = functools.cache(functools.partial(_finisher, batched, axes, returns))
        rows = [host[slot, ...] for slot in range(len(members))]
        if output.varies:
            shapes = map(output.shape_at, sizes)
            columns.append([finisher(s)(row) for s, row in zip(shapes, rows, strict=True)])
        else:
            columns.append([*map(finisher(output.shape_at({})), rows)])
    by_example = zip(*columns, strict=True) if columns else [()] * len(members)
    return [*map(executable.out_tree.unflatten, by_example)]


def _finisher(
    batched: Any, axes: tuple[int, ...], returns: Returns, shape: tuple[int, ...]
) -> Move:
    """What turns one example's row of an output, on the host, into its result."""
    cut = operator.itemgetter((*_host.front(shape), ...))
    if not isinstance(batched, jax.Array) or (
        returns == "numpy" and not _host.is_key(batched.dtype)
    ):
        return cut
    if returns == "padded" and axes:
        whole = _host.maker(batched.shape[1:], batched)
        return lambda row: Padded._of(whole(row), shape, axes)
    make = _host.maker(shape, batched)
    return make if shape == batched.shape[1:] else lambda row: make(cut(row))
