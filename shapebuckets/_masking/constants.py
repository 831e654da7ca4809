"""Gives float arithmetic the bits that it has under `jit`, where a size is a constant.

XLA rewrites arithmetic on constants, and the rewritten form rounds differently. It cannot do so
for a size or a template's constant, which our programs take as arguments. So we do it here:

    as written          as `jit` computes it
    x / n               x * (1 / n)
    (x * a) * b         x * (a * b)
    (x + a) - b         x + (a - b)
    x + a * b           x + round(a * b), where a fused multiply-add would round only once

Arithmetic on constants that stay constants is left to XLA. `uncertainty.py` has what cannot be
reproduced.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._jax import xla
from . import table
from .folding import Apply, combined, fold, folded, marked, merged, rounded
from .moves import aligned_for_broadcast
from .operand import Operand
from .origin import Chain, Known, Link, Origin
from .size import Shape, capacities

FAMILIES = ("devices", "elementwise", "indexing", "layout", "slicing")
"""The families of rules whose results are constants if their operands are."""
_OPAQUE = ("optimization_barrier", "shard_map")
# XLA moves arithmetic across these, so they do not keep two constants apart.
_MOVES = (
    *("broadcast_in_dim", "reshape", "squeeze"),
    *("copy", "name", "pvary", "stage", "stop_gradient"),
)
_OPERATIONS: dict[str, Callable[..., Any]] = {"add": lax.add, "mul": lax.mul, "sub": lax.sub}
_MULTIPLIED_POWERS: dict[int, Callable[[Any], Any]] = {
    -1: lambda x: 1 / x,
    2: lambda x: x * x,
    3: lambda x: x * (x * x),
}
# Each link merges its chain anew, so the work would grow as the square of a long chain's length.
_MOST_LINKS = 16


def evaluate(
    equation: _jax.Equation, operands: Sequence[Operand], shape: Shape, apply: Apply
) -> Operand:
    """The one result of an equation of the `FAMILIES`, with its `Origin`."""
    name, dtype = equation.primitive.name, getattr(equation.outvars[0].aval, "dtype", None)
    if not isinstance(dtype, np.dtype) or name in _OPAQUE:
        return apply(operands)[0]
    if name == "iota":
        return marked(apply(())[0], Origin(Known.FROM_IOTA))
    if name in _MOVES or (name == "convert_element_type" and operands[0].dtype == dtype):
        return _moved(operands[0], apply)
    origin = combined(operands)
    if table.family(equation.primitive) != "elementwise":
        return marked(apply(operands)[0], origin)
    if origin.is_constant:
        return folded(equation, operands, apply)
    if name == "convert_element_type" and operands[0].origin.literal == 0:
        return marked(apply(operands)[0], replace(origin, literal=dtype.type(0)))
    is_float = jnp.issubdtype(dtype, np.floating) and all(x.dtype == dtype for x in operands)
    if is_float and xla.widens_first(dtype):
        return marked(_narrow(name, operands, shape, apply), origin)
    if is_float and name in ("add", "add_any", "div", "mul", "pow", "sub"):
        return _Arithmetic(shape, lambda: apply(operands)[0]).of(name, *operands)
    return marked(apply(operands)[0], replace(origin, is_broadcast=_all_repeat(operands, shape)))


def _narrow(name: str, operands: Sequence[Operand], shape: Shape, apply: Apply) -> Operand:
    """Arithmetic on narrow floats. XLA rounds each operation apart, and rewrites only division."""
    if name != "div" or not (operands[1].origin.is_constant and operands[1].origin.is_passed):
        return apply(operands)[0]
    x, divisor = (aligned_for_broadcast(each, shape).array.astype(np.float32) for each in operands)
    return Operand(lax.mul(x, rounded(1 / divisor)).astype(operands[0].dtype), shape)


def _moved(x: Operand, apply: Apply) -> Operand:
    (result,), origin = apply([x]), x.origin
    if (chain := origin.chain) and result.shape != x.shape:
        can_follow = chain.links[0].constant.origin.scalar and chain.variable.shape == x.shape
        moved = chain._replace(variable=_moved(chain.variable, apply)) if can_follow else None
        origin = replace(origin, chain=moved)
    is_broadcast = origin.is_broadcast or result.array.size > x.array.size
    return marked(result, replace(origin, is_broadcast=is_broadcast, quotient=None))


class _Arithmetic:
    """Rewrites one operation, of which at most one operand is a constant."""

    def __init__(self, shape: Shape, as_written: Callable[[], Operand] | None = None) -> None:
        """With no `as_written`, the operation is a product that a rewrite has made."""
        self._shape = shape
        self._as_written = as_written

    def of(self, name: str, a: Operand, b: Operand) -> Operand:
        if name in ("add", "add_any", "mul") and a.origin.is_constant:
            a, b = b, a
        match name, a.origin.is_constant, b.origin.is_constant:
            case "mul", _, True:
                return self._linked("mul", a, Link(b))
            case "div", _, True:
                return self._linked("mul", a, Link(fold(lambda c: 1 / c, b), is_inverted=True))
            case "add" | "add_any", _, True:
                return self._linked("add", a, Link(b))
            case "sub", _, True:
                return self._linked("add", a, Link(fold(operator.neg, b), is_inverted=True))
            case "sub", True, _:
                return self._linked("sub", b, Link(a))
            case "pow", _, True if b.origin.is_passed:
                return self._finished(self._compute(_power, a, b), a, b)
            case "mul", _, _:
                return self._product_of_variables(a, b)
            case "div", False, _ if (parts := b.origin.quotient) and b.shape == self._shape:
                rewrite = _Arithmetic(self._shape)
                return rewrite.of("div", rewrite.of("mul", a, parts[1]), parts[0])
            case "div", True, _ if xla.MERGES_CONSTANTS and a.origin.is_passed:
                result = self._finished(self._written(a, b), a, b)
                return marked(result, replace(result.origin, quotient=(a, b)))
            case "div", False, _ if self._passes_its_factor_to(a, b):
                inverse = Operand(
                    1 / b.array, b.shape, origin=Origin(is_broadcast=b.origin.is_broadcast)
                )
                return _Arithmetic(self._shape).of("mul", a, inverse)
        return self._finished(self._written(a, b), a, b)

    def _linked(self, operation: str, x: Operand, link: Link) -> Operand:
        """`x` combined with a constant, which joins the chain that made `x` if it can."""
        chain, own = Chain(operation, x, (link,)), x.origin.chain
        continues = own and operation == ("mul" if own.operation == "mul" else "add")
        if own and continues and self._can_merge(own.links[0].constant, link.constant, x.shape):
            chain = own._replace(links=(*own.links, link))
        if self._as_written and not _is_passed(chain):
            result = self._as_written()
        else:
            result = self._run(chain)
        result = self._finished(result, x, link.constant, is_product=operation == "mul")
        if not xla.MERGES_CONSTANTS:
            return result
        if len(chain.links) > _MOST_LINKS:
            chain = chain._replace(links=(Link(merged(chain)),))
        variable = marked(chain.variable, replace(chain.variable.origin, chain=None))
        return marked(result, replace(result.origin, chain=chain._replace(variable=variable)))

    def _run(self, chain: Chain) -> Operand:
        variable, constant = chain.variable, merged(chain)
        constant = constant.origin.scalar or constant
        if chain.operation == "add":  # XLA drops `+ 0`, which would turn -0.0 into 0.0
            constant = replace(constant, array=jnp.where(constant.array == 0, -0.0, constant.array))
        elif chain.operation == "mul" and _product_chain(variable):
            # Otherwise XLA would treat our array of constants as a variable, and move the earlier
            # factor onto that array.
            variable = replace(variable, array=rounded(variable.array))
        pair = (constant, variable) if chain.operation == "sub" else (variable, constant)
        return self._compute(_OPERATIONS[chain.operation], *pair)

    def _product_of_variables(self, a: Operand, b: Operand) -> Operand:
        first, second = _product_chain(a), _product_chain(b)
        if first and second and not self._shape and (_is_passed(first) or _is_passed(second)):
            both = _Arithmetic(()).of("mul", first.variable, second.variable)
            return _Arithmetic(()).of(
                "mul", both, fold(operator.mul, merged(first), merged(second))
            )
        for x, chain, other in (a, first, b), (b, second, a):
            if chain and self._passes_its_factor_to(x, other):
                scaled = _Arithmetic(other.shape).of("mul", other, merged(chain))
                return _Arithmetic(self._shape).of("mul", chain.variable, scaled)
        return self._finished(self._written(a, b), a, b, is_product=True)

    def _passes_its_factor_to(self, x: Operand, other: Operand) -> bool:
        """XLA saves work in `(x * c) * other` by scaling `other` before that is broadcast."""
        chain = _product_chain(x)
        has_factor = chain and chain.links[0].constant.origin.scalar and _is_passed(chain)
        return bool(has_factor) and _repeats(other, self._shape) and not _repeats(x, self._shape)

    def _can_merge(self, first: Operand, second: Operand, inner: Shape) -> bool:
        """XLA merges two scalar constants, or two arrays of constants that need no broadcast."""
        if first.origin.scalar or second.origin.scalar:
            return bool(first.origin.scalar and second.origin.scalar)
        return inner == self._shape and not any(_repeats(x, inner) for x in (first, second))

    def _written(self, a: Operand, b: Operand) -> Operand:
        return self._as_written() if self._as_written else self._compute(lax.mul, a, b)

    def _compute(self, function: Callable[..., Any], *operands: Operand) -> Operand:
        array = function(*(aligned_for_broadcast(x, self._shape).array for x in operands))
        return Operand(jnp.broadcast_to(array, capacities(self._shape)), self._shape)

    def _finished(
        self, result: Operand, a: Operand, b: Operand, is_product: bool = False
    ) -> Operand:
        origin = replace(combined([a, b]), is_broadcast=_all_repeat([a, b], self._shape))
        if not is_product:
            return marked(result, origin)
        if any(x.origin.literal == 0 for x in (a, b)):
            return marked(result, replace(origin, literal=result.dtype.type(0)))
        is_inexact = a.origin.is_inexact_product or not _has_few_bits(b.origin.literal)
        is_unrolled = origin.known is Known.FROM_IOTA and result.array.size <= xla.LONGEST_UNROLLED
        if is_inexact and is_unrolled and origin.is_passed:
            result = replace(result, array=rounded(result.array))
        return marked(result, replace(origin, is_inexact_product=is_inexact))


def _power(base: Any, exponent: Any) -> Any:
    tests = [exponent == each for each in _MULTIPLIED_POWERS]
    products = [multiply(base) for multiply in _MULTIPLIED_POWERS.values()]
    return jnp.select(tests, products, lax.pow(base, exponent))


def _has_few_bits(factor: Any) -> bool:
    """A small count times such a number, as 0.5 or 3, needs no rounding."""
    return factor is not None and (math.frexp(factor)[0] * 2**8).is_integer()


def _product_chain(x: Operand) -> Chain | None:
    chain = x.origin.chain
    return chain if chain and chain.operation == "mul" else None


def _is_passed(chain: Chain) -> bool:
    return any(link.constant.origin.is_passed for link in chain.links)


def _repeats(x: Operand, shape: Shape) -> bool:
    """Whether `x` is broadcast on its way to a result of this shape."""
    return x.origin.is_broadcast or x.array.size < math.prod(capacities(shape))


def _all_repeat(operands: Sequence[Operand], shape: Shape) -> bool:
    """Whether there is only one non-scalar operand, and it is broadcast.

    XLA then applies the operation first, and broadcasts the result.
    """
    variables = [x for x in operands if not x.origin.scalar]
    return len(variables) == 1 and _repeats(variables[0], shape)
