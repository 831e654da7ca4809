"""Compares a result with plain JAX's, up to rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import flatten, host_arrays

# Unless asked not to, a GPU multiplies float32 matrices in TF32 and a TPU in bfloat16.
_PRODUCT_STEPS = {"gpu": 2.0**-10, "tpu": 2.0**-7}
_FULL_PRECISION = ("highest", "float32", "F32_F32_F32")


def assert_agree(
    got: Any, expected: Any, what: str, rtol: float | None = None, atol: float | None = None
) -> None:
    try:
        _compare(got, expected, rtol, atol)
    except AssertionError as error:
        raise AssertionError(f"{what} differs from jax.jit: {error}") from None


def default_tolerance(dtype: np.dtype, platform: str) -> float:
    """Suits the coarsest numbers that the platform may use on the way to a result of this dtype."""
    limits = jnp.finfo(dtype)
    step = float(limits.eps)
    if limits.bits == 32 and jax.default_matmul_precision.value not in _FULL_PRECISION:
        step = _PRODUCT_STEPS.get(platform, step)
    return float(step**0.6)


def _compare(got: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    trees = [flatten(result)[1] for result in (got, expected)]
    if trees[0] != trees[1]:
        raise AssertionError(f"the result is {trees[0]}, not {trees[1]}")
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        name = f"result{jax.tree_util.keystr(path)}"
        types = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in (a, b)]
        if types[0] != types[1]:
            raise AssertionError(f"{name} is {jax.typeof(a)!r}, not {jax.typeof(b)!r}")
        if jnp.issubdtype(b.dtype, np.inexact):
            wide = np.complex128 if jnp.issubdtype(b.dtype, np.complexfloating) else np.float64
            tolerance = default_tolerance(b.dtype, jax.default_backend())
            np.testing.assert_allclose(
                np.asarray(a).astype(wide),
                np.asarray(b).astype(wide),
                rtol=tolerance if rtol is None else rtol,
                atol=tolerance if atol is None else atol,
                err_msg=name,
            )
        elif b.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(host_arrays.raw(a), host_arrays.raw(b), err_msg=name)
