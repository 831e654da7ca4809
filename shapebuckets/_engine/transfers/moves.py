"""How an argument gets its padding, and how a result loses it.

The host does both for NumPy arrays and on a CPU, since that compiles nothing. An array on an
accelerator or on several devices stays where it is; see `resizing.py`.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from ..._jax import host_arrays
from ..._jax.devices import own_layout
from ..._jax.host_arrays import Move
from ..._jax.meshes import is_spread
from ..._observe import compiles
from ..._observe.tally import Tally
from ..arguments.leaves import is_too_wide
from ..routing.definition import Returns
from . import resizing
from .padded import Padded, held_array, host_data

Shape: TypeAlias = tuple[int, ...]
ResultMoves: TypeAlias = Callable[[Shape], Move | None]

LABEL = "pad-or-trim"


@dataclass(slots=True)
class Transfers:
    """Makes a `Plan`'s *moves*: functions of one array, for before and after the executable."""

    returns: Returns
    tally: Tally
    may_compile: Callable[[], bool]
    state_in: Callable[[Any], Collection[int]] = lambda _tree: ()
    is_thrifty: bool = False

    def for_each_output(self, tree: Any) -> Iterator["Transfers"]:
        """An output that becomes an object's state stays a JAX array, whatever `returns` says."""
        state = self.state_in(tree) if self.returns == "numpy" else ()
        on_device = dataclasses.replace(self, returns="jax") if state else self
        return (on_device if i in state else self for i in itertools.count())

    def argument_move(self, leaf: Any, capacity: Shape) -> Move | None:
        """What turns a leaf like this one into an argument, if it is not one already."""
        if type(leaf) is jax.ShapeDtypeStruct:  # it stands for an argument that arrives late
            return None
        if is_too_wide(leaf):
            return host_arrays.padder(capacity, jax.dtypes.canonicalize_dtype(leaf.dtype))
        if isinstance(leaf, Padded):
            if leaf.capacity == capacity:
                return held_array
            move = resizing.resizer(leaf._buffer, capacity, self)
            return lambda padded: move(padded._buffer)
        is_plain = own_layout(leaf) is None
        if not is_resized_on_its_device(leaf):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, True)
            return host_arrays.padder(capacity, dtype, passes_a_full_array=is_plain)
        is_ready = leaf.shape == capacity and is_plain
        return None if is_ready else resizing.resizer(leaf, capacity, self)

    def result_move(self, like: Any, shape: Shape, axes: tuple[int, ...]) -> Move | None:
        """What turns an output like this one into a result, if it is not one already."""
        if self.returns == "jax" and like.shape == shape:
            return None
        if for_shape := self.result_moves(like, axes):
            return for_shape(shape)
        return None if like.shape == shape else resizing.resizer(like, shape, self)

    def result_moves(self, like: Any, axes: tuple[int, ...]) -> ResultMoves | None:
        """`result_move` for any shape, unless the output is trimmed on its own devices."""
        whole, itemsize = like.shape, like.dtype.itemsize
        if self.returns == "padded" and not isinstance(like, np.ndarray):
            return lambda shape: (lambda output: Padded._of(output, shape, axes)) if axes else None
        if self._ends_on_host(like):

            def to_numpy(shape: Shape) -> Move:
                cut = host_arrays.cutter(shape, whole, itemsize)
                return np.asarray if shape == whole else lambda output: cut(np.asarray(output))

            return to_numpy
        if is_resized_on_its_device(like):
            return None
        trimmer = host_arrays.trimmer(like)
        return lambda shape: None if shape == whole else trimmer(shape)

    def stacking_move(self, slots: int, capacity: Shape, dtype: Any) -> Move:
        """What turns one leaf of each example into the argument of a batch."""

        def stack(leaves: Sequence[Any]) -> Any:
            if {*map(type, leaves)} != {np.ndarray}:
                self.tally.host_round_trips += sum(map(_is_on_accelerator, leaves))
            return _stacked(leaves, slots, capacity, dtype)

        return stack

    def move_into_slots(self, slots: int, capacity: Shape, is_donated: bool) -> Move:
        """What turns one leaf of each example into an array for each slot of a batch."""

        def stage(leaf: Any) -> Any:
            move = self.argument_move(leaf, capacity) if hasattr(leaf, "shape") else None
            return move(leaf) if move else leaf

        def arrays(leaves: Sequence[Any]) -> list[Any]:
            staged = [
                x._buffer if type(x) is Padded and x._buffer.shape == capacity else stage(x)
                for x in leaves
            ]
            if len(staged) == slots or not is_donated:
                return staged + staged[:1] * (slots - len(staged))
            # A buffer can be donated only once, so each spare slot needs one of its own.
            for leaf in leaves:
                if type(leaf) is Padded and leaf._spares and leaf.capacity == capacity:
                    staged += leaf._take_spares()
            return staged[:slots] + [
                host_arrays.zeros_like(staged[0]) for _ in range(len(staged), slots)
            ]

        return arrays

    def copy_repeated(self, arguments: list[Any], donated: Sequence[int]) -> None:
        """Examples may start from one donated array, but XLA needs a buffer for each."""
        every = [x for each in arguments for x in (each if type(each) is list else [each])]
        if len({*map(id, every)}) == len(every):
            return
        uses = Counter(map(id, every))
        for rows in map(arguments.__getitem__, donated):
            for slot, array in enumerate(rows):
                if uses[id(array)] > 1 and isinstance(array, jax.Array):
                    uses[id(array)] -= 1
                    rows[slot] = copied(array)

    def move_out_of_slots(
        self, shapes: Sequence[Shape], axes: tuple[int, ...], keeps_spares: bool
    ) -> Move:
        """What turns an array for each slot of a batch into a result for each example."""

        def wrap(rows: list[Any]) -> list[Any]:
            pairs = zip(rows, shapes, strict=False)
            if isinstance(rows[0], np.ndarray):  # the gradient of an integer
                return [np.zeros(shape, row.dtype) for row, shape in pairs]
            if self.returns != "padded":
                moves = [(row, self.result_move(row, shape, axes)) for row, shape in pairs]
                return [move(row) if move else row for row, move in moves]
            if not axes:
                return rows[: len(shapes)]
            results = [Padded._of(row, shape, axes) for row, shape in pairs]
            if keeps_spares:
                results[0]._spares = rows[len(shapes) :]
            return results

        return wrap

    def unstacking_move(self, shapes: Sequence[Shape]) -> Move:
        """What turns an output of a batch into a result for each example."""

        def unstack(output: Any) -> list[Any]:
            self.tally.host_round_trips += self.returns != "numpy" and _is_on_accelerator(output)
            host = host_arrays.raw(output)
            rows = [host[_place(slot, shape)] for slot, shape in enumerate(shapes)]
            # A row is a view, so keeping one would keep the whole batch in memory.
            if host.nbytes > host_arrays.BYTES_WORTH_FREEING:
                rows = [row.copy() for row in rows]
            if self._ends_on_host(output):
                return rows
            maker = host_arrays.makers(output)
            return [maker(shape)(row) for shape, row in zip(shapes, rows, strict=True)]

        return unstack

    def _ends_on_host(self, output: Any) -> bool:
        is_float0 = isinstance(output, np.ndarray)  # the gradient of an integer
        return is_float0 or (self.returns == "numpy" and not host_arrays.is_key(output.dtype))

    # The rest of the `resizing.Account` protocol

    def compiling(self) -> AbstractContextManager[None]:
        return compiles.counted(self.tally, LABEL)

    def note_round_trip(self) -> None:
        self.tally.host_round_trips += 1


def is_resized_on_its_device(leaf: Any) -> bool:
    """If so, its move is for one shape. The host's moves take an array of any shape."""
    return is_spread(leaf) or host_arrays.is_on_accelerator(leaf)


def copied(leaf: Any) -> Any:
    """A copy of `leaf`, which can be donated without deleting the original."""
    if type(leaf) is Padded:
        return Padded._of(copied(leaf._live_buffer()), leaf.shape, leaf._axes)
    return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf


@functools.lru_cache(maxsize=4096)
def _place(slot: int, shape: Shape) -> Any:
    """The index of an example's data in a stacked batch."""
    return slot, *host_arrays.front(shape), ...


def _stacked(leaves: Sequence[Any], slots: int, capacity: Shape, dtype: Any) -> Any:
    if host_arrays.is_key(dtype):
        bits = [host_data(keys) for keys in leaves]
        whole = (*capacity, *bits[0].shape[len(capacity) :])
        return host_arrays.as_keys(_stacked(bits, slots, whole, bits[0].dtype), dtype)
    if all(type(leaf) is np.ndarray and leaf.shape == capacity for leaf in leaves):
        return np.array([*leaves, *[leaves[0]] * (slots - len(leaves))], dtype)
    stack = np.zeros((slots, *capacity), dtype)
    for slot, leaf in enumerate(leaves):
        stack[_place(slot, getattr(leaf, "shape", ()))] = leaf
    stack[len(leaves) :] = stack[0]
    return stack


def _is_on_accelerator(leaf: Any) -> bool:
    return host_arrays.is_on_accelerator(held_array(leaf))
