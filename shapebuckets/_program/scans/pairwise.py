"""Checks that a combining function treats each pair by itself.

JAX asks for that but does not check it: it hands the function many pairs at once, along the scan's
axis. We run it on one pair, under `vmap`, which would change the result of a function that looks
along that axis. Two traces, of 2 pairs and of 3, show where the axis is in each of their values.
"""

import math
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from ... import _jax
from ..jaxprs import CALLS, parameter_leaves
from ..symbolic.symbols import is_symbol, size_value_p

COUNTS = (2, 3)

# These call Python or a kernel, or draw bits, and need not do the same under `vmap`.
_OPAQUE = frozenset([
    *("pure_callback", "ffi_call", "pallas_call", "custom_partitioning", "shard_map"),
    *("random_bits", "random_split", "rng_bit_generator", "rng_uniform"),
])  # fmt: skip
_AXES = ("axis", "axes", "dimension", "dimensions")
_INDEXED_AXES = ("start_index_map", "scatter_dims_to_operand_dims")
# `gcd` loops until every element is done, but leaves the finished elements alone.
_ELEMENTWISE_JITS = ("gcd",)


def is_pairwise(two: _jax.Jaxpr, three: _jax.Jaxpr) -> bool:
    """False if in doubt."""
    (a, a_consts), (b, b_consts) = (
        _jax.open_jaxpr(_jax.to_base_primitives(j)) for j in (two, three)
    )
    return (
        not a.effects
        and (len(a_consts), len(a.eqns)) == (len(b_consts), len(b.eqns))
        and all(map(_are_equal, a_consts, b_consts))
        and all(map(_is_same_operand, a.outvars, b.outvars))
        and all(map(_keeps_pairs_apart, a.eqns, b.eqns))
    )


def _keeps_pairs_apart(a: _jax.Equation, b: _jax.Equation) -> bool:
    name = a.primitive.name
    if a.primitive is not b.primitive or len(a.invars) != len(b.invars) or name in _OPAQUE:
        return False
    if not (_jax.is_own(a.primitive) or a.primitive is size_value_p):
        return False
    if not all(map(_is_same_operand, a.invars, b.invars)):
        return False
    inputs, outputs = [*map(_axes, a.invars, b.invars)], [*map(_axes, a.outvars, b.outvars)]
    if any(len(axes) > 1 for axes in outputs):
        return False
    if name == "jit" and a.params["name"] in _ELEMENTWISE_JITS:
        return True
    bodies = [[*filter(_jax.is_jaxpr, parameter_leaves(each.params))] for each in (a, b)]
    if not all(map(is_pairwise, *bodies)):
        return False
    if name in (*CALLS.split(), "remat2", "cond", "while") or name.startswith("custom_"):
        return True
    if name == "scan":
        return bool(a.params["length"] == b.params["length"])
    if not any(inputs):
        return name == "broadcast_in_dim" or not any(outputs)
    return all(outputs) and not _works_along(a, b, inputs[0])


def _works_along(a: _jax.Equation, b: _jax.Equation, axes: list[int]) -> bool:
    """Whether it moves or mixes the elements along one of `axes` of its first operand."""
    name, params = a.primitive.name, a.params
    if not axes or name == "stack":
        return False
    if name == "reshape":
        old = a.invars[0].aval.shape[: axes[0]]
        new = a.outvars[0].aval.shape[: _axes(a.outvars[0], b.outvars[0])[0]]
        return params["dimensions"] is not None or math.prod(old) != math.prod(new)
    if name == "pad":
        return any(params["padding_config"][axes[0]])
    if name == "fft":
        return bool(axes[0] >= a.invars[0].aval.ndim - len(params["fft_lengths"]))
    if name == "conv_general_dilated":
        return bool(axes[0] != params["dimension_numbers"].lhs_spec[0])
    if "window_dimensions" in params:
        return params["window_dimensions"][axes[0]] != 1 or any(params["padding"][axes[0]])
    named = [params.get(each) for each in _AXES]
    named += [getattr(params.get("dimension_numbers"), each, None) for each in _INDEXED_AXES]
    return axes[0] in parameter_leaves(named)


def _axes(a: Any, b: Any) -> list[int]:
    """The axes whose lengths differ between the traces of 2 pairs and of 3.

    The scan's axis is listed once. An axis that differs in any other way is listed twice.
    """
    shapes = (getattr(each.aval, "shape", ()) for each in (a, b))
    lengths = [
        tuple(n.expr if is_symbol(n) else n for n in pair) for pair in zip(*shapes, strict=False)
    ]
    differing = [i for i, (m, n) in enumerate(lengths) if m != n]
    return differing + [i for i in differing if lengths[i] != COUNTS]


def _is_same_operand(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (type(a) is not jex.Literal or _are_equal(a.val, b.val))


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or is_symbol(a) or isinstance(a, jax.Array):
        return a is b or (is_symbol(a) and is_symbol(b) and a.expr == b.expr)
    return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()
