"""Turns a trace and a bucket into a function of padded arrays and true sizes."""

import abc
import functools
import math
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from .. import _jax
from .._errors import CannotMask, Fallback
from .._jax import host_arrays, resident
from .._program.data import scopes
from .._program.trace import ArrayType, Trace
from .._sizes.bounds import bounds, fits
from .._sizes.expr import Expr, Term, Var, evaluate, variables
from .._sizes.region import Bucket, Guard, Region
from . import conditions, uncertainty
from .data_sizes import Definitions, Limit, assumed_range
from .evaluate import Evaluator
from .moves import fit
from .operand import Operand, has_zero, lowest
from .origin import Origin
from .poison import poisoned
from .size import Sizes, Unmaskable
from .spelling import Speller, Unspellable

# Constants with this many elements become arguments. XLA folds smaller constants to good effect,
# but larger ones cost seconds in each bucket's compile.
_HOISTED_FROM = 4096
# A data size with a ceiling up to this is always padded to its ceiling. That costs less than
# reading its value on the host.
ALWAYS_AT_CEILING = 4096
_PACKED = (np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.float32))


def hoist_constants(trace: Trace) -> dict[int, jax.Array]:
    """The large arrays that a function closes over, on the device, by the `id` of the original."""
    return {
        key: const if isinstance(const, jax.Array) else resident.put(const)
        for key, const in trace.constants.items()
        if not isinstance(const, ArrayType)
        and isinstance(jax.typeof(const), _jax.ShapedArray)
        and np.size(const) >= _HOISTED_FROM
    }


@dataclass(frozen=True)
class SizeArguments:
    """The arguments that depend on a call's sizes alone.

    Each argument costs microseconds, so the sizes share one int32 vector with the bits of every
    other scalar of that width.
    """

    names: tuple[str, ...]
    scalars: tuple[tuple[Expr, Any], ...] = ()
    """Size expressions that the device could get wrong, so the host computes them; with dtypes."""
    constants: tuple[jax.ShapeDtypeStruct, ...] = ()
    """The padded types of a template's constants that differ from size to size."""

    @functools.cached_property
    def _others(self) -> list[tuple[jax.ShapeDtypeStruct, bool]]:
        """The type of each scalar and constant, and whether it goes in the vector."""
        kinds = [*(jax.ShapeDtypeStruct((), dtype) for _, dtype in self.scalars), *self.constants]
        return [(each, not each.shape and each.dtype in _PACKED) for each in kinds]

    def structs(self) -> list[jax.ShapeDtypeStruct]:
        count = len(self.names) + sum(is_packed for _, is_packed in self._others)
        vector = [jax.ShapeDtypeStruct((count,), np.int32)] if count else []
        return [*vector, *(each for each, is_packed in self._others if not is_packed)]

    def unpack(
        self, arguments: Sequence[jax.Array]
    ) -> tuple[dict[str, jax.Array], list[jax.Array]]:
        """The sizes and scalars by the text of their expressions, and the constants."""
        apart = [*arguments]
        has_vector = self.names or any(is_packed for _, is_packed in self._others)
        vector = [*apart.pop(0)] if has_vector else []
        values = [vector.pop(0) for _ in self.names] + [
            lax.bitcast_convert_type(vector.pop(0), each.dtype) if is_packed else apart.pop(0)
            for each, is_packed in self._others
        ]
        texts = [*self.names, *(expr.text for expr, _ in self.scalars)]
        return dict(zip(texts, values, strict=False)), values[len(texts) :]

    @functools.cached_property
    def are_only_sizes(self) -> bool:
        return bool(self.names) and not self._others

    def __call__(self, sizes: Mapping[str, int], constants: Sequence[Any] = ()) -> list[Any]:
        vector, apart = [sizes[name] for name in self.names], []
        if self._others:
            values = [_scalar(expr, dtype, sizes) for expr, dtype in self.scalars]
            values += map(resident.alive, constants)
            for value, (each, is_packed) in zip(values, self._others, strict=True):
                if is_packed:
                    vector.append(np.asarray(value, each.dtype).view(np.int32).item())
                elif isinstance(value, jax.Array) and value.shape == each.shape:
                    apart.append(value)
                else:
                    array = value if isinstance(value, jax.Array) else np.asarray(value)
                    apart.append(host_arrays.padder(each.shape, each.dtype)(array))
        return [np.array(vector, np.int32), *apart] if vector else apart


def _scalar(expr: Expr, dtype: Any, sizes: Mapping[str, int]) -> np.ndarray:
    value = evaluate(expr, sizes)
    if type(value) is int:  # if it is out of range, a guard shows that it is not used
        value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
    return np.asarray(value).astype(dtype)


class Program(abc.ABC):
    """A function of padded arrays. `out_tree` and `outputs` are known once it has been traced."""

    size_arguments = SizeArguments(())
    constants: Sequence[jax.Array] = ()
    out_tree: Any
    outputs: Sequence[ArrayType]
    outputs_off_the_mesh: Sequence[int] = ()
    """The positions of the outputs whose types, as the user's function made them, name no mesh."""
    reported: Mapping[str, Limit] = types.MappingProxyType({})
    """The data sizes that the host needs. Their ranges follow the outputs, in one array."""
    assumptions: Sequence[Guard] = ()
    conditions: Mapping[str, Guard] = types.MappingProxyType({})
    """The assumptions that come from a masking rule, and not from the trace."""

    @property
    def may_run_again(self) -> bool:
        return bool(self.assumptions) or any(each.can_overflow for each in self.reported.values())

    def spelled(self) -> str:
        """A text that only the same program has, in any process."""
        raise Unspellable("only running the function's Python shows what it does")

    def work(self) -> float:
        """About how many elements a run reads and writes. It is infinite if that is not known."""
        return math.inf

    @abc.abstractmethod
    def __call__(
        self,
        size_arguments: Sequence[jax.Array],
        constants: Sequence[jax.Array],
        leaves: Sequence[jax.Array],
        poison: jax.Array | None,
        is_batched: bool,
        /,
    ) -> list[jax.Array]:
        """The outputs, padded with zeros. `sb.check` picks a `poison` for inner padding."""


class MaskedProgram(Program):
    """A trace, evaluated at one bucket's shapes by the masking rules."""

    def __init__(self, trace: Trace, hoisted: Mapping[int, jax.Array], bucket: Bucket) -> None:
        self._trace, self._bucket = trace, bucket
        self._hoisted = [*hoisted, *map(id, trace.arguments)]
        self.constants = list(hoisted.values())
        self.out_tree = trace.out_tree
        self.outputs = trace.outputs
        meshes = (aval.sharding.mesh for aval in trace.concrete_outputs or trace.jaxpr.out_avals)
        self.outputs_off_the_mesh = [i for i, mesh in enumerate(meshes) if mesh.empty]
        self.conditions = conditions.assumed(trace.jaxpr)
        self.assumptions = (*trace.assumptions, *self.conditions.values())
        self._rungs = {name: rung for name, rung in bucket.rungs if rung}
        ranges = {name: (min(rung, 1), rung) for name, rung in bucket.rungs}
        learned = {name: n for name, n in bucket.capacities if name in trace.data_sizes}
        free = {name: (0, n) for name, n in bucket.capacities if name not in learned}
        ranges |= free
        guards = (*trace.guards, *bucket.guards)
        self._limits: dict[str, Limit] = {}
        for name, term in trace.data_sizes.items():
            ceiling = None if term is None else max(int(Region(ranges, guards).extent(term)[1]), 0)
            capacity = min(n for n in (learned.get(name), ceiling) if n is not None)
            if ceiling is not None and ceiling <= ALWAYS_AT_CEILING:
                capacity = ceiling
                learned.pop(name, None)
            ranges[name] = assumed_range(trace, name, capacity)
            self._limits[name] = Limit(capacity, ceiling, ranges[name])
        # Conditions come last, since a wrong guess of a data size may also make a condition fail.
        self._limits |= dict.fromkeys(self.conditions, Limit(1, 1, (0, 1)))
        terms = [size for output in trace.outputs for size in output.shape]
        terms += [guard.expr for guard in self.assumptions]
        needed = set().union(*map(variables, terms))
        needed |= learned.keys() & scopes.defined(trace.jaxpr) if learned else set()
        self.reported = {name: limit for name, limit in self._limits.items() if name in needed}
        self._region = Region(ranges, guards)
        growing = {name for guard in bucket.growth for name in guard.expr.variables}
        self._growing: dict[Term, int] = {Var(name): self._rungs[name] for name in growing}
        self.size_arguments = SizeArguments(
            (*self._rungs, *free),
            tuple(
                (expr, dtype)
                for expr, dtype in trace.scalars.items()
                if expr.variables <= self._rungs.keys() and not fits(expr, ranges, bits=32)
            ),
            tuple(map(self.padded_type, trace.arguments)),
        )

    def spelled(self) -> str:
        trace, bucket = self._trace, self._bucket
        program = trace.jaxpr, trace.arguments, trace.outputs, dict(trace.scalars)
        facts = (
            trace.guards,
            trace.assumptions,
            dict(trace.data_sizes),
            trace.may_be_one_eager_step,
            trace.zero_inputs,
        )
        return Speller(self._hoisted)(
            (program, facts, bucket.rungs, bucket.guards, bucket.capacities)
        )

    def work(self) -> float:
        workload = self._trace.workload
        if workload.has_a_while or self._trace.has_effects:
            return math.inf
        return workload.elements.at(lambda length: bounds(length, self._region.ranges)[1])

    def padded_type(self, array: ArrayType) -> jax.ShapeDtypeStruct:
        shape = [max(int(self._region.extent(length)[1]), 0) for length in array.shape]
        return jax.ShapeDtypeStruct(shape, array.dtype)

    def __call__(
        self,
        size_arguments: Sequence[jax.Array],
        constants: Sequence[jax.Array],
        leaves: Sequence[jax.Array],
        poison: jax.Array | None,
        is_batched: bool,
        /,
    ) -> list[jax.Array]:
        values, varying = self.size_arguments.unpack(size_arguments)
        by_id = dict(zip(self._hoisted, [*constants, *varying], strict=True))
        spoil = None if poison is None else functools.partial(poisoned, poison)
        inputs = [Operand(leaf, (), zero_padded=poison is None) for leaf in leaves]
        trace, reported = self._trace, [*self.reported]
        for i in trace.zero_inputs:
            inputs[i] = replace(inputs[i], origin=Origin(literal=np.int32(0)))
        spaces = [atom.aval.memory_space for atom in _jax.open_jaxpr(trace.jaxpr)[0].outvars]
        in_loops = sorted(scopes.local(trace.jaxpr) & {*reported}) if reported else []
        in_loops += sorted(conditions.in_loops(trace.jaxpr)) if self.conditions else []

        # With a size that depends on data the reference is eager JAX, where no size is a constant.
        follows_jit = not trace.data_sizes and bool(by_id or trace.scalars)

        def run(skips_effects: bool) -> tuple[list[jax.Array], Definitions]:
            sizes = Sizes(self._region, self._growing, {**values})
            definitions = Definitions(sizes, self._limits, in_loops, reported, self.assumptions)
            guards_loops = is_batched or self.may_run_again
            options = skips_effects, guards_loops, follows_jit
            evaluator = Evaluator(sizes, by_id, spoil, definitions, *options)
            results = evaluator.call(trace.jaxpr, inputs, scoped=False)
            if trace.may_be_one_eager_step:
                uncertainty.require_certain(results)
            return [*map(self._finish, results, trace.outputs, spaces)], definitions

        try:
            needs_dry_run = self.may_run_again and trace.has_effects
            outputs, definitions = run(skips_effects=needs_dry_run)
            # The first run skipped the effects. Run them only if the guesses were right.
            if needs_dry_run:
                counts = definitions.are_as_guessed()
                blanks = [lax.full_like(output, 0) for output in outputs]
                outputs = lax.cond(counts, lambda: run(False)[0], lambda: blanks)
            return [*outputs, definitions.report()] if reported else outputs
        except Unmaskable as error:
            raise CannotMask(Fallback("derived size", str(error))) from error

    def _finish(self, result: Operand, output: ArrayType, space: Any) -> jax.Array:
        if output.dtype == jax.dtypes.float0:
            return result.array
        # Zeros keep `jax_debug_nans` quiet, and are what `Padded` promises.
        array = result.filled(0 if has_zero(output.dtype) else lowest(output.dtype))
        rungs: dict[Term, int] = {Var(name): rung for name, rung in self._rungs.items()}
        shape = [
            rungs.get(size, room) for size, room in zip(output.shape, array.shape, strict=True)
        ]
        array = _jax.with_weak_type(fit(array, shape), output.weak_type)
        return Operand(array, ()).moved_to(space).array
