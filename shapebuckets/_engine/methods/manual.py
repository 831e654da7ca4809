"""`sb.pad_to_bucket`: padding without masking, for functions that need concrete shapes."""

import contextvars
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._errors import SizeError
from ..._masking.operand import positions, where
from ..._masking.program import Program, SizeArguments
from ..._program.trace import ArrayType, Subject
from ..._sizes.expr import Var
from ..._sizes.region import Bucket
from ..arguments.layout import spec_of_each_leaf
from . import Method, Request, Variant

_current: contextvars.ContextVar[Mapping[str, tuple[jax.Array, int]]]
_current = contextvars.ContextVar("true size and capacity of each dimension")


def size(name: str) -> jax.Array:
    """Inside a `pad_to_bucket` function: the true size of a dimension, as a traced int32."""
    return _dimension(name)[0]


def mask(name: str) -> jax.Array:
    """Inside a `pad_to_bucket` function: a vector that is True at data and False at padding."""
    true_size, capacity = _dimension(name)
    return positions([capacity], 0) < true_size


def _dimension(name: str) -> tuple[jax.Array, int]:
    dimensions = _current.get(None)
    if dimensions is None:
        raise RuntimeError(
            "sb.size and sb.mask work only inside an sb.pad_to_bucket function; "
            "under sb.bucketed, x.shape is already the true shape"
        )
    if name not in dimensions:
        raise ValueError(f"there is no dimension {name!r}; the dimensions are {list(dimensions)}")
    return dimensions[name]


@dataclass(frozen=True, eq=False)
class Manual(Method):
    """Traces the function at each bucket's padded shapes. The function does its own masking."""

    name = "manual"
    shows_padding = True

    out: Any
    """The result's tree of specs."""
    fill: Any

    def trace(self, request: Request, known: Sequence[Variant]) -> Variant:
        return Variant(self, functools.partial(_ManualProgram, self, request.subject))

    def fill_of(self, argument: str) -> Any:
        return self.fill.get(argument, 0) if isinstance(self.fill, Mapping) else self.fill


class _ManualProgram(Program):
    def __init__(self, method: Manual, subject: Subject, bucket: Bucket) -> None:
        self._method = method
        self._subject = subject
        self._rungs = dict(bucket.rungs)
        self.size_arguments = SizeArguments(tuple(self._rungs))

    def __call__(self, sizes: Any, _constants: Any, leaves: Any, *_rest: Any) -> list[Any]:
        true_sizes, _ = self.size_arguments.unpack(sizes)
        token = _current.set({name: (true_sizes[name], rung) for name, rung in self._rungs.items()})
        try:
            subject = self._subject
            result = self._call([*map(self._fill, leaves, subject.inputs, subject.arguments)])
            outputs, self.out_tree = jax.tree.flatten(result)
            specs = spec_of_each_leaf(self._method.out, result, "the result")
            finished = [*map(self._finish, map(jnp.asarray, outputs), specs)]
        finally:
            _current.reset(token)
        self.outputs = [each for _, each in finished]
        return [array for array, _ in finished]

    def _fill(self, leaf: jax.Array, kind: ArrayType, argument: str) -> jax.Array:
        fill = self._method.fill_of(argument)
        if np.ndim(fill) == 0 and fill == 0:  # the padding arrives as zeros
            return leaf
        return _filled(leaf, [n.text if isinstance(n, Var) else None for n in kind.shape], fill)

    def _call(self, leaves: Sequence[Any]) -> Any:
        try:
            return self._subject.function(leaves, self._rungs)
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            error.args = (
                f"{error.args[0]}\n\nThe padded shapes are plain ints here, but any `jnp` function "
                "of them is traced. Compute loop bounds and shapes with NumPy or `math`, as in "
                "`math.log2(x.shape[0])`. `sb.size` is traced too: use it in `jnp.where`.",
            )
            raise

    def _finish(self, array: jax.Array, spec: Any) -> tuple[jax.Array, ArrayType]:
        axes = spec.axes(array.shape, "the result") if spec else (None,) * array.ndim
        for axis, name in enumerate(axes):
            if name and array.shape[axis] != self._rungs[name]:
                raise SizeError(
                    f"out calls axis {axis} of a result {name!r}, but it has length "
                    f'{array.shape[axis]} in the bucket {name}={self._rungs[name]}; write "_"'
                )
        shape = tuple(Var(name) if name else n for name, n in zip(axes, array.shape, strict=True))
        weak_type = jax.typeof(array).weak_type
        zero_padded = _jax.with_weak_type(_filled(array, axes, 0), weak_type)
        return zero_padded, ArrayType(shape, array.dtype, weak_type)


def _filled(array: jax.Array, axes: Sequence[str | None], fill: Any) -> jax.Array:
    for axis, name in enumerate(axes):
        if name:
            array = where(positions(array.shape, axis) < size(name), array, np.asarray(fill)[()])
    return array
