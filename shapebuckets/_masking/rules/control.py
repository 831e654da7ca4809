"""Calls and branches: primitives that hold programs of their own, which are masked in turn."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.extend.core as jex
from jax import lax
from jax.interpreters import mlir

from ... import _jax
from ..._errors import CannotMask, Fallback
from ..._jax.meshes import placed
from ..._program.jaxprs import CALLS, body_of, solver_operands
from ..moves import arrays_of
from ..operand import Operand
from ..size import capacities
from ..step import Step
from ..table import rule


@rule(CALLS)
def inline(step: Step, *operands: Operand, **params: Any) -> list[Operand]:
    operands = _placed(operands, params, "in_shardings")
    return [*_placed(step.call(body_of(params), operands, scoped=False), params, "out_shardings")]


def _placed(operands: Sequence[Operand], params: Any, option: str) -> tuple[Operand, ...]:
    """With a `jit`'s own shardings, where it has any."""
    return tuple(
        Operand(placed(x.array, **{option: sharding}), x.shape, x.zero_padded)
        if isinstance(sharding, jax.sharding.Sharding)
        else x
        for x, sharding in itertools.zip_longest(operands, params.get(option, ()))
    )


@rule("remat2")
def checkpoint(
    step: Step, *operands: Operand, jaxpr: Any, prevent_cse: Any, differentiated: bool, **_: Any
) -> list[Operand]:
    if differentiated and prevent_cse:  # or XLA would reuse the forward pass, and save no memory
        arrays = lax.optimization_barrier([x.array for x in operands])
        operands = tuple(
            Operand(array, x.shape, x.zero_padded)
            for array, x in zip(arrays, operands, strict=True)
        )
    return step.call(jaxpr, operands, scoped=False)


@rule("custom_linear_solve")
def linear_solve(step: Step, *operands: Operand, const_lengths: Any, jaxprs: Any) -> list[Operand]:
    return step.call(jaxprs.solve, solver_operands(operands, const_lengths))


@rule("cond")
def cond(
    step: Step, index: Operand, *operands: Operand, branches: Any, branches_platforms: Any = None
) -> Any:
    def run(branch: Any, is_taken: Any = True) -> list[jax.Array]:
        return arrays_of(step.call(branch, operands, only_if=is_taken), step.shapes)

    if branches_platforms is None:
        arms = [functools.partial(run, each, index.array == i) for i, each in enumerate(branches)]
        return lax.switch(index.array, arms)

    pairs = zip(branches_platforms, branches, strict=True)
    by_platform = {name: branch for names, branch in pairs for name in names or ["default"]}
    likely = by_platform.get(_jax.default_platform(), by_platform.get("default"))

    def run_or_defer(branch: Any) -> Any:
        try:
            return run(branch)
        except CannotMask as error:
            if branch is likely:
                raise
            results = zip(step.shapes, branch.out_avals, strict=True)
            types = tuple(_jax.ShapedArray(capacities(shape), x.dtype) for shape, x in results)
            return _unmaskable_p.bind(types=types, fallback=error.fallback)

    runs = {branch: functools.partial(run_or_defer, branch) for branch in branches}
    return lax.platform_dependent(**{name: runs[branch] for name, branch in by_platform.items()})


def _refuse_to_lower(_context: Any, *, fallback: Fallback, **_: Any) -> NoReturn:
    raise CannotMask(fallback)


_unmaskable_p = jex.Primitive("unmaskable")
"""Stands for another platform's branch, which matters only if we do compile for that platform."""
_unmaskable_p.multiple_results = True
_unmaskable_p.def_abstract_eval(lambda *, types, fallback: types)
mlir.register_lowering(_unmaskable_p, _refuse_to_lower)
