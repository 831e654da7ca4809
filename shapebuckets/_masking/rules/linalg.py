"""Factorisations. A matrix is padded to a block-diagonal one, whose factors contain its own.

Padded batch rows are cleaned too: LAPACK can loop forever on an `inf`.
"""

import functools
from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._program.symbolic.symbols import is_symbol
from .. import conditions, limits
from ..moves import aligned, fit, fit_axis, shifted, window
from ..operand import Operand, before, positions, scalar, where
from ..size import capacities, capacity, least, length, varies
from ..step import Step, fixed, require_fixed
from ..table import GUARDS, rule


def _with_identity(a: Operand) -> jax.Array:
    """A square matrix with the identity in its padding."""
    a = aligned(a, [a.shape[-2]], [-1])
    shape = a.array.shape
    return a.filled((positions(shape, -2) == positions(shape, -1)).astype(a.dtype))


@rule("cholesky")
def cholesky(step: Step, a: Operand) -> Any:
    return step.bind(_with_identity(a))


@rule("triangular_solve")
def triangular_solve(step: Step, a: Operand, b: Operand, *, left_side: bool, **_: Any) -> Any:
    b = aligned(b, a.shape[:-1], [*range(a.ndim - 2), -2 if left_side else -1])
    return step.bind(_with_identity(a), b.filled(0))


@rule("lu")
def lu(step: Step, a: Operand) -> Any:
    """A row of zeros is never a better pivot than a row of data."""
    square = a.shape[-1] == a.shape[-2]
    return step.bind(_with_identity(a) if square else a.filled(0))


# Beside a NaN, LAPACK may take any row for the pivot, even one of the padding.
conditions.BY_PRIMITIVE["lu"] = conditions.finite(
    lambda equation: is_symbol(equation.invars[0].aval.shape[-2])
)


@rule("lu_pivots_to_permutation")
def pivots_to_permutation(step: Step, pivots: Operand, *, permutation_size: Any) -> Any:
    stay = positions(pivots.array.shape, -1).astype(pivots.dtype)
    count = min(pivots.array.shape[-1], capacity(permutation_size))
    return step.bind(fit_axis(pivots.filled(stay), -1, count))


@rule("geqrf qr", limit="column pivoting with a varying number of columns")
def householder(step: Step, a: Operand, **_: Any) -> Any:
    """A reflection leaves rows and columns of zeros as they are."""
    step.require_its_limit(a)
    return step.bind(a.filled(0))


def _scales(taus: Operand, a: Operand) -> jax.Array:
    """A scale for each reflection that `a` has room for. A scale of 0 gives the identity."""
    scales = aligned(taus, a.shape[:-2]).filled(0)
    return fit_axis(scales, -1, min(scales.shape[-1], *a.array.shape[-2:]))


@rule("householder_product")
def householder_product(step: Step, a: Operand, taus: Operand) -> Any:
    tall = fit_axis(a.filled(0), -1, min(a.array.shape[-2:]))
    return step.bind(tall, _scales(taus, a))


@rule("ormqr")
def apply_reflections(
    step: Step, a: Operand, taus: Operand, c: Operand, *, left: bool, **_: Any
) -> Any:
    c = aligned(c, a.shape[:-1], [*range(a.ndim - 2), -2 if left else -1])
    return step.bind(a.filled(0), _scales(taus, a), c.filled(0))


@rule("svd", limit="singular vectors when the shorter side varies")
def svd(step: Step, a: Operand, *, compute_uv: bool, subset_by_index: Any, **_: Any) -> Any:
    require_fixed(subset_by_index or (), "the subset of singular values", "slice the whole result")
    if not compute_uv:
        return step.bind(a.filled(0))
    step.require_its_limit(a)
    short = capacity(step.shape[-1])
    if not varies(*a.shape[-2:]):
        return step.bind(a.filled(0))
    if short not in a.shape[-2:]:
        raise fixed(*limits.BY_PRIMITIVE["svd"][:2])

    # Pad no further than the longest side for which LAPACK uses the same method.
    axis = -1 if a.shape[-2] == short else -2
    long, array = a.shape[axis], a.filled(0)
    ends = {short, _long_from(short) - 1}
    ends = {end for end in ends if max(least(long), short) <= end < capacity(long)}

    def padded_to(size: int) -> list[jax.Array]:
        parts = step.bind(fit_axis(array, axis, size))
        return [*map(fit, parts, map(capacities, step.shapes))]

    methods = [functools.partial(padded_to, size) for size in sorted({*ends, capacity(long)})]
    return lax.switch(sum((length(long) > end).astype(int) for end in ends), methods)


def _long_from(short: int) -> int:
    """The length of the long side from which LAPACK's SVD switches to another method.

    The signs of the singular vectors depend on the method.
    """
    return short * 11 // 6


def _same_lapack_path(equation: _jax.Equation) -> None:
    sides = equation.invars[0].aval.shape[-2:]
    known = [side for side in sides if type(side) is int]
    if equation.params["compute_uv"] and len(known) == 1:
        (varying,) = (side for side in sides if type(side) is not int)
        if varying <= known[0]:  # the shorter side cannot vary, so pin it
            any(varying == side for side in range(known[0], 0, -1))
        bool(varying >= _long_from(known[0]))


GUARDS["svd"] = _same_lapack_path


@rule(
    "eig eigh hessenberg schur tridiagonal",
    limit="a matrix whose size varies; the number of matrices may vary",
)
def batched_only(step: Step, a: Operand, **_: Any) -> Any:
    step.require_its_limit(a)
    return step.bind(_with_identity(a))


@rule("tridiagonal_solve")
def tridiagonal_solve(
    step: Step, lower: Operand, diagonal: Operand, upper: Operand, b: Operand, **params: Any
) -> Any:
    """Moves the padding in front of the data.

    The padding is then eliminated before the data and solved after it. So an infinity in the data
    cannot reach the padding, become NaN as `0 * inf`, and spread back.
    """
    lower, upper, b = (aligned(x, diagonal.shape) for x in (lower, upper, b))
    axis, size = diagonal.ndim - 1, diagonal.shape[-1]
    room, batch = capacity(size), range(axis)
    if not varies(size):
        return step.bind(lower.filled(0), diagonal.filled(1), upper.filled(0), b.filled(0))

    def at_end(array: jax.Array) -> jax.Array:
        return shifted(array, axis, room - size, room, scalar(0, array.dtype))

    # A zero pivot is perturbed by the scale of the rows before it, which padding must not raise.
    unit = 0 if params["perturb_singular"] else 1
    is_data = ~before(room - size, diagonal.array.shape, axis)

    # The first element below the diagonal is ignored, and here would couple to the padding.
    below = where(positions(lower.array.shape, axis) > 0, lower.filled(0, batch), 0)
    solution = step.bind(
        at_end(below),
        where(is_data, at_end(diagonal.filled(1, batch)), unit),
        at_end(upper.filled(0, batch)),
        at_end(b.filled(0, [*batch, -1])),
    )
    return window(solution, axis, room - size, room)
