"""Loops. The steps that padding would add have no effect, and mostly are not run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..moves import aligned, arrays_of, fit
from ..operand import Operand, where
from ..size import capacities, length, varies
from ..table import Step, rule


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
        return aligned(flags, step.shape if flags.ndim else ()).filled(False)

    def advance(state: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
        flags, old = state
        new = arrays_of(step.call(body_jaxpr, [*body_consts, *old]), step.shapes)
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
    consts = operands[:const_count]
    steps = params["length"]
    carried, stacked = step.shapes[:carry_count], step.shapes[carry_count:]
    initial = arrays_of(operands[const_count : const_count + carry_count], carried)
    scanned = operands[const_count + carry_count :]
    xs = arrays_of(scanned, [(steps, *x.shape[1:]) for x in scanned])

    def body(carry: list[jax.Array], rows: list[jax.Array]) -> tuple[list[Any], list[Any]]:
        shapes = [*carried, *(shape[1:] for shape in stacked)]
        results = arrays_of(step.call(jaxpr, [*consts, *carry, *rows]), shapes)
        return results[:carry_count], results[carry_count:]

    if varies(steps):
        types = zip(step.shapes[carry_count:], jaxpr.out_avals[carry_count:], strict=True)
        ys = [lax.full(capacities(shape), 0, aval.dtype) for shape, aval in types]
        carry, ys = _scan_true_steps(body, initial, xs, ys, length(steps), reverse)
    else:
        carry, ys = lax.scan(body, initial, xs, steps, reverse, params["unroll"] or True)
    return [*carry, *ys]


def _scan_true_steps(
    body: Callable[..., Any], initial: Any, xs: Any, ys: Any, steps: jax.Array, reverse: bool
) -> Any:
    def advance(count: jax.Array, state: Any) -> Any:
        carry, ys = state
        i = (steps - 1 - count if reverse else count).astype(np.uint32)
        carry, rows = body(carry, [lax.dynamic_index_in_dim(x, i, keepdims=False) for x in xs])
        pairs = zip(ys, rows, strict=True)
        return carry, [lax.dynamic_update_index_in_dim(y, row, i, 0) for y, row in pairs]

    return lax.fori_loop(jnp.int32(0), steps, advance, (initial, ys))
