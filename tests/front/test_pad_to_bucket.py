import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import metric, normal
from jax.experimental import pallas

import shapebuckets as sb


def test_it_sees_padded_shapes_fills_and_true_sizes(compiles):
    @sb.pad_to_bucket({"x": "n", "y": "n"}, fill={"x": -np.inf}, name="manual")
    def f(x, y):
        return x, y, len(x), sb.size("n"), sb.mask("n")

    for n in (5, 3):
        x, y, length, size, mask = jax.device_get(f(np.ones(n), np.ones(n)))
        assert (x.tolist(), y.tolist()) == ([1] * n + [-np.inf] * (8 - n), [1] * n + [0] * (8 - n))
        assert (length, size, mask.tolist()) == (8, n, [True] * n + [False] * (8 - n))
    assert len(compiles) == metric("hits_total", function="manual", bucket="n=8") == 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("n", [0, 5, 8])
def test_outputs_are_trimmed_by_out(transform, n):
    @sb.pad_to_bucket({"x": "n, _"}, out=("n, _", None), fill=1)
    def f(x):
        return x * 2, x.prod(0)

    doubled, product = transform(f)(normal(n, 2))
    np.testing.assert_array_equal(doubled, normal(n, 2) * 2)
    np.testing.assert_allclose(product, normal(n, 2).prod(0), rtol=1e-6)


def test_it_runs_inside_a_bucketed_function():
    inner = sb.pad_to_bucket({"x": "n"}, out="n")(lambda x: x + len(x))
    outer = sb.bucketed({"x": "n"})(lambda x: inner(x).mean())
    assert [float(outer(np.zeros(n))) for n in (5, 9, 16, 12)] == [8, 16, 16, 16]


def test_a_pallas_kernel():
    def kernel(x, out):
        out[...] = x[...] * 2

    @sb.pad_to_bucket({"x": "n"}, out="n")
    def double(x):
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    double(normal(1))  # its first use adds a setting to JAX, and so to every cache key
    for n in (9, 14):
        np.testing.assert_array_equal(double(normal(n)), normal(n) * 2)
    assert double.stats().buckets[-1].compiles == 1


@pytest.mark.parametrize("bound", [lambda n: int(jnp.log2(n)), lambda n: jnp.log2(n).astype(int)])
def test_a_traced_loop_bound_says_to_use_numpy(bound):
    f = sb.pad_to_bucket({"x": "n"})(lambda x: [x for _ in range(bound(len(x)))])
    with pytest.raises(TypeError, match="NumPy or `math`"):
        f(normal(5))


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"out": "m"}, lambda x: x, "out names 'm'"),
        ({"fill": {"y": 1}}, lambda x: x, "fill names 'y'"),
        ({"out": "n"}, lambda x: x[:2], "has length 2 in the bucket n=8"),
        ({}, lambda x: sb.size("m"), "no dimension 'm'"),
    ],
)
def test_misuse_is_named(options, function, message):
    with pytest.raises(ValueError, match=message):
        sb.pad_to_bucket({"x": "n"}, **options)(function)(normal(5))
    with pytest.raises(RuntimeError, match=r"only inside an sb\.pad_to_bucket"):
        sb.mask("n")
