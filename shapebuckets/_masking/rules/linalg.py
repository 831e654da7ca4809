"""Factorisations. A matrix is padded to a block-diagonal one, whose factors contain its own.

Padded batch rows are cleaned too: LAPACK can loop forever on an `inf`.
"""

from typing import Any

import jax

from ... import _jax
from ..operand import Operand, positions, where
from ..size import varies
from ..table import GUARDS, Step, require_fixed, rule


def _with_identity(a: Operand) -> jax.Array:
    shape = a.array.shape
    return a.filled((positions(shape, -2) == positions(shape, -1)).astype(a.dtype))


@rule("cholesky")
def cholesky(step: Step, a: Operand) -> Any:
    return step.bind(_with_identity(a))


@rule("triangular_solve")
def triangular_solve(step: Step, a: Operand, b: Operand, **_: Any) -> Any:
    return step.bind(_with_identity(a), b.filled(0))


@rule("lu")
def lu(step: Step, a: Operand) -> Any:
    """A row of zeros is never a better pivot than a row of data."""
    square = a.shape[-1] == a.shape[-2]
    return step.bind(_with_identity(a) if square else a.filled(0))


@rule("lu_pivots_to_permutation")
def pivots_to_permutation(step: Step, pivots: Operand, **_: Any) -> Any:
    stay = positions(pivots.array.shape, -1).astype(pivots.dtype)
    return step.bind(pivots.filled(stay))


@rule("geqrf householder_product qr", limit="column pivoting with a varying number of columns")
def householder(step: Step, a: Operand, *rest: Operand, pivoting: bool = False, **_: Any) -> Any:
    """A reflection leaves rows and columns of zeros as they are."""
    if pivoting:
        require_fixed(a.shape[-1:], "with pivoting, the number of columns")
    return step.bind(a.filled(0), *(x.filled(0) for x in rest))


@rule("svd", limit="singular vectors when the shorter side varies")
def svd(step: Step, a: Operand, *, compute_uv: bool, subset_by_index: Any, **_: Any) -> Any:
    require_fixed(subset_by_index or (), "the subset of singular values")
    if compute_uv:
        count = step.shape[-1]
        require_fixed([count], "for singular vectors, the shorter side of the matrix")
    return step.bind(a.filled(0))


def _same_lapack_path(equation: _jax.Equation) -> None:
    """LAPACK picks its method by the aspect ratio, and the vectors' signs depend on the method."""
    sides = equation.invars[0].aval.shape[-2:]
    fixed = [side for side in sides if type(side) is int]
    if equation.params["compute_uv"] and len(fixed) == 1:
        (varying,) = (side for side in sides if type(side) is not int)
        if varying <= fixed[0]:  # the shorter side cannot vary, so pin it
            any(varying == side for side in range(fixed[0], 0, -1))
        bool(varying >= fixed[0] * 11 // 6)


GUARDS["svd"] = _same_lapack_path


@rule("eig eigh hessenberg schur tridiagonal", limit="a matrix whose size varies (a batch may)")
def batched_only(step: Step, a: Operand, **_: Any) -> Any:
    require_fixed(a.shape[-2:], "the size of the matrix (the size of a batch may)")
    return step.bind(_with_identity(a))


@rule("tridiagonal_solve")
def tridiagonal_solve(
    step: Step, lower: Operand, diagonal: Operand, upper: Operand, b: Operand, **_: Any
) -> Any:
    # The last element above the diagonal is ignored, and here would couple to the padding.
    last = Operand(upper.array, (*upper.shape[:-1], upper.shape[-1] - 1))
    above = where(last.mask(), upper.array, 0) if varies(*upper.shape) else upper.array
    return step.bind(lower.filled(0), diagonal.filled(1), above, b.filled(0))
