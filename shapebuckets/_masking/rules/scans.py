"""Parallel scans. The tree is built for the capacity, and pairs true elements as JAX's does."""

from collections.abc import Sequence
from typing import Any

from ... import _jax
from ..._program.jaxprs import nested, parameter_leaves
from ..._program.scans import primitives
from ..._program.scans.trees import PREFIXES, Arrays, Tree
from ..moves import aligned
from ..operand import Operand
from ..size import length, varies
from ..step import Step
from ..table import BUILT_IN, rule

# On garbage a loop may never end, and a factorization may fail or iterate for long.
_DELICATE_FAMILIES = ("loops", "linalg")


@rule("combine_pairs")
def combine(step: Step, *operands: Operand, **params: Any) -> Arrays:
    tree, arrays = _prepared(step, operands, len(operands))
    return primitives.run_combine(tree, arrays, **params)


@rule("combine_pairs_transpose")
def transpose(step: Step, *operands: Operand, **params: Any) -> Arrays:
    return primitives.run_transpose(*_prepared(step, operands, len(params["linear"])), **params)


def _prepared(step: Step, operands: Sequence[Operand], end: int) -> tuple[Tree, Arrays]:
    """The operands from `end` on are cotangents, which must be zero in the padding."""
    start, kind, axis = (
        primitives.first_leaf(**step.params),
        step.params["kind"],
        step.params["axis"],
    )
    size = operands[start].shape[axis]
    leaves = [aligned(x, [size], [axis]) for x in operands[start:end]]
    cotangents = [aligned(x, [size if kind == PREFIXES else 1], [axis]) for x in operands[end:]]
    arrays = [x.array for x in (*operands[:start], *leaves)]

    def evaluate(jaxpr: _jax.Jaxpr, inputs: Arrays) -> Arrays:
        return [y.array for y in step.call(jaxpr, inputs)]

    true = length(size) if varies(size) else None
    tree = Tree(kind, axis, evaluate, true, true is not None and _is_unsafe_on_garbage(step))
    return tree, [*arrays, *(x.filled(0, [axis]) for x in cotangents)]


def _is_unsafe_on_garbage(step: Step) -> bool:
    bodies = filter(_jax.is_jaxpr, parameter_leaves(step.params))
    names = {eqn.primitive.name for body in bodies for each in nested(body) for eqn in each.eqns}
    return any(BUILT_IN[name].family in _DELICATE_FAMILIES for name in names & BUILT_IN.keys())
