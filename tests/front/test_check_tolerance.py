"""`sb.check` must pass correct functions on devices that multiply float32 in fewer bits."""

import jax
import numpy as np
import pytest
from helpers import normal
from jax import lax

from shapebuckets._front.compare import default_tolerance

FLOAT32 = np.dtype(np.float32)


@pytest.mark.parametrize(("platform", "mantissa_bits"), [("gpu", 10), ("tpu", 7)])
def test_it_allows_for_products_in_fewer_bits(platform, mantissa_bits):
    x = normal(64, 64) / 4
    rounded = np.asarray(lax.reduce_precision(x, 8, mantissa_bits))

    def is_close(tolerance):
        return np.allclose(rounded @ rounded, x @ x, tolerance, tolerance)

    assert is_close(default_tolerance(FLOAT32, platform))
    assert not is_close(default_tolerance(FLOAT32, "cpu"))


def test_it_stays_tight_where_no_bits_are_dropped():
    float64 = np.dtype(np.float64)
    assert default_tolerance(float64, "gpu") == default_tolerance(float64, "cpu")
    with jax.default_matmul_precision("highest"):
        assert default_tolerance(FLOAT32, "gpu") == default_tolerance(FLOAT32, "cpu")
