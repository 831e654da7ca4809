"""A varying size as the rules see it: a static capacity and a traced length."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._sizes.bounds import fits
from .._sizes.expr import Apply, Expr, Function, Term, evaluate, is_integer_arithmetic, terms
from .._sizes.region import Region

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = tuple[Dim, ...]

_ON_DEVICE: dict[Function, Function] = {
    min: jnp.minimum,
    max: jnp.maximum,
    operator.floordiv: jnp.floor_divide,
    operator.mod: jnp.mod,
}
_CORRECTLY_ROUNDED = (operator.add, operator.sub, operator.mul, operator.truediv)
_FLOAT32_INTEGER_BITS = 25

BY_HAND = "keep the varying axis out of it, or mask it by hand with `sb.pad_to_bucket`"


class Unmaskable(Exception):
    """A rule cannot handle this use of its primitive. The message says why, and what to do."""

    def __init__(self, why: str, way_out: str = BY_HAND) -> None:
        super().__init__(f"{why}; {way_out}")


@dataclass(frozen=True)
class Size:
    """An integer that differs between the calls that one executable serves."""

    expr: Expr
    least: int
    most: int
    capacity: int
    """The padded length of an axis of this size: at least `most`, and never 0."""
    sizes: "Sizes" = field(compare=False, repr=False)

    @property
    def length(self) -> jax.Array:
        """The true value, as a traced int32."""
        return self.sizes.value(self.expr).astype("int32")

    def __add__(self, other: Dim) -> Dim:
        return self.sizes.resolve(self.expr + _term(other))

    def __sub__(self, other: Dim) -> Dim:
        return self.sizes.resolve(self.expr - _term(other))

    def __rsub__(self, other: int) -> Dim:
        return self.sizes.resolve(other - self.expr)

    def __mul__(self, other: Dim) -> Dim:
        return self.sizes.resolve(self.expr * _term(other))

    __radd__ = __add__
    __rmul__ = __mul__


def _term(dim: Dim) -> Term:
    return dim.expr if isinstance(dim, Size) else int(dim)


def varies(*dims: Dim) -> bool:
    return any(isinstance(dim, Size) for dim in dims)


def length(dim: Dim) -> Any:
    return dim.length if isinstance(dim, Size) else int(dim)


def least(dim: Dim) -> int:
    return dim.least if isinstance(dim, Size) else int(dim)


def most(dim: Dim) -> int:
    return dim.most if isinstance(dim, Size) else int(dim)


def capacity(dim: Dim) -> int:
    return dim.capacity if isinstance(dim, Size) else int(dim)


def capacities(shape: Shape) -> tuple[int, ...]:
    return tuple(map(capacity, shape))


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal in every call, however they are spelled."""
    return a == b or a - b == 0


class Sizes:
    """Turns size expressions into `Dim`s, for one executable."""

    def __init__(
        self, region: Region, capacity_overrides: Mapping[Term, int], values: dict[str, Any]
    ) -> None:
        self._region = region
        self._capacity_overrides = capacity_overrides
        self._resolved: dict[Expr, Dim] = {}
        self.values = values
        """Traced scalars by the text of their expressions."""

    def resolve(self, term: Term) -> Dim:
        if isinstance(term, int):
            return term
        if term not in self._resolved:
            low, high = self._region.extent(term)
            if high - low >= 2**31:
                raise Unmaskable(f"the size {term} has no usable bound in this bucket")
            room = self._capacity_overrides.get(term, max(int(high), 1))
            size = Size(term, int(low), int(high), room, self)
            self._resolved[term] = size if low < high else size.most
        return self._resolved[term]

    def value(self, expr: Expr) -> jax.Array:
        if expr.text not in self.values and (fraction := self._fraction(expr)) is not None:
            return fraction
        try:
            value = jnp.asarray(evaluate(expr, self.values, _ON_DEVICE.__getitem__))
        except KeyError:
            raise Unmaskable(
                "a data-dependent size is used in Python arithmetic, or outside the loop or "
                "branch that made it",
                "write `jnp.asarray(k)` first, and keep it inside",
            ) from None
        if expr.text not in self.values and self._could_overflow(expr):
            raise Unmaskable(f"computing the size {expr} could overflow 32 bits")
        return value

    def at(self, expr: Expr, values: Mapping[str, Any]) -> jax.Array:
        """`value`, with other values for some variables."""
        return Sizes(self._region, self._capacity_overrides, {**self.values, **values}).value(expr)

    def _fraction(self, expr: Expr) -> jax.Array | None:
        """One float operation, such as `k / n`, if float32 rounds it as Python would."""
        if not isinstance(expr, Apply) or expr.function not in _CORRECTLY_ROUNDED:
            return None
        operands = []
        for arg in expr.args:
            if isinstance(arg, Expr) and fits(arg, self._region.ranges, _FLOAT32_INTEGER_BITS):
                operands.append(self.value(arg).astype(float))
            elif type(arg) in (int, float) and float(np.float32(arg)) == arg:
                operands.append(jnp.asarray(arg, float))
            else:
                return None
        # XLA would turn a division by a constant into a multiplication.
        result: jax.Array = expr.function(*lax.optimization_barrier(operands))
        return result

    def _could_overflow(self, expr: Expr) -> bool:
        if is_integer_arithmetic(expr):
            return not fits(expr, self._region.ranges, 32)
        if max(map(abs, self._region.extent(expr))) >= 2**31:
            return True
        # The host supplies parts such as `math.floor(0.8 * n)`, and the device does the rest.
        if isinstance(expr, Apply):
            parts = expr.args if expr.function in _ON_DEVICE else ()
        else:
            parts = tuple(atom for monomial in terms(expr) for atom in monomial)
        supplied = expr.text in self.values
        return not supplied and any(self._could_overflow(p) for p in parts if isinstance(p, Expr))
