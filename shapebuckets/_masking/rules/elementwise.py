"""Each result depends on one position, so garbage stays in the padding."""

from typing import Any

from ..moves import aligned, aligned_for_broadcast
from ..operand import Operand
from ..step import Step, require_fixed
from ..table import rule


@rule("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clz complex conj cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag integer_pow is_finite le le_to
    lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count pow real reduce_precision rem round rsqrt
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
    sub tan tanh tanpi xor
""")
def elementwise(step: Step, *operands: Operand, **_: Any) -> Any:
    return step.bind(*(aligned_for_broadcast(x, step.shape).array for x in operands))


@rule("clamp select_n")
def without_broadcasting(step: Step, *operands: Operand) -> Any:
    return step.bind(*(aligned(x, step.shape).array for x in operands))


@rule("igamma igamma_grad_a igammac polygamma random_gamma_grad regularized_incomplete_beta zeta")
def iterative(step: Step, *operands: Operand, **_: Any) -> Any:
    """These loop until every element converges, and garbage in the padding might never converge."""
    return step.bind(*(aligned_for_broadcast(x, step.shape).filled(1) for x in operands))


@rule("bitcast_convert_type convert_element_type copy name stage stop_gradient")
def keeps_zeros(step: Step, x: Operand, **_: Any) -> Operand:
    require_fixed(x.shape[len(step.shape) :], "the axis that a bitcast joins")
    return Operand(step.bind(x.array), step.shape, x.zero_padded)


@rule("dce_sink optimization_barrier")
def passes_through(step: Step, *operands: Operand, **_: Any) -> list[Operand]:
    results = step.bind(*(x.array for x in operands))
    results = results if step.primitive.multiple_results else [results]
    return [Operand(y, x.shape, x.zero_padded) for x, y in zip(operands, results, strict=False)]
