"""Tells JAX's errors apart where only their text does."""

import re
from typing import Any

import jax

_WANT_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def wants_an_int(error: Exception) -> bool:
    """As `int(mask.sum())` and `range(k)` do."""
    kinds = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
    return type(error) in kinds and bool(re.search(r"shape u?int\d+\[\]", str(error)))


def wants_a_value(error: Exception) -> bool:
    """Whether it was raised because a tracer has no value."""
    blames_a_tracer = re.search(r"Tracer\W+u?int\d+\[\]|unhashable type: '\w+Tracer'", str(error))
    return type(error) in _WANT_A_VALUE or bool(blames_a_tracer)


def is_from_iteration(error: Exception) -> bool:
    """From JAX 0.12, `for row in x` raises this if the number of rows is symbolic."""
    return str(error).strip().startswith("unstack requires a constant size")


def is_timeout(error: jax.errors.JaxRuntimeError) -> bool:
    return "DEADLINE_EXCEEDED" in str(error)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, jax.errors.JaxRuntimeError)
        and ("RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error))
    )


def is_layout_mismatch(error: ValueError) -> bool:
    """Whether an executable refused an argument for its layout, before it ran."""
    return "compiled for input layouts that disagree" in str(error)


def as_public_error(error: Any) -> FloatingPointError:
    return FloatingPointError(f"invalid value ({error.ty}) encountered in {error.name}")
