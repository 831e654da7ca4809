"""What XLA does with the constants of a program, in each version. See `_masking/constants.py`."""

from typing import Any

import jax
import numpy as np

MERGES_CONSTANTS = jax.__version_info__ < (0, 12, 1)
"""Whether `(x * a) * b` becomes `x * (a * b)`, and likewise for sums."""
LONGEST_UNROLLED = 128
"""LLVM unrolls a light loop over this many elements, and then folds arithmetic on its counter."""

_FROM_THE_C_LIBRARY = frozenset(["atan", "cos", "erf", "exp", "log", "rsqrt", "sin", "tan", "tanh"])


def folds_in_double_precision(primitive: str, dtype: Any) -> bool:
    """The code that XLA would run for such a function is less precise."""
    is_precise = primitive in _FROM_THE_C_LIBRARY and dtype == np.float32
    return is_precise and jax.default_backend() != "tpu"  # a TPU has no float64


def widens_first(dtype: Any) -> bool:
    """A CPU has no arithmetic on these floats, so XLA converts them around each operation."""
    return bool(dtype.itemsize <= 2 and dtype != np.float16 and jax.default_backend() == "cpu")


def embeds(constant: jax.Array) -> bool:
    """Whether `jit` builds a closed-over array into its program, or else passes it in."""
    settings = jax.config.values
    if not constant.ndim or not settings.get("jax_use_simplified_jaxpr_constants", True):
        return True
    most = settings["jax_embedded_constants_max_bytes"]
    return bool(most < 0 or constant.size * constant.dtype.itemsize <= most)
