"""`vmap` for examples whose arrays stay in buffers of their own.

Stacking eight caches for `vmap` would copy them at every step, and turn each one's update into a
scatter. Here an argument may be `Separate`: one array for each slot of the batch. In

    cache = dynamic_update_slice(cache, row @ weights, n)
    scores = cache @ query

`row @ weights` runs once for the whole batch, which is what batching gains. The update and
`cache @ query` share nothing between examples, so they run once for each, the update in place.
Any other use of a separate value stacks it first, on the device.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax

Separate = list
"""One array for each slot."""

# These run slot by slot when their largest operand is separate. None of them loops or has an
# effect, so garbage in a spare slot's buffer does no harm.
_MOVES = frozenset(
    [
        lax.broadcast_in_dim_p,
        lax.concatenate_p,
        lax.convert_element_type_p,
        lax.copy_p,
        lax.dynamic_slice_p,
        lax.dynamic_update_slice_p,
        lax.gather_p,
        lax.pad_p,
        lax.reshape_p,
        lax.scatter_add_p,
        lax.scatter_p,
        lax.select_n_p,
        lax.slice_p,
        lax.squeeze_p,
        lax.transpose_p,
    ]
)
# These also run slot by slot. Their results are stacked, since otherwise every later operation
# would be compiled once for each slot.
_READS = frozenset([lax.dot_general_p, lax.reduce_max_p, lax.reduce_min_p, lax.reduce_sum_p])
_AXIS = "shapebuckets_slots"


def run_batch(
    function: Callable[..., list[Any]],
    arguments: Sequence[Any],
    stacked: Collection[int],
    origins: jax.Array,
    separate_results: Callable[[], int],
) -> list[Any]:
    """`function` for each slot. An argument is `Separate`, one of `stacked`, or else shared.

    `origins` has the index of the example that each slot computes. A spare slot repeats an example.
    The first `separate_results()` results are `Separate`, and the rest are stacked.
    """

    def in_one_slot(origin: jax.Array, *values: Any) -> tuple[list[Any], list[Any]]:
        jaxpr = jax.make_jaxpr(function)(*(x[0] if type(x) is Separate else x for x in values))
        batch = _Batch(len(origins), origin)
        inputs = [
            _Value(rows=x) if type(x) is Separate else _Value(x, is_shared=i not in stacked)
            for i, x in enumerate(values)
        ]
        results, count = batch.call(jaxpr, inputs), separate_results()
        return (
            [*map(batch.result, results[:count], jaxpr.out_avals)],
            [*map(batch.stacked, results[count:])],
        )

    axes = [0, *(0 if i in stacked else None for i in range(len(arguments)))]
    first, rest = jax.vmap(in_one_slot, axes, (None, 0), _AXIS)(origins, *arguments)
    return [*first, *rest]


class _Value:
    """A variable's value in every slot: `array` as `vmap` sees it, or separate `rows`, or both."""

    def __init__(self, array: Any = None, rows: Any = None, is_shared: bool = False) -> None:
        self.array, self.rows = array, rows
        self.is_shared = is_shared
        self.is_separate = rows is not None


class _Batch:
    """Evaluates a jaxpr under `vmap`, keeping separate values separate where that is cheaper."""

    def __init__(self, slots: int, origin: jax.Array) -> None:
        self._slots = slots
        self._origin = origin

    def call(self, closed: _jax.Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = _jax.open_jaxpr(closed)
        values = [*(_Value(const, is_shared=True) for const in consts), *inputs]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> _Value:
            return _Value(atom.val, is_shared=True) if type(atom) is jex.Literal else env[atom]

        for equation in jaxpr.eqns:
            with _jax.equation_context(equation), _jax.equation_source(equation):
                results = self._apply(equation, [*map(read, equation.invars)])
            env.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def stacked(self, value: _Value) -> Any:
        if value.array is None:
            stack = lax.concatenate([lax.expand_dims(row, [0]) for row in value.rows], 0)
            row = lax.dynamic_index_in_dim(
                stack, self._origin, 0, False, allow_negative_indices=False
            )
            value.array = _jax.with_weak_type(row, jax.typeof(value.rows[0]).weak_type)
        return value.array

    def result(self, value: _Value, aval: _jax.Aval) -> list[Any]:
        if aval.dtype == jax.dtypes.float0:
            return [np.zeros(aval.shape, aval.dtype)] * self._slots
        return [_jax.with_weak_type(jnp.asarray(row), aval.weak_type) for row in self._rows(value)]

    def _rows(self, value: _Value) -> list[Any]:
        if value.is_shared:
            return [value.array] * self._slots
        if value.rows is None:
            stack = lax.all_gather(value.array, _AXIS)  # under `vmap` this moves nothing
            value.rows = [lax.index_in_dim(stack, i, keepdims=False) for i in range(self._slots)]
        rows: list[Any] = value.rows
        return rows

    def _apply(self, equation: _jax.Equation, operands: list[_Value]) -> list[_Value]:
        primitive, params = equation.primitive, equation.params
        if any(x.is_separate for x in operands):
            if primitive is jex.primitives.jit_p:
                return self.call(params["jaxpr"], operands)
            if (primitive in _MOVES or primitive in _READS) and _largest_is_separate(
                equation, operands
            ):
                slots = zip(*map(self._rows, operands), strict=True)
                result = _Value(rows=[_jax.bind(primitive, [*each], params) for each in slots])
                return [_Value(self.stacked(result)) if primitive in _READS else result]
        results = _jax.bind(primitive, [*map(self.stacked, operands)], params)
        # A mutable array may be shared when it is made, and hold an example's data later.
        is_shared = all(x.is_shared for x in operands) and not equation.effects
        each = results if primitive.multiple_results else [results]
        return [_Value(result, is_shared=is_shared) for result in each]


def _largest_is_separate(equation: _jax.Equation, operands: Sequence[_Value]) -> bool:
    sizes = (math.prod(atom.aval.shape) for atom in equation.invars)
    return max(zip(sizes, (x.is_separate for x in operands), strict=True))[1]
