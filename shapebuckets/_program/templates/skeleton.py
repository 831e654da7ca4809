"""Splits a concrete trace into a skeleton and the values that may differ from size to size.

For `x.sum() / len(x)` at 12, the jaxpr and its parts are:

    a:f32[12]                     a:f32[numbers[0]]                numbers   = [12]
    b:f32[] = reduce_sum a        b:f32[] = reduce_sum a           constants = [12.0]
    c:f32[] = div b 12.0          c:f32[] = div b constants[0]

`Filler` builds a jaxpr from the skeleton alone, so two traces with equal skeletons can differ in
nothing but their numbers and constants.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.extend.core as jex
import numpy as np

from ... import _jax
from ..._jax import host_arrays
from ..._sizes.expr import Apply, Ceiling, Polynomial, Term
from ..._sizes.region import Guard
from ..jaxprs import CALLS
from ..symbolic.session import Session
from ..symbolic.symbols import Symbol, is_symbol, wrap
from ..trace import ArrayType, Trace

# The parameters in which an int is a length. Any other int, such as an axis or an exponent, is
# part of the skeleton. So are a slice's stride and the padding between elements, which could not be
# masked if they varied.
_LENGTHS = frozenset([
    *("shape", "new_sizes", "sizes", "reps", "length", "unroll", "k", "permutation_size"),
    *("start_indices", "limit_indices", "slice_sizes", "fft_lengths"),
    *("padding", "window_dimensions", "window_strides", "feature_group_count", "batch_group_count"),
])  # fmt: skip
_EVALUATED = frozenset([
    *(*CALLS.split(), "cond", "remat2", "scan", "while"),
    *("combine_pairs", "combine_pairs_transpose"),
])  # fmt: skip


WithoutClosures = Callable[[_jax.Equation, list[object]], _jax.Equation]
"""Takes the Python functions out of an equation, and lists those that must be kept alive."""


class _Number(NamedTuple):
    position: int


class _Constant(NamedTuple):
    position: int
    type: Any


class _Built(NamedTuple):
    """`make(*parts)`: a type, a tuple, or an expression over a size that depends on data."""

    make: Callable[..., Any]
    parts: tuple[Any, ...]


class _Symbol(NamedTuple):
    kind: type[Symbol]
    expr: Any


@dataclass(frozen=True, slots=True)
class _Kept:
    """A value that is compared by `key`, since its own `==` will not do."""

    value: Any = field(compare=False)
    key: Any = None


class _Equation(NamedTuple):
    primitive: jex.Primitive
    inputs: tuple[int | _Constant, ...]
    """A variable is known by the order in which its block defines it."""
    outputs: tuple[Any, ...]
    params: tuple[tuple[str, Any], ...]
    stretched: tuple[tuple[int, int], ...]
    effects: Any
    context: Any
    source: _Kept


class _Block(NamedTuple):
    constants: tuple[_Constant | _Kept, ...]
    inputs: tuple[Any, ...]
    """The types of the constants and then of the arguments."""
    equations: tuple[_Equation, ...]
    outputs: tuple[int | _Constant, ...]
    effects: Any
    is_closed: bool
    names: _Kept


class Skeleton(NamedTuple):
    """A trace with holes for its lengths and its constants."""

    block: _Block
    ceilings: tuple[tuple[str, Any], ...]
    assumptions: tuple[tuple[Any, Callable[..., Any], _Kept], ...]
    empty: tuple[str, ...]
    """The dimensions of size 0. The masking rules take any other to be at least 1."""


class Parts:
    """A concrete trace, taken apart."""

    def __init__(
        self, trace: Trace, sizes: Mapping[str, int], without_closures: WithoutClosures
    ) -> None:
        self._without_closures = without_closures
        self.numbers: list[int] = []
        self.constants: list[Any] = []
        self.passable: list[int] = []
        """The constants that could be arguments: every primitive around them is in `_EVALUATED`."""
        self._is_opaque = False
        self.handles: list[object] = []
        """The objects that keep this trace's callbacks alive."""
        self.out_tree = trace.out_tree
        self._types: dict[Any, Any] = {}
        self.skeleton = Skeleton(
            self._block(trace.jaxpr),
            tuple((name, self._term(term)) for name, term in trace.data_sizes.items()),
            tuple((self._term(g.expr), g.relation, _Kept(g.source)) for g in trace.assumptions),
            tuple(name for name, size in sizes.items() if not size),
        )

    def _block(self, closed: _jax.Jaxpr) -> _Block:
        jaxpr, consts = _jax.open_jaxpr(_jax.to_base_primitives(closed))
        order = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        inputs = tuple([self._type(variable.aval) for variable in order])

        def read(atom: Any) -> Any:
            return self._constant(atom.val, atom.aval) if type(atom) is jex.Literal else order[atom]

        constants = [self._constant(c, v.aval) for c, v in zip(consts, order, strict=False)]
        equations = []
        for equation in (self._without_closures(each, self.handles) for each in jaxpr.eqns):
            equations.append(
                _Equation(
                    equation.primitive,
                    tuple(map(read, equation.invars)),
                    tuple([self._type(variable.aval) for variable in equation.outvars]),
                    self._parameters(equation),
                    _stretched(equation),
                    _with_inputs(equation.effects, order),
                    equation.ctx,
                    _Kept(equation.source_info),
                )
            )
            order.update((v, i) for i, v in enumerate(equation.outvars, len(order)))
        outputs = tuple(map(read, jaxpr.outvars))
        is_closed = isinstance(closed, jex.ClosedJaxpr)
        names = _Kept(jaxpr.debug_info)
        effects = _with_inputs(jaxpr.effects, order)
        return _Block(
            tuple(constants), inputs, tuple(equations), outputs, effects, is_closed, names
        )

    def _parameters(self, equation: _jax.Equation) -> tuple[tuple[str, Any], ...]:
        outer, params = self._is_opaque, equation.params.items()
        self._is_opaque |= equation.primitive.name not in _EVALUATED
        found = tuple([(name, self._named_parameter(name, value)) for name, value in params])
        self._is_opaque = outer
        return found

    def _named_parameter(self, name: str, value: Any) -> Any:
        if name == "padding_config":
            return _Built(_collection, (tuple, *(self._padding(*axis) for axis in value)))
        return self._parameter(value, name in _LENGTHS)

    def _padding(self, low: Any, high: Any, between: Any) -> _Built:
        """A negative end cuts. Its sign is part of the skeleton, since no length is negative."""
        ends = (
            self._length(end)
            if is_symbol(end) or end >= 0
            else _Built(operator.neg, (self._length(-end),))
            for end in (low, high)
        )
        gap = self._length(between) if is_symbol(between) else int(between)
        return _Built(_collection, (tuple, *ends, gap))

    def _constant(self, value: Any, aval: _jax.Aval) -> Any:
        if not isinstance(aval, _jax.ShapedArray):  # a mutable reference
            return _Kept(value, id(value))
        if not self._is_opaque:
            self.passable.append(len(self.constants))
        self.constants.append(value)
        return _Constant(len(self.constants) - 1, self._type(aval))

    def _type(self, aval: _jax.Aval) -> Any:
        if not isinstance(aval, _jax.ShapedArray):
            return aval
        if aval not in self._types:
            self._types[aval] = _ShapeSetter(aval.update(shape=(0,) * aval.ndim))
        return _Built(self._types[aval], tuple(map(self._length, aval.shape)))

    def _length(self, length: Any) -> Any:
        if is_symbol(length):
            return _Symbol(type(length), self._term(length.expr))
        self.numbers.append(int(length))
        return _Number(len(self.numbers) - 1)

    def _term(self, term: Any) -> Any:
        if isinstance(term, Polynomial):
            products = ((factor, *atoms) for atoms, factor in term.terms.items())
            parts = (_Built(_product, tuple(map(self._term, each))) for each in products)
            return _Built(_sum, tuple(parts))
        if isinstance(term, Apply):
            return _Built(_applied, (term.function, *map(self._term, term.args)))
        return self._length(term) if type(term) is int else term

    def _parameter(self, value: Any, is_length: bool) -> Any:
        kind = type(value)
        if is_symbol(value) or (is_length and issubclass(kind, int | np.integer)):
            return value if kind is bool else self._length(value)
        if _jax.is_jaxpr(value):
            return self._block(value)
        if issubclass(kind, tuple | list):
            items = [self._parameter(item, is_length) for item in value]
            return _Built(_collection, (kind, *items))
        if issubclass(kind, float | complex | np.generic | np.ndarray):  # for NaN and -0.0
            return _Kept(value, (kind, np.shape(value), np.asarray(value).tobytes()))
        return self._type(value) if kind is _jax.ShapedArray else value


def _with_inputs(effects: Any, renamed: Any) -> Any:
    """`effects` with their variables renamed. A `Ref`'s effect names a variable of one trace."""
    return frozenset(
        each.replace(renamed[each.input]) if isinstance(each, _jax.InputEffect) else each
        for each in effects
    )


def _stretched(equation: _jax.Equation) -> tuple[tuple[int, int], ...]:
    """The operand axes of length 1 that may be broadcast. Varying axes must not broadcast."""
    result = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
    places = equation.params.get("broadcast_dimensions", range(len(result)))
    return tuple(
        (i, axis)
        for i, operand in enumerate(equation.invars)
        if len(shape := getattr(operand.aval, "shape", ())) == len(places)
        for axis, place in enumerate(places)
        if _is_one(shape[axis]) and not _is_one(result[place])
    )


def _is_one(length: Any) -> bool:
    return type(length) is int and length == 1


class _ShapeSetter(NamedTuple):
    aval: _jax.Aval

    def __call__(self, *shape: Any) -> _jax.Aval:
        return self.aval.update(shape=shape)


def _sum(*terms: Term) -> Term:
    return sum(terms)


def _product(*terms: Term) -> Term:
    return math.prod(terms)


def _applied(function: Callable[..., Any], *args: Any) -> Any:
    is_operator = function in (operator.floordiv, operator.mod)
    return function(*args) if is_operator else Apply(function, *args)


def _collection(kind: Any, *items: Any) -> Any:
    return getattr(kind, "_make", kind)(items)


class Filler:
    """Builds a skeleton's jaxpr, with an expression for each number.

    A constant that is not in `fixed` becomes a placeholder: its `ArrayType`, listed in `arguments`.
    """

    def __init__(self, terms: Sequence[Term], fixed: Mapping[int, Any], session: Session) -> None:
        self.arguments: dict[int, ArrayType] = {}
        self._terms = terms
        self._fixed = fixed
        self._session = session

    def jaxpr(self, block: _Block) -> _jax.Jaxpr:
        variables = [jex.Var(self._value(each)) for each in block.inputs]
        count = len(block.constants)
        constants = dict(zip(variables, map(self._constant, block.constants), strict=False))
        inputs = variables[count:]

        def read(atom: int | _Constant) -> Any:
            if isinstance(atom, int):
                return variables[atom]
            if atom.position in self._fixed:
                return jex.Literal(self._fixed[atom.position], self._value(atom.type))
            constants[variable := jex.Var(self._value(atom.type))] = self._constant(atom)
            return variable

        equations = []
        for each in block.equations:
            operands = [*map(read, each.inputs)]
            variables += (results := [jex.Var(self._value(output)) for output in each.outputs])
            params = {name: self._value(value) for name, value in each.params}
            rest = params, _with_inputs(each.effects, variables), each.source.value, each.context
            equations.append(jex.JaxprEqn(operands, results, each.primitive, *rest))
        outputs = [*map(read, block.outputs)]
        names = block.names.value.with_unknown_names()
        effects = _with_inputs(block.effects, variables)
        jaxpr = jex.Jaxpr([*constants], inputs, outputs, equations, effects, names)
        is_closed = block.is_closed or constants
        return jex.ClosedJaxpr(jaxpr, [*constants.values()]) if is_closed else jaxpr

    def ceilings(self, skeleton: Skeleton) -> dict[str, Ceiling]:
        return {name: self._term(term) for name, term in skeleton.ceilings}

    def assumptions(self, skeleton: Skeleton) -> tuple[Guard, ...]:
        return tuple(Guard(self._term(e), how, at.value) for e, how, at in skeleton.assumptions)

    def _constant(self, constant: _Constant | _Kept) -> Any:
        if isinstance(constant, _Kept):
            return constant.value
        if constant.position in self._fixed:
            return self._fixed[constant.position]
        self.arguments[constant.position] = ArrayType.of(self._value(constant.type))
        return self.arguments[constant.position]

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Number:
            return wrap(self._terms[value.position], self._session)
        if kind is _Symbol:
            return value.kind(self._term(value.expr), self._session)
        if kind is _Built:
            return value.make(*map(self._value, value.parts))
        if kind is _Block:
            return self.jaxpr(value)
        return value.value if kind is _Kept else value

    def _term(self, value: Any) -> Any:
        if type(value) is _Built:
            return value.make(*map(self._term, value.parts))
        return self._terms[value.position] if type(value) is _Number else value


def are_identical(a: Trace, b: Trace, without_closures: WithoutClosures) -> bool:
    """Whether two traces are one program, under the same guards."""
    one, other = Parts(a, {}, without_closures), Parts(b, {}, without_closures)
    outlines = [(x.skeleton, x.numbers, x.out_tree) for x in (one, other)]
    is_alike = {*a.guards} == {*b.guards} and outlines[0] == outlines[1]
    return is_alike and all(map(is_same, one.constants, other.constants))


def is_same(a: Any, b: Any) -> bool:
    """Bit for bit, so that NaN equals itself and -0.0 is not 0.0."""
    if a is b:
        return True
    if isinstance(a, jax.Array) and a.is_deleted():  # donated since, and replaced by `b`
        return False
    a, b = host_arrays.raw(a), host_arrays.raw(b)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def first_difference(a: Skeleton, b: Skeleton) -> list[tuple[str, int]]:
    """The stack frames of the first equation at which two skeletons differ, innermost first."""
    # Where a loop is the last thing that a function does, one skeleton just goes on for longer.
    for one, other in itertools.zip_longest(*(_flattened(each.block, []) for each in (a, b))):
        if not (one and other) or one[0] != other[0]:
            return [frame for source in (one or other)[1] for frame in _jax.frames_of(source)]
    return []


def _flattened(block: _Block, outer: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    for equation in block.equations:
        sources, plain = [equation.source.value, *outer], []
        for _, value in equation.params:
            inner = value.parts if type(value) is _Built else [value]
            blocks = [each for each in inner if type(each) is _Block]
            plain += [] if blocks else [value]
            for each in blocks:
                yield from _flattened(each, sources)
        yield (equation.primitive, equation.inputs, plain), sources
