"""What BERT and Llama are both built from.

Activations have a column for each token: their axes are (feature, position). On a CPU, XLA copies
the right operand of a product into another layout each time that it runs. With `x @ weights.T` that
is every weight, which for a few tokens takes longer than the arithmetic. With `weights @ x` it is
only the tokens.
"""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from .hub import Weights

F = TypeVar("F", bound=Callable[..., Any])


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    y: jax.Array = weights[f"{name}.weight"] @ x
    return y + column(weights, f"{name}.bias") if f"{name}.bias" in weights else y


def column(weights: Weights, name: str) -> jax.Array:
    """A vector of weights, to be applied to each token."""
    vector: jax.Array = weights[name]
    return vector[:, None]


def join(weights: Weights, name: str, parts: Sequence[str]) -> None:
    """Make one linear layer of several that read one input, for fewer operations and arguments."""
    for kind in "weight", "bias":
        if f"{parts[0]}.{kind}" in weights:
            arrays = [weights.pop(f"{part}.{kind}") for part in parts]
            weights[f"{name}.{kind}"] = jax.device_put(np.concatenate(arrays))


def at_precision(function: F, fast_matmul: bool) -> F:
    """Left to itself, JAX multiplies float32 matrices in TF32 on a GPU, and bfloat16 on a TPU."""

    @functools.wraps(function)
    def precise(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("default" if fast_matmul else "highest"):
            return function(*args, **kwargs)

    return cast(F, precise)


def options_for_texts() -> dict[str, Any] | None:
    """XLA's options for a function that multiplies its weights by many tokens at once.

    On x86, its default library, YNNPACK, takes as long for 40 tokens as for 64. The one that it
    has besides is as quick at 64, and takes time in proportion.
    """
    if (jax.default_backend(), platform.machine()) != ("cpu", "x86_64"):
        return None
    if jax.__version_info__ >= (0, 13):  # XLA refuses an unknown option, and may drop this one
        return None
    return {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512}
