"""`Workload`: how much a program computes and keeps in memory, from its shapes alone.

For `jnp.tanh(x @ w)`, where `x` is `f32[n, 8]` and `w` is `f32[8, 4]`:

    multiplications   32*n
    elements          20*n + 32    read or written
    memory            64*n + 128   bytes

The figures are rough, since XLA fuses operations. They choose buckets, and never decide an answer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.extend.core as jex

from .. import _jax
from .._sizes.expr import Expr, Term
from .jaxprs import parameter_leaves
from .symbolic.symbols import term_of

Shape = tuple[Term, ...]

# XLA fuses these into whatever reads their results.
_FREE = frozenset(["broadcast_in_dim", "iota", "reshape", "squeeze", "stop_gradient"])
# These read only as much of their operand as they return.
_PICKING = frozenset(["dynamic_slice", "gather", "slice"])
# Each of these is about this many times as slow as `add`, for each element.
_SLOWNESS = {
    **dict.fromkeys(["argmax", "argmin", "erf", "exp", "gather", "log", "logistic", "tanh"], 4),
    **dict.fromkeys(["atan2", "cos", "digamma", "lgamma", "pow", "sin", "tan"], 16),
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "erf_inv"], 8),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul"], 8),
    **dict.fromkeys(["random_bits", "random_split", "threefry2x32", "top_k"], 32),
    **dict.fromkeys(["fft", "sort"], 128),
}
# A cut or a join compiles like one more equation for each this many pieces.
_ARRAYS_PER_EQUATION = 4
_CUBIC = frozenset(["cholesky", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"])
# Along a varying axis, an FFT is masked as three longer ones; see `_masking/rules/fourier.py`.
_MASKED_FFT_SLOWNESS, _MASKED_FFT_BYTES = 12 * _SLOWNESS["fft"], 96
# A `while` may run for any number of steps. The first is taken for the program's main loop.
_STEPS_OF_A_WHILE, _STEPS_OF_AN_INNER_WHILE = 64, 4


class Amount:
    """A sum of products of lengths, such as `4*n*n + 100`."""

    def __init__(self) -> None:
        self.terms: defaultdict[tuple[Expr, ...], float] = defaultdict(int)

    def add(self, shape: Iterable[Term], count: int = 1) -> tuple[Expr, ...]:
        """Add `count` for each element of a shape. Return the varying lengths among its axes."""
        varying = []
        for length in shape:
            if isinstance(length, Expr):
                varying.append(length)
            else:
                count *= length
        self.terms[key := tuple(varying)] += count
        return key

    def at(self, value_of: Callable[[Expr], float]) -> float:
        return sum([count * math.prod(map(value_of, key)) for key, count in self.terms.items()])


class Workload:
    def __init__(self, jaxpr: _jax.Jaxpr) -> None:
        self.equations = self.products = 0
        """What there is to compile: all the equations, and the matrix products among them."""
        self.steps, self.elements, self.multiplications = Amount(), Amount(), Amount()
        """The equations that a run executes, the elements that they touch, and their products."""
        self.memory = Amount()
        """The most bytes that are alive at once."""
        self.masking, self.masking_memory = Amount(), Amount()
        """The elements and the bytes that masking adds, where that is far more than a mask."""
        self.has_a_while = False
        """If so, the number of steps is a guess, and only ratios between sizes can be trusted."""
        self._alive = Amount()
        for aval in jaxpr.in_avals:
            self._hold(aval, 1)
        self._walk(jaxpr, (), _STEPS_OF_A_WHILE)

    def _walk(self, closed: _jax.Jaxpr, repeats: Shape, steps_of_a_while: int) -> None:
        jaxpr = _jax.open_jaxpr(_jax.to_base_primitives(closed))[0]
        last_use = {v: each for each in jaxpr.eqns for v in _variables(each.invars)}
        last_use |= dict.fromkeys(_variables(jaxpr.outvars))
        held: set[Any] = set()
        for equation in jaxpr.eqns:
            self._count(equation, repeats, steps_of_a_while)
            for variable in () if equation.primitive.name in _FREE else equation.outvars:
                held.add(variable)
                self._hold(variable.aval, 1)
            for variable in _variables([*equation.invars, *equation.outvars]):
                if variable in held and last_use.get(variable, equation) is equation:
                    held.remove(variable)
                    self._hold(variable.aval, -1)
        for variable in held:  # the results, which the enclosing equation goes on to hold
            self._hold(variable.aval, -1)

    def _count(self, equation: _jax.Equation, repeats: Shape, steps_of_a_while: int) -> None:
        name, params = equation.primitive.name, equation.params
        bodies = [*filter(_jax.is_jaxpr, parameter_leaves(params))]
        if name == "scan":
            repeats = (*repeats, term_of(params["length"]))
        elif name == "while":
            self.has_a_while = True
            repeats, steps_of_a_while = (*repeats, steps_of_a_while), _STEPS_OF_AN_INNER_WHILE
        for body in bodies:
            self._walk(body, repeats, steps_of_a_while)
        if name in _FREE or any(aval.shape for body in bodies for aval in _arrays(body)):
            return  # a body that works on scalars, as a scatter's does, runs for each element
        self.equations += 1 + (len(equation.invars) + len(equation.outvars)) // _ARRAYS_PER_EQUATION
        self.steps.add(repeats)
        operands, results = ([*map(_shape, each)] for each in (equation.invars, equation.outvars))
        for shape in results if name in _PICKING else (*operands, *results):
            self.elements.add((*repeats, *shape), _SLOWNESS.get(name, 1))
        if window := params.get("window_dimensions"):
            pooled = operands[0] if name.startswith("select_and_scatter") else results[0]
            self.elements.add((*repeats, *pooled, *map(term_of, window)))
        for length in params["fft_lengths"] if name == "fft" else ():
            if isinstance(term_of(length), Expr):
                self.masking.add((*repeats, *operands[0]), _MASKED_FFT_SLOWNESS)
                self.masking_memory.add(operands[0], _MASKED_FFT_BYTES)
        if factors := _multiplications(name, params, operands, results):
            self.products += 1
            self.multiplications.add((*repeats, *factors))

    def _hold(self, aval: _jax.Aval, count: int) -> None:
        if isinstance(aval, _jax.ShapedArray):
            key = self._alive.add(map(term_of, aval.shape), count * aval.dtype.itemsize)
            self.memory.terms[key] = max(self.memory.terms[key], self._alive.terms[key])


def _multiplications(
    name: str, params: Any, operands: Sequence[Shape], results: Sequence[Shape]
) -> Shape:
    """The lengths that multiply to an equation's number of multiplications, if it is a product."""
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        return (*results[0], *(operands[0][axis] for axis in summed))
    if name == "conv_general_dilated":
        _, *per_output = params["dimension_numbers"].rhs_spec
        return (*results[0], *(operands[1][axis] for axis in per_output))
    return (*results[0], *operands[0][-1:]) if name in _CUBIC else ()


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if type(atom) is not jex.Literal]


def _arrays(body: _jax.Jaxpr) -> list[_jax.Aval]:
    jaxpr = _jax.open_jaxpr(body)[0]
    avals = (atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars))
    return [aval for aval in avals if isinstance(aval, _jax.ShapedArray)]


def _shape(atom: Any) -> Shape:
    return tuple(map(term_of, getattr(atom.aval, "shape", ())))
