"""Compiles one program as two, for a function whose last arguments arrive later.

`grad` runs a function now, and learns its cotangents afterwards. The function and its derivative
are traced and masked as one program, and only then cut where the cotangents are first read. So
what crosses the cut, the residuals, keeps its padding and stays on the device.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.extend.core as jex

from ... import _jax
from ..._engine.arguments.leaves import placement
from ..._engine.compiling.compiler import Counted
from ..._engine.compiling.executable import Executable, Source
from ..._engine.routing.signature import Signature
from ..._engine.transfers.moves import Shape, Transfers
from ..._jax.errors import as_public_error
from ..._jax.source import standing_for
from ..._program.trace import ArrayType


@dataclasses.dataclass(frozen=True, eq=False)
class SecondHalf:
    """Finishes a call, given its residuals and its late arguments."""

    compiled: Callable[..., list[jax.Array]]
    late: Sequence[jax.ShapeDtypeStruct]
    """The late arguments, at their padded shapes."""

    def __call__(
        self, residuals: list[Any], late: Sequence[Any], shapes: Sequence[Shape], moves: Transfers
    ) -> list[Any] | None:
        """The rest of the outputs, trimmed to `shapes`. None if it was built for other types."""
        staged = []
        for leaf, like in zip(late, self.late, strict=True):
            if jax.typeof(leaf).dtype != like.dtype or placement(leaf) not in (None, like.sharding):
                return None
            stage = moves.argument_move(leaf, like.shape) if like.shape else None
            staged.append(stage(leaf) if stage else leaf)
        try:
            outputs = self.compiled(*residuals, *staged)
        except _jax.DebugNansError as error:
            raise as_public_error(error) from None
        for i, shape in enumerate(shapes):
            if outputs[i].shape != shape and (finish := moves.result_move(outputs[i], shape, ())):
                outputs[i] = finish(outputs[i])
        return outputs


def compile_halves(late: int, source: Source, signature: Signature, counted: Counted) -> Executable:
    """For a program that returns a pair, of which only the second needs the last `late` leaves.

    The executable ignores the late leaves. It returns the leaves of the pair's first item, and a
    `SecondHalf` that has been given its residuals.
    """
    arguments = source.arguments()
    first_late, first_leaf = len(arguments) - late, len(arguments) - len(source.leaves)
    size_count = first_leaf - len(source.constants)

    with counted():
        jaxpr, consts = _jax.open_jaxpr(jax.make_jaxpr(source.function())(*arguments))
        known = dict(zip(jaxpr.constvars, consts, strict=True))
        count = source.program.out_tree.children()[0].num_leaves
        early_inputs, late_inputs = jaxpr.invars[:first_late], jaxpr.invars[first_late:]
        second, needed = _second_half(jaxpr, early_inputs[size_count:], late_inputs, count)
        # Fixed arguments such as weights are passed to both halves, which saves a copy. Padded
        # arguments are kept as residuals, so that they are not sent to the device twice.
        again = [
            i
            for i in range(size_count, first_late)
            if early_inputs[i] in needed
            and i - first_leaf not in signature.axes
            and arguments[i].shape
        ]
        given = {*known, *late_inputs, *(early_inputs[i] for i in again)}
        saved = [variable for variable in needed if variable not in given]

        def lower(
            equations: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], structs: Any
        ) -> Any:
            def run(*arrays: Any) -> list[Any]:
                return _evaluate(equations, known | dict(zip(inputs, arrays, strict=True)), outputs)

            return source.jit(standing_for(source.original, run)).lower(*structs)

        outputs = [*jaxpr.outvars[:count], *saved]
        first = _needed_for(outputs, jaxpr.eqns)[0]
        run_first = lower(first, early_inputs, outputs, arguments[:first_late]).compile()

    with counted():
        device = next(filter(None, (each.sharding for each in arguments)), None)
        inputs = [*saved, *(early_inputs[i] for i in again), *late_inputs]
        structs = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=device)
            for aval in (variable.aval for variable in inputs)
        ]
        run_second = lower(second, inputs, jaxpr.outvars[count:], structs).compile()

    residuals = [ArrayType.of(variable.aval) for variable in inputs[:-late]]
    rest = SecondHalf(run_second.__call__, structs[-late:])
    returned = [0] * count, jax.tree_util.Partial(rest, [0] * len(residuals))
    whole = source.executable(
        lambda *flat: [*run_first(*flat[:first_late]), *(flat[i] for i in again)]
    )
    return dataclasses.replace(
        whole,
        out_tree=jax.tree.structure(returned),
        outputs=[*whole.outputs[:count], *residuals],
        out_axes=[*whole.out_axes[:count], *[()] * len(residuals)],
        is_first_half=True,
    )


def _second_half(
    jaxpr: _jax.Jaxpr, data: Iterable[Any], late: Iterable[Any], early_outputs: int
) -> tuple[list[Any], dict[Any, None]]:
    """The equations of the second half, and the variables that it must be given.

    What comes from the sizes alone, such as a mask, is cheaper to compute again than to keep.
    """
    from_data, late, candidates = set(data), set(late), []
    for position, equation in enumerate(jaxpr.eqns):
        reads = _variables(equation.invars)
        if not late.isdisjoint(reads):
            candidates += jaxpr.eqns[position:]
            break
        if from_data.isdisjoint(reads):
            candidates.append(equation)
        else:
            from_data.update(equation.outvars)
    return _needed_for(jaxpr.outvars[early_outputs:], candidates)


def _needed_for(
    outputs: Sequence[Any], equations: Sequence[Any]
) -> tuple[list[Any], dict[Any, None]]:
    """The equations that the outputs depend on, and the inputs that these equations read."""
    needed, kept = dict.fromkeys(_variables(outputs)), []
    for equation in reversed(equations):
        if made := [variable for variable in equation.outvars if variable in needed]:
            kept.append(equation)
            for variable in made:
                del needed[variable]
            needed |= dict.fromkeys(_variables(equation.invars))
    return kept[::-1], needed


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, jex.Literal)]


def _evaluate(
    equations: Sequence[Any], values: dict[Any, Any], outputs: Sequence[Any]
) -> list[Any]:
    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, jex.Literal) else values[atom]

    for equation in equations:
        with _jax.equation_context(equation):
            result = _jax.bind(equation.primitive, [*map(read, equation.invars)], equation.params)
        results = result if equation.primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, outputs)]
