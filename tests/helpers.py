import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
from prometheus_client import REGISTRY

import shapebuckets as sb

ROOT = Path(__file__).parent.parent
# The bottom, middle and top of the bucket 16.
SIZES = (9, 12, 16)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(np.int32)


def masked(function, dims=None, **options):
    """Bucketed, and an error if it would fall back. By default `x` is a vector that varies."""
    return sb.bucketed({"x": "n"} if dims is None else dims, on_unsupported="raise", **options)(
        function
    )


def assert_same(got, expected, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if isinstance(a, jax.Array):
            assert jax.typeof(a).weak_type == jax.typeof(b).weak_type
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(a), jax.random.key_data(b))
        elif jax.dtypes.issubdtype(b.dtype, np.inexact):
            wide = [np.asarray(x).astype(np.complex128) for x in (a, b)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def route_of(f, *args):
    return f._engine.router.route_of(f._take_apart(args, {}))


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"shapebuckets_{name}", labels)


def run_python(code, *args, timeout=180):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def count_rows(x):
    """A Python loop over a varying axis, so it falls back."""
    return sum(1 for _ in x)
