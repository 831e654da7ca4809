"""Loops. The steps that padding would add have no effect, and mostly are not run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._program.jaxprs import nested
from ..mesh_types import typed_like
from ..moves import aligned, arrays_of, fit
from ..operand import Operand, where
from ..size import Shape, Size, capacities, capacity, length, varies
from ..step import Step
from ..table import rule

State: TypeAlias = tuple[list[jax.Array], list[jax.Array]]
"""A scan's carry, and the results that it has stacked so far."""
Advance: TypeAlias = Callable[[jax.Array, State], State]

# `unroll=True` asks for no loop at all, but a varying number of steps needs one.
_GROUP_FOR_FULL_UNROLL = 8
# In elements. Running spare steps and discarding them forces a copy of the carry, which the loop
# could otherwise update in place.
_LARGEST_COPIED_CARRY = 2**20


@rule("while")
def while_(
    step: Step,
    *operands: Operand,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> Any:
    cond_consts = operands[:cond_nconsts]
    body_consts = operands[cond_nconsts : cond_nconsts + body_nconsts]

    def running(carry: list[jax.Array]) -> jax.Array:
        """Under `vmap` there is a flag for each row, and those in the padding must be off."""
        (flags,) = step.call(cond_jaxpr, [*cond_consts, *carry])
        on: jax.Array = aligned(flags, step.shape if flags.ndim else ()).filled(False)
        return on if (matters := step.matters()) is True else on & matters

    def advance(state: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        flags, old = state
        results = step.call(body_jaxpr, [*body_consts, *old], only_if=flags.any())
        new = arrays_of(results, step.shapes)
        if flags.ndim:
            new = [
                where(_for_each_element(flags, x), x, kept)
                for x, kept in zip(new, old, strict=True)
            ]
        return running(new), new

    initial = arrays_of(operands[cond_nconsts + body_nconsts :], step.shapes)
    return lax.while_loop(lambda state: state[0].any(), advance, (running(initial), initial))[1]


def _for_each_element(flags: jax.Array, x: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(fit(flags, x.shape[: flags.ndim]), x.shape, range(flags.ndim))


@rule("scan")
def scan(step: Step, *operands: Operand, jaxpr: Any, reverse: bool, **params: Any) -> Any:
    const_count, carry_count = _jax.scan_arity(params)
    steps, unroll = params["length"], capacity(params["unroll"])
    consts, scanned = operands[:const_count], operands[const_count + carry_count :]
    carried, stacked = step.shapes[:carry_count], step.shapes[carry_count:]
    initial = arrays_of(operands[const_count : const_count + carry_count], carried)
    xs = arrays_of(scanned, [(steps, *x.shape[1:]) for x in scanned])

    def body(carry: list[jax.Array], rows: list[jax.Array]) -> tuple[list[Any], list[Any]]:
        shapes = [*carried, *(shape[1:] for shape in stacked)]
        results = arrays_of(step.call(jaxpr, [*consts, *carry, *rows]), shapes)
        return results[:carry_count], results[carry_count:]

    if not varies(steps):
        carry, ys = lax.scan(body, initial, xs, steps, reverse, unroll or True)
        return [*carry, *ys]

    def advance(count: jax.Array, state: State) -> State:
        carry, ys = state
        i = (length(steps) - 1 - count if reverse else count).astype(np.uint32)
        carry, rows = body(carry, [lax.dynamic_index_in_dim(x, i, keepdims=False) for x in xs])
        pairs = zip(ys, rows, strict=True)
        return carry, [lax.dynamic_update_index_in_dim(y, row, i, 0) for y, row in pairs]

    types = zip(stacked, jaxpr.out_avals[carry_count:], strict=True)
    state = initial, [_stack_of_zeros(capacity(steps), shape[1:], row) for shape, row in types]
    if _prefers_fixed_steps(jaxpr, initial):
        carry, ys = _run_fixed_steps(advance, state, steps, unroll)
    else:
        carry, ys = _run_true_steps(advance, state, steps, unroll)
    return [*carry, *ys]


def _stack_of_zeros(count: int, shape: Shape, row: _jax.Aval) -> jax.Array:
    zeros = typed_like(lax.full(capacities(shape), 0, row.dtype), row)
    return lax.broadcast(zeros, [count])


def _run_true_steps(advance: Advance, state: State, steps: Size, unroll: int) -> State:
    """Groups of `unroll` steps, and then those that are left over one at a time."""
    if not 0 < unroll < steps.most:
        unroll = min(_GROUP_FOR_FULL_UNROLL, steps.most)
    done = jnp.int32(0)
    if unroll > 1:
        advance = jax.jit(advance)  # so that both loops share one trace of the body

        def advance_group(group: jax.Array, state: State) -> State:
            for offset in range(unroll):
                state = advance(group * unroll + offset, state)
            return state

        groups = steps.length // unroll
        state, done = lax.fori_loop(done, groups, advance_group, state), groups * unroll
    final: State = lax.fori_loop(done, steps.length, advance, state)
    return final


def _run_fixed_steps(advance: Advance, state: State, steps: Size, unroll: int) -> State:
    """Run the bucket's largest number of steps. Spare steps redo the first, so read no padding."""
    spare = steps.most - steps.length

    def advance_or_repeat(state: State, count: jax.Array) -> tuple[State, None]:
        carry, ys = advance(jnp.maximum(count - spare, 0), state)
        pairs = zip(carry, state[0], strict=True)
        return ([lax.select(count >= spare, new, old) for new, old in pairs], ys), None

    counts = lax.iota(np.int32, steps.most)
    return lax.scan(advance_or_repeat, state, counts, unroll=unroll or True)[0]


def _prefers_fixed_steps(body: _jax.Jaxpr, carry: Sequence[jax.Array]) -> bool:
    """On a GPU, a loop whose length XLA does not know waits for the host at every step."""
    if _jax.default_platform() not in ("cuda", "rocm") or body.effects:
        return False
    names = {equation.primitive.name for each in nested(body) for equation in each.eqns}
    waits_anyway = names & {"cond", "pure_callback", "while"}
    return not waits_anyway and sum(x.size for x in carry) <= _LARGEST_COPIED_CARRY
