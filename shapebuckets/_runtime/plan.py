"""The warm path: pad, run and trim, with every decision made beforehand."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from .. import _host, _jax
from .._host import Move
from .._observe.tally import Count
from .._padded import Padded
from .._tracing.region import all_hold
from .executable import Executable, clock
from .router import Route
from .transfers import Transfers

Returns: TypeAlias = Literal["jax", "numpy", "padded"]


class Plan:
    """How to run one executable for arguments of one exact shape and kind."""

    __slots__ = (
        "_donated",
        "_finishers",
        "_head",
        "_returns",
        "_sizes",
        "_stagers",
        "_transfers",
        "counts",
        "executable",
        "padding",
        "row",
        "useful",
    )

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
        self._sizes = sizes = route.sizes
        varying = route.signature.axes
        restaged = {*varying, *(i for i, leaf in enumerate(leaves) if type(leaf) is Padded)}
        self._returns = returns
        self._donated = donated
        self._transfers = transfers
        self._head = executable.size_arguments(sizes)
        stagers = ((i, transfers.stager(leaves[i], executable.rooms[i])) for i in restaged)
        self._stagers = [(i, stage) for i, stage in stagers if stage]
        self._finishers: list[tuple[int, Move]] | None = None

        self.row = executable.tally.row(executable.label)
        self.counts: list[Count] = executable.tally.size_counts(sizes)
        if route.fallback:
            self.counts.append(executable.tally.fallback_count(route.fallback))
        self.useful = sum(math.prod(leaves[i].shape) for i in varying)
        self.padding = sum(math.prod(executable.rooms[i]) for i in varying) - self.useful

    def count(self) -> None:
        row = self.row
        row.useful_elements += self.useful
        row.padded_elements += self.padding
        for count in self.counts:
            count.value += 1

    def __call__(
        self, compiled: Callable[..., list[Any]], constants: Any, leaves: list[Any]
    ) -> Any:
        """The caller reads `compiled` and `constants` first, in case they are evicted meanwhile."""
        executable = self.executable
        executable.last_used = next(clock)
        staged = leaves.copy()
        for i, stage in self._stagers:
            staged[i] = stage(staged[i])
        try:
            outputs = compiled(*self._head, *constants, *staged)
        except _jax.DebugNansError as error:
            raise FloatingPointError(f"invalid value ({error.ty}) in {error.name}") from None

        finishers = self._finishers
        if finishers is None:
            finishers = self._plan_finish(outputs)
        for i, finish in finishers:
            outputs[i] = finish(outputs[i])
        if self._donated:
            invalidate([leaves[i] for i in self._donated])
        return executable.out_tree.unflatten(outputs)

    def _plan_finish(self, outputs: list[Any]) -> list[tuple[int, Move]]:
        executable, sizes = self.executable, self._sizes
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
    if not isinstance(like, jax.Array):  # a float0 gradient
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
        array = leaf._buffer if isinstance(leaf, Padded) else leaf
        if isinstance(array, jax.Array) and not array.is_deleted():
            array.delete()
