"""Slices, gathers, pads and the like in one form: an offset, and a stride for each axis."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]

# Each of these is only a reshape if it keeps the dtype and the element count, and has one result.
_RESHAPES = ("convert_element_type", "copy", "reduce_sum", "reshape", "squeeze", "stage", "unstack")


class View(NamedTuple):
    """Some elements of a flat array, as NumPy would describe them."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, shape: Shape) -> "View":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def order(self) -> Hashable:
        """Equal for views that list the same elements in the same order, whatever their shapes."""
        runs: list[tuple[int, int]] = []
        for length, stride in self._long_axes():
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
        return self.offset, *runs

    def positions(self) -> np.ndarray:
        coordinates = np.indices(self.shape, sparse=True)
        steps = (each * stride for each, stride in zip(coordinates, self.strides, strict=True))
        return np.asarray(sum(steps, self.offset))

    def window(self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None) -> "View":
        strides = np.multiply(self.strides, steps or 1)
        return View(
            shape, tuple(map(int, strides)), self.offset + int(np.dot(starts, self.strides))
        )

    def clamped_window(self, starts: Iterable[Any], shape: Shape) -> "View":
        room = np.subtract(self.shape, shape)
        return self.window([*np.clip([*map(int, starts)], 0, room)], shape, None)

    def flipped(self, axes: Iterable[int]) -> "View":
        steps = [-1 if axis in axes else 1 for axis in range(len(self.shape))]
        starts = [(length - 1) * (step < 0) for length, step in zip(self.shape, steps, strict=True)]
        return self.window(starts, self.shape, steps)

    def reshaped(self, shape: Shape) -> "View | None":
        if self.order == (whole := View.whole(shape)._replace(offset=self.offset)).order:
            return whole
        strides = [stride for _, stride in self._long_axes()]
        if [n for n, _ in self._long_axes()] != [n for n in shape if n != 1]:
            return None
        return View(shape, tuple(0 if n == 1 else strides.pop(0) for n in shape), self.offset)

    def spread(self, shape: Shape, axes: Sequence[int]) -> "View":
        """Broadcast to `shape`, with its own axes at `axes`."""
        kept = {axis: self.strides[i] for i, axis in enumerate(axes) if self.shape[i] != 1}
        return View(shape, tuple(kept.get(axis, 0) for axis in range(len(shape))), self.offset)

    def gathered(
        self, indices: np.ndarray, numbers: Any, sizes: Sequence[int], shape: Shape
    ) -> "View | None":
        """What a gather takes or a scatter writes, if its indices are in range and evenly apart."""
        window_axes, collapsed, indexed, batched, _ = numbers
        room = np.subtract(self.shape, sizes)[[*indexed]]
        if batched or not indices.size or (indices < 0).any() or (indices > room).any():
            return None
        starts = np.asarray(indices @ np.array([self.strides[axis] for axis in indexed], int))
        first = int(starts.flat[0])
        steps = [
            int(np.take(starts, min(n - 1, 1), i).flat[0]) - first
            for i, n in enumerate(starts.shape)
        ]
        if not np.array_equal(View(starts.shape, tuple(steps), first).positions(), starts):
            return None
        within = [stride for axis, stride in enumerate(self.strides) if axis not in collapsed]
        strides = ((within if axis in window_axes else steps).pop(0) for axis in range(len(shape)))
        return View(shape, tuple(strides), self.offset + first)

    def _long_axes(self) -> list[tuple[int, int]]:
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]


def read(name: str, x: View, indices: Any, params: Mapping[str, Any], shape: Shape) -> View | None:
    """The result of a primitive as a view of its first operand. `indices` are the others."""
    match name:
        case "slice":
            return x.window(params["start_indices"], shape, params["strides"])
        case "dynamic_slice":
            return x.clamped_window(indices, shape)
        case "gather":
            return x.gathered(indices[0], params["dimension_numbers"], params["slice_sizes"], shape)
        case "rev":
            return x.flipped(params["dimensions"])
        case "transpose":
            return View(shape, tuple(x.strides[axis] for axis in params["permutation"]), x.offset)
        case "broadcast_in_dim":
            return x.spread(shape, params["broadcast_dimensions"])
        case "reshape" if params["dimensions"] is not None:
            return None
        case _ if name in _RESHAPES:
            return x.reshaped(shape) if math.prod(shape) == math.prod(x.shape) else None
    return None


def written(name: str, x: View, indices: Any, params: Mapping[str, Any], new: Shape) -> View | None:
    """Where in its result, `x`, a primitive puts an operand of shape `new`."""
    if name == "dynamic_update_slice":
        return x.clamped_window(indices, new)
    if name == "pad":
        low, high, between = np.array(params["padding_config"], int).reshape(-1, 3).T
        return None if min([0, *low, *high]) < 0 else x.window([*low], new, [*between + 1])
    window_axes, inserted, *_ = numbers = params["dimension_numbers"]
    lengths = (new[axis] for axis in window_axes)
    sizes = [1 if axis in inserted else next(lengths, 1) for axis in range(len(x.shape))]
    return x.gathered(indices[0], numbers, sizes, new) if params["unique_indices"] else None
