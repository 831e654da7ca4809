"""The evaluation loop."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp

from .. import _jax
from .._errors import CannotMask, Fallback
from .._jax.source import user_line
from .._program.data.datasize import define_size_p
from .._program.data.scopes import is_effect
from .._program.jaxprs import INLINED, map_parameters, nested, parameter_leaves
from .._program.symbolic.session import NeedsConcreteSize
from .._program.symbolic.symbols import SymbolicInt, is_symbol, size_value_p, term_of
from . import conditions, constants, folding, table, uncertainty
from .data_sizes import Definitions
from .mesh_types import splitting_mesh, typed_like, with_auto_axes
from .moves import fit
from .operand import Operand, has_zero
from .origin import UNKNOWN
from .rules.unsupported import advice
from .size import BY_HAND, Shape, Size, Sizes, Unmaskable, capacities, least
from .softmax import Softmaxes, softmaxes_in
from .step import Step

# XLA moves a constant operand of these into their bodies.
_SEE_CONSTANTS = ("cond", "scan", "while")


class Evaluator:
    def __init__(
        self,
        sizes: Sizes,
        hoisted: Mapping[int, jax.Array],
        spoil: Callable[[Operand], Operand] | None,
        definitions: Definitions,
        skips_effects: bool = False,
        guards_loops: bool = False,
        follows_jit: bool = False,
    ) -> None:
        """With `follows_jit`, arithmetic on sizes rounds as it does where they are constants."""
        self._follows_jit = follows_jit
        self._sizes = sizes
        self._hoisted = hoisted
        self._spoil = spoil
        self._definitions = definitions
        self._skips_effects = skips_effects
        self._guards_loops = guards_loops
        """Whether parts of the program may run on values that it would never have given them."""
        self._conditions: list[Any] = []
        """What must hold for the body that is being evaluated to matter."""
        self._has_sizes: dict[_jax.Jaxpr, bool] = {}
        self._stack: list[_jax.Equation] = []
        """The enclosing equations, outermost first, and then the equation being evaluated."""

    def call(
        self, closed: _jax.Jaxpr, inputs: Sequence[Any], scoped: bool = True, only_if: Any = True
    ) -> list[Operand]:
        """Evaluate a jaxpr. Unless it is inlined, its data sizes go out of scope afterwards.

        Under `vmap` a body runs even where `only_if` is false, and its results are thrown away.
        """
        jaxpr, consts = _jax.open_jaxpr(_jax.to_base_primitives(closed))
        outer = dict(self._sizes.values)
        env = {v: self._constant(x, v) for v, x in zip(jaxpr.constvars, consts, strict=True)}
        env |= {v: self._conform(x, v, scoped) for v, x in zip(jaxpr.invars, inputs, strict=True)}

        def read(atom: Any) -> Operand:
            return self._constant(atom.val, atom) if type(atom) is jex.Literal else env[atom]

        # When the padding is poisoned for checking, every operation needs its own mask.
        softmaxes = Softmaxes({}, {}, {}) if self._spoil else softmaxes_in(jaxpr)
        self._conditions.append(only_if)
        try:
            for equation in jaxpr.eqns:
                results = self._sparing_masks(softmaxes, equation, [*map(read, equation.invars)])
                env.update(zip(equation.outvars, results, strict=True))
        finally:
            self._conditions.pop()
            if scoped:
                self._sizes.values = outer
        return [read(atom).moved_to() for atom in jaxpr.outvars]

    def matters(self) -> Any:
        """False after a wrong guess of a data size, or in an untaken branch, so loops can stop."""
        if not self._guards_loops:
            return True
        return functools.reduce(operator.and_, self._conditions, self._definitions.are_as_guessed())

    def _sparing_masks(
        self, softmaxes: Softmaxes, equation: _jax.Equation, operands: list[Operand]
    ) -> list[Operand]:
        if (axes := softmaxes.shifts.get(id(equation))) and operands[0].varying_axes(axes):
            operands[0] = Operand(operands[0].filled(-jnp.inf, sorted(axes)), operands[0].shape)
        sums = softmaxes.sums.get(id(equation), ())
        if not (spared := [i for i in sums if min(map(least, operands[i].shape)) > 0]):
            return self._evaluate(equation, operands)
        # The padding is zero only along the summed axes, so the results are not marked so.
        for i in spared:
            operands[i] = dataclasses.replace(operands[i], zero_padded=True)
        return [
            dataclasses.replace(y, zero_padded=False) for y in self._evaluate(equation, operands)
        ]

    def _evaluate(self, equation: _jax.Equation, operands: list[Operand]) -> list[Operand]:
        self._stack.append(equation)
        try:
            with _jax.equation_context(equation), _jax.equation_source(equation):
                return (self._as_under_jit if self._follows_jit else self._run)(equation, operands)
        except Unmaskable as error:
            raise self._cannot_mask(str(error)) from error
        except _expected_errors(equation, operands) as error:
            summary = str(error).strip().partition("\n")[0]
            raise self._cannot_mask(
                f"masking it raised {type(error).__name__}: {summary}; {BY_HAND}"
            ) from error
        finally:
            self._stack.pop()

    def _cannot_mask(self, detail: str) -> CannotMask:
        # An equation inside a `jit` knows its callers only as far out as that `jit`.
        frames = (frame for each in self._stack[::-1] for frame in _jax.equation_frames(each))
        return CannotMask(Fallback(self._stack[-1].primitive.name, detail, user_line(frames)))

    def _constant(self, value: Any, variable: Any) -> Operand:
        operand = self._conform(self._hoisted.get(id(value), value), variable)
        is_array = self._follows_jit and isinstance(variable.aval, _jax.ShapedArray)
        return folding.constant(operand, value, id(value) in self._hoisted) if is_array else operand

    def _as_under_jit(self, equation: _jax.Equation, operands: list[Operand]) -> list[Operand]:
        results = equation.outvars
        if equation.primitive is size_value_p:
            return [folding.constant(self._run(equation, operands)[0], None, is_passed=True)]
        if self._is_inlined(equation, operands):
            return self._run(equation, operands)
        if len(results) != 1 or table.family(equation.primitive) not in constants.FAMILIES:
            return uncertainty.followed(equation, operands, self._run(equation, operands))
        run = functools.partial(self._run, equation)
        result = constants.evaluate(equation, operands, self._shape(results[0]), run)
        return uncertainty.followed(equation, operands, [self._conform(result, results[0])])

    def _is_inlined(self, equation: _jax.Equation, operands: Sequence[Operand]) -> bool:
        """XLA sees through a call, so we must too, even where no size is in it."""
        is_call = equation.primitive.name in INLINED and table.family(equation.primitive)
        return bool(is_call) and (
            self._involves_sizes(equation) or any(x.origin is not UNKNOWN for x in operands)
        )

    def _run(self, equation: _jax.Equation, operands: Sequence[Operand]) -> list[Operand]:
        results = self._apply(equation, [*operands])
        if not self._is_inlined(equation, operands):  # a rule may return an operand's own origin
            results = [
                dataclasses.replace(y, origin=UNKNOWN) if type(y) is Operand else y for y in results
            ]
        return [self._conform(y, v) for y, v in zip(results, equation.outvars, strict=True)]

    def _apply(self, equation: _jax.Equation, operands: list[Operand]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive is size_value_p:
            symbol = params["symbol"]
            return [self._sizes.value(symbol.expr).astype(equation.outvars[0].aval.dtype)]
        if primitive is define_size_p:
            is_recomputed = any(each.params.get("differentiated") for each in self._stack)
            self._definitions.define(params["name"], operands[0].array, is_recomputed)
            return []
        if self._skips_effects and is_effect(equation):
            return [jnp.zeros(capacities(self._shape(v)), v.aval.dtype) for v in equation.outvars]
        if not (
            self._involves_sizes(equation)
            or self._is_inlined(equation, operands)
            or (any(x.origin.is_passed for x in operands) and primitive.name in _SEE_CONSTANTS)
            or (self._guards_loops and _needs_guarding(equation))
        ):
            results = _jax.bind(primitive, [x.array for x in operands], params)
        elif rule := table.find(primitive):
            params = map_parameters(params, SymbolicInt, lambda s: self._sizes.resolve(s.expr))
            shapes = [self._shape(variable) for variable in equation.outvars]
            step = Step(
                primitive,
                params,
                shapes,
                self.call,
                self._jaxpr_has_sizes,
                self.matters,
                self._definitions,
            )
            operands = [x.moved_to() for x in operands]
            mesh = splitting_mesh(each.aval for each in (*equation.invars, *equation.outvars))
            if mesh and not table.follows_mesh_types(primitive):
                results = _with_automatic_axes(mesh, rule, step, operands, equation)
            else:
                results = rule(step, *operands, **params)
            if condition := conditions.of(equation):
                first = results[0] if isinstance(results, list | tuple) else results
                result = self._conform(first, equation.outvars[0]).moved_to()
                self._definitions.note(condition.name, condition.holds(step, operands, result))
        else:
            raise self._cannot_mask(advice(primitive.name))
        return results if isinstance(results, list | tuple) else [results]

    def _conform(self, value: Any, variable: Any, enters_a_body: bool = False) -> Operand:
        """Give a value its variable's true shape and that shape's capacity."""
        aval, shape = variable.aval, self._shape(variable)
        if not isinstance(aval, _jax.ShapedArray):  # a token or a mutable reference
            return value if isinstance(value, Operand) else Operand(value, ())
        array = value.array if isinstance(value, Operand) else value
        if not isinstance(array, jax.Array):
            array = jnp.asarray(array, aval.dtype) if aval.dtype != jax.dtypes.float0 else array
        if array.dtype != aval.dtype or array.ndim != len(shape):
            raise TypeError(f"a masking rule returned {jax.typeof(array)} in place of {aval}")
        zero_padded = isinstance(value, Operand) and value.zero_padded and has_zero(aval.dtype)
        operand = Operand(array, shape, zero_padded)
        if array.shape != capacities(shape):
            operand = Operand(fit(operand.moved_to().array, capacities(shape)), shape, zero_padded)
        if not aval.sharding.mesh.empty:
            operand = Operand(typed_like(operand.array, aval), shape, zero_padded)
        if self._spoil and not operand.is_clean:
            operand = self._spoil(operand.moved_to())
        origin = value.origin if isinstance(value, Operand) else UNKNOWN
        # XLA merges no arithmetic across the boundary of a loop's or a branch's body.
        if enters_a_body and origin is not UNKNOWN:
            origin = dataclasses.replace(origin, chain=None, quotient=None)
        return dataclasses.replace(operand, origin=origin).moved_to(aval.memory_space)

    def _shape(self, variable: Any) -> Shape:
        dims = (self._sizes.resolve(term_of(d)) for d in getattr(variable.aval, "shape", ()))
        return tuple(dim if isinstance(dim, Size) else max(dim, 0) for dim in dims)

    def _involves_sizes(self, equation: _jax.Equation) -> bool:
        if equation.primitive is define_size_p or (self._skips_effects and is_effect(equation)):
            return True
        return any(map(_is_symbolic, [*equation.invars, *equation.outvars])) or any(
            self._jaxpr_has_sizes(leaf) if _jax.is_jaxpr(leaf) else is_symbol(leaf)
            for leaf in parameter_leaves(equation.params)
        )

    def _jaxpr_has_sizes(self, jaxpr: _jax.Jaxpr) -> bool:
        if jaxpr not in self._has_sizes:
            hoists = any(id(const) in self._hoisted for const in _jax.open_jaxpr(jaxpr)[1])
            self._has_sizes[jaxpr] = hoists or any(map(self._involves_sizes, jaxpr.eqns))
        return self._has_sizes[jaxpr]


def _with_automatic_axes(
    mesh: Any, rule: table.Rule, step: Step, operands: list[Operand], equation: _jax.Equation
) -> list[Operand]:
    params = map_parameters(dict(step.params), jax.NamedSharding, lambda _: None)
    step = dataclasses.replace(step, params=params)
    are_zero_padded: list[bool] = []

    def run(*arrays: jax.Array) -> list[jax.Array]:
        inputs = (Operand(a, x.shape, x.zero_padded) for a, x in zip(arrays, operands, strict=True))
        results = rule(step, *inputs, **params)
        results = results if isinstance(results, list | tuple) else [results]
        are_zero_padded.extend(isinstance(y, Operand) and y.zero_padded for y in results)
        arrays = tuple(y.array if isinstance(y, Operand) else y for y in results)
        return [*map(fit, arrays, map(capacities, step.shapes))]

    avals = [variable.aval for variable in equation.outvars]
    arrays = with_auto_axes(mesh, run, [x.array for x in operands], avals)
    return [*map(Operand, arrays, step.shapes, are_zero_padded)]


def _needs_guarding(equation: _jax.Equation) -> bool:
    """Whether it leads to a `while`, or to a `vmap` rule of the user's that a batch must skip."""
    if not table.find(equation.primitive):
        return False
    bodies = filter(_jax.is_jaxpr, parameter_leaves(equation.params))
    within = (each for body in bodies for jaxpr in nested(body) for each in jaxpr.eqns)
    return any(each.primitive.name in ("while", "custom_vmap_call") for each in (equation, *within))


def _expected_errors(
    equation: _jax.Equation, operands: Sequence[Operand]
) -> tuple[type[Exception], ...]:
    """The errors, besides `Unmaskable`, that mean "fall back". Any other is a bug in the rule."""
    types = (jax.typeof(x.array) for x in operands if isinstance(x.array, jax.Array))
    if any(
        isinstance(t, _jax.ShapedArray)
        and not t.sharding.mesh.are_all_axes_auto
        and not t.sharding.mesh.empty
        for t in types
    ):
        # On an explicit or manual mesh, JAX refuses many operations, with errors of several types.
        return _jax.ShardingTypeError, NotImplementedError, TypeError, ValueError
    pairs = zip(equation.invars, operands, strict=True)
    if any(_is_symbolic(variable) and 0 in x.shape for variable, x in pairs):
        # A size that depends on data was traced as a large one, but here it can only be 0.
        return TypeError, ValueError
    if equation.primitive in table.REGISTERED:  # `Unmaskable` is not public
        return NeedsConcreteSize, NotImplementedError
    return ()


def _is_symbolic(variable: Any) -> bool:
    return any(map(is_symbol, getattr(variable.aval, "shape", ())))
