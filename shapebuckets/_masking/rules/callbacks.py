"""Python that runs on the host. The padding is cut off there, so that it sees true shapes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._program.jaxprs import parameter_leaves
from ..operand import Operand
from ..size import Shape, Unmaskable, capacities, length, varies
from ..step import Step, require_fixed
from ..table import rule


def at_true_shapes(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Operand],
    results: Sequence[Shape] = (),
) -> tuple[Callable[..., Any], list[Any]]:
    """A host function of padded arrays that stands for `function`, and the arrays to call it with.

    The host function trims the operands, calls `function`, and pads its results to the capacities
    of `results`. The executable keeps it alive, so `function` must hold no tracer, `Step` or
    `Size`.
    """
    if any(varies(*x.shape) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in operands):
        raise Unmaskable(
            "the host cannot trim an array of keys", "pass `jax.random.key_data(keys)`"
        )
    shapes = [*(x.shape for x in operands), *results]
    ends = np.cumsum([len(shape) for shape in shapes])
    lengths = jnp.asarray([length(dim) for shape in shapes for dim in shape], np.int32)
    padded_shapes = [*map(capacities, results)]

    def on_host(lengths: Any, *arrays: Any) -> list[Any]:
        true = [tuple(shape.tolist()) for shape in np.split(np.asarray(lengths), ends)[:-1]]
        returned = function(*map(_trimmed, arrays, true))
        triples = zip(returned, true[len(arrays) :], padded_shapes, strict=True)
        return [_padded(*triple) for triple in triples]

    return on_host, [lengths, *(x.array for x in operands)]


def _trimmed(array: Any, shape: tuple[int, ...]) -> Any:
    # In NumPy, since slicing a JAX array would compile for each size.
    return array if array.shape == shape else np.asarray(array)[*map(slice, shape)]


def _padded(array: Any, shape: tuple[int, ...], padded_shape: tuple[int, ...]) -> Any:
    if np.shape(array) != shape:
        raise RuntimeError(f"a callback returned shape {np.shape(array)}, but declared {shape}")
    widths = [(0, padded - true) for true, padded in zip(shape, padded_shape, strict=True)]
    return array if shape == padded_shape else np.pad(np.asarray(array), widths)


@rule("debug_print", limit="`partitioned=True`, or a varying array of keys")
def debug_print(step: Step, *operands: Operand, **params: Any) -> list[Any]:
    _require_whole(params)
    what, way_out = "what is printed, other than arrays and numbers,", "print `jnp.asarray(n)`"
    require_fixed(parameter_leaves(params), what, way_out)
    on_host, arrays = at_true_shapes(functools.partial(step.primitive.impl, **params), operands)
    jax.debug.callback(on_host, *arrays, ordered=params["ordered"])
    return []


@rule(
    "debug_callback io_callback pure_callback",
    limit="`partitioned=True`, or a varying array of keys",
)
def callback(step: Step, *operands: Operand, callback: Callable[..., Any], **params: Any) -> Any:
    _require_whole(params)

    def with_jax_arrays(*arrays: Any) -> Any:
        """Pass the callback arrays that are committed to the CPU, as JAX does."""
        return callback(*jax.device_put(arrays, jax.local_devices(backend="cpu")[0])) or ()

    on_host, arrays = at_true_shapes(with_jax_arrays, operands, step.shapes)
    if "result_avals" not in params:
        return step.bind(*arrays, callback=on_host)
    pairs = zip(params["result_avals"], step.shapes, strict=True)
    results = tuple(aval.update(shape=capacities(shape)) for aval, shape in pairs)
    return step.bind(*arrays, callback=on_host, result_avals=results)


def _require_whole(params: Mapping[str, Any]) -> None:
    if params.get("partitioned"):
        raise Unmaskable("a shard has no true shape once it is padded", "drop `partitioned=True`")
