"""Turns a trace and a bucket into a function of padded arrays and true sizes."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._errors import CannotMask, Fallback
from .._sizes.bounds import fits
from .._sizes.expr import Expr, Term, Var, evaluate, variables
from .._sizes.region import Bucket, Guard, Region
from .._tracing.jaxprs import nested
from .._tracing.trace import ArrayType, Trace
from .evaluate import Evaluator
from .moves import fit
from .operand import Operand
from .poison import poisoned
from .size import Sizes, Unmaskable

# XLA folds smaller constants to good effect. Larger ones cost seconds in each bucket's compile.
_HOISTED_FROM = 4096


def hoist_constants(trace: Trace) -> dict[int, jax.Array]:
    """The large arrays that a function closes over, on the device, by the `id` of the original."""
    consts = {id(c): c for each in nested(trace.jaxpr) for c in _jax.open_jaxpr(each)[1]}
    return {
        key: const if isinstance(const, jax.Array) else jax.device_put(np.array(const))
        for key, const in consts.items()
        if isinstance(jax.typeof(const), _jax.ShapedArray) and np.size(const) >= _HOISTED_FROM
    }


@dataclass(frozen=True)
class SizeArguments:
    """How a program is told the true sizes: one vector, then what only Python computes right."""

    names: tuple[str, ...]
    scalars: tuple[tuple[Expr, Any], ...] = ()

    @property
    def count(self) -> int:
        return bool(self.names) + len(self.scalars)

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        vector = [jax.ShapeDtypeStruct((len(self.names),), np.int32)] if self.names else []
        return [*vector, *(jax.ShapeDtypeStruct((), dtype) for _, dtype in self.scalars)]

    def unpack(self, arguments: Sequence[jax.Array]) -> dict[str, jax.Array]:
        values = [*arguments[0], *arguments[1:]] if self.names else []
        return dict(zip([*self.names, *(e.text for e, _ in self.scalars)], values, strict=True))

    def __call__(self, sizes: Mapping[str, int]) -> list[np.ndarray]:
        arguments = [np.array([sizes[name] for name in self.names], np.int32)] if self.names else []
        for expr, dtype in self.scalars:
            value = evaluate(expr, sizes)
            if type(value) is int:  # if it is out of range, a guard shows that it is not used
                value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
            arguments.append(np.asarray(value).astype(dtype))
        return arguments


class Program(abc.ABC):
    """A function of padded arrays. `out_tree` and `outputs` are known once it has been traced."""

    size_arguments = SizeArguments(())
    constants: Sequence[jax.Array] = ()
    out_tree: Any
    outputs: Sequence[ArrayType]
    reported: Sequence[str] = ()
    """The sizes that depend on data. Their values follow the outputs, in one vector."""
    assumptions: Sequence[Guard] = ()

    @abc.abstractmethod
    def __call__(
        self,
        size_arguments: Sequence[jax.Array],
        constants: Sequence[jax.Array],
        leaves: Sequence[jax.Array],
        poison: jax.Array | None,
        /,
    ) -> list[jax.Array]:
        """The outputs, padded with zeros. `sb.check` picks a `poison` for inner padding."""


class MaskedProgram(Program):
    """A trace, evaluated at one bucket's shapes by the masking rules."""

    def __init__(self, trace: Trace, hoisted: Mapping[int, jax.Array], bucket: Bucket) -> None:
        self._trace = trace
        self._hoisted = list(hoisted)
        self.constants = list(hoisted.values())
        self.out_tree = trace.out_tree
        self.outputs = trace.outputs
        self.assumptions = trace.assumptions
        needed = [size for output in trace.outputs for size in output.shape]
        needed += [guard.expr for guard in trace.assumptions]
        self.reported = [
            name for name in trace.data_sizes if any(name in variables(term) for term in needed)
        ]
        self._rungs = {name: rung for name, rung in bucket.rungs if rung}
        ranges = {name: (min(rung, 1), rung) for name, rung in bucket.rungs}
        guards = (*trace.guards, *bucket.growth)
        for name, ceiling in trace.data_sizes.items():
            ranges[name] = 0, int(Region(ranges, guards).extent(ceiling)[1])
        self._region = Region(ranges, guards)
        growing = {name for guard in bucket.growth for name in guard.expr.variables}
        self._growing: dict[Term, int] = {Var(name): self._rungs[name] for name in growing}
        self.size_arguments = SizeArguments(
            tuple(self._rungs),
            tuple(
                (expr, dtype)
                for expr, dtype in trace.scalars.items()
                if expr.variables <= self._rungs.keys() and not fits(expr, ranges, bits=32)
            ),
        )

    def __call__(
        self,
        size_arguments: Sequence[jax.Array],
        constants: Sequence[jax.Array],
        leaves: Sequence[jax.Array],
        poison: jax.Array | None,
        /,
    ) -> list[jax.Array]:
        sizes = Sizes(self._region, self._growing, self.size_arguments.unpack(size_arguments))
        spoil = None if poison is None else functools.partial(poisoned, poison)
        evaluator = Evaluator(sizes, dict(zip(self._hoisted, constants, strict=True)), spoil)
        inputs = [Operand(leaf, (), zero_padded=poison is None) for leaf in leaves]
        try:
            results = evaluator.call(self._trace.jaxpr, inputs, scoped=False)
            outputs = [*map(self._finish, results, self._trace.outputs)]
            if self.reported:
                outputs.append(jnp.stack([sizes.value(Var(name)) for name in self.reported]))
        except Unmaskable as error:
            raise CannotMask(Fallback("derived size", str(error))) from error
        return outputs

    def _finish(self, result: Operand, output: ArrayType) -> jax.Array:
        if output.dtype == jax.dtypes.float0:
            return result.array
        # Zeros keep `jax_debug_nans` quiet, and are what `Padded` promises.
        array = result.filled(0)
        rungs: dict[Term, int] = {Var(name): rung for name, rung in self._rungs.items()}
        shape = [
            rungs.get(size, room) for size, room in zip(output.shape, array.shape, strict=True)
        ]
        return _jax.with_weak_type(fit(array, shape), output.weak_type)
