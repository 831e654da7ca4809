"""`sb.pad_to_bucket`: padding without masking, for functions that need concrete shapes."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._arguments.call import Call
from .._arguments.form import SizeNames
from .._arguments.layout import names_in, parse_tree, spec_of_each_leaf
from .._decorator import Options, assemble
from .._errors import SizeError
from .._function import Bucketed
from .._masking.moves import fit
from .._masking.operand import positions, where
from .._masking.program import SizeArguments
from .._padded import unpadded
from .._runtime.builder import program_for
from .._runtime.engine import Engine
from .._runtime.signature import Signature, Variant
from .._sizes.expr import Var
from .._sizes.region import Bucket
from .._tracing.trace import ArrayType

P = ParamSpec("P")
R = TypeVar("R")

_current: contextvars.ContextVar[Mapping[str, tuple[jax.Array, int]]]
_current = contextvars.ContextVar("true size and capacity of each dimension")


def pad_to_bucket(
    dims: Mapping[str, Any],
    out: Any = None,
    fill: Any = 0,
    *,
    size_argnames: SizeNames = None,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Bucketed[P, R]]:
    """Pad to a bucket and mask nothing: the function sees concrete, padded shapes.

    It finds the true sizes with `sb.size` and `sb.mask`, and answers for its own padding.

    Args:
        dims: As for `bucketed`.
        out: The spec of the result, or a prefix tree of specs. Named axes are trimmed to their
            true size. Without it the result is left whole.
        fill: The value in the padding, or a dict of values by parameter.
        size_argnames: As for `bucketed`. The function is given the bucket, as an int.
        **options: As for `bucketed`.
    """
    out_specs = parse_tree(out, "the result")

    def decorate(function: Callable[P, R]) -> Bucketed[P, R]:
        signature_type = functools.partial(_ManualSignature, _Manual(out_specs, fill))
        result = assemble(function, dims, size_argnames, options, signature_type)
        names = result._engine.dispatcher.router.dims.names
        if unknown := [name for name in names_in(out_specs) if name not in names]:
            raise ValueError(f"out names {unknown[0]!r}, but the dimensions are {names}")
        if isinstance(fill, Mapping) and (unknown := sorted(fill.keys() - dims.keys())):
            raise ValueError(f"fill names {unknown[0]!r}, but only {list(dims)} are padded")
        result._engine.call_transformed = functools.partial(_call_traced, result._engine)
        return result

    return decorate


def _call_traced(engine: Engine, call: Call) -> Any:
    """Under a transformation the function still needs its padding, which `jnp` can add."""
    leaves = [jnp.asarray(unpadded(leaf)) for leaf in call.leaves]
    structs = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
    router = engine.dispatcher.router
    signature, sizes = router.identify(call._replace(leaves=structs), structs)
    route = router.route(signature, sizes, structs)
    program = program_for(route)
    padded = [
        fit(x, each.shape_at(route.lengths))
        for x, each in zip(leaves, signature.inputs, strict=True)
    ]
    outputs = program([*map(jnp.asarray, program.size_arguments(sizes))], (), padded)
    shapes = (output.shape_at(sizes) for output in program.outputs)
    return program.out_tree.unflatten(map(fit, outputs, shapes))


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


@dataclass(frozen=True)
class _Manual:
    out: Any
    fill: Any


class _ManualSignature(Signature):
    def __init__(self, manual: _Manual, *args: Any) -> None:
        super().__init__(*args)
        self.jit_can_run = False
        fill, arguments = manual.fill, self.layout.arguments
        fills = {
            i: fill.get(arguments[i], 0) if isinstance(fill, Mapping) else fill for i in self.axes
        }
        make = functools.partial(_ManualProgram, self.function, self.axes, fills, manual.out)
        self._variants = [Variant(program=make)]


class _ManualProgram:
    constants: Sequence[Any] = ()
    reported: Sequence[Any] = ()
    assumptions: Sequence[Any] = ()
    poison: jax.Array | None = None
    out_tree: Any
    outputs: Sequence[ArrayType]

    def __init__(
        self, function: Any, axes: Any, fills: Mapping[int, Any], out: Any, bucket: Bucket
    ) -> None:
        self._function = function
        self._axes = axes
        self._fills = fills
        self._out = out
        self._rungs = dict(bucket.rungs)
        self.size_arguments = SizeArguments(tuple(self._rungs))

    def __call__(
        self, sizes: Sequence[Any], _constants: Any, leaves: Sequence[Any], /
    ) -> list[Any]:
        true_sizes = self.size_arguments.unpack(sizes)
        token = _current.set({name: (true_sizes[name], rung) for name, rung in self._rungs.items()})
        try:
            leaves = list(leaves)
            for i, fill in self._fills.items():
                if not (np.ndim(fill) == 0 and fill == 0):  # the padding arrives as zeros
                    leaves[i] = _filled(leaves[i], self._axes[i], fill)
            result = self._call(leaves)
            outputs, self.out_tree = jax.tree.flatten(result)
            specs = spec_of_each_leaf(self._out, result, "the result")
            finished = [*map(self._finish, map(jnp.asarray, outputs), specs)]
        finally:
            _current.reset(token)
        self.outputs = [each for _, each in finished]
        return [array for array, _ in finished]

    def _call(self, leaves: Sequence[Any]) -> Any:
        try:
            return self._function(leaves, self._rungs)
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
