"""Fills padding with the values most likely to show in a result, to test the masks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .operand import Operand, highest, lowest

KINDS = ("NaN", "very large", "very negative")


def poisoned(kind: jax.Array, operand: Operand) -> Operand:
    if jnp.issubdtype(operand.dtype, jax.dtypes.prng_key):
        return operand
    dtype = operand.dtype
    first: Any = np.nan if jnp.issubdtype(dtype, np.inexact) else 1
    poisons = jnp.asarray(np.array([first, highest(dtype), lowest(dtype)], dtype))
    return Operand(operand.filled(poisons[kind]), operand.shape)
