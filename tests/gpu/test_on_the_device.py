"""What must hold on a real accelerator. Arguments are on the device, and so are results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, prepared
from helpers import assert_same, masked, metric, normal, route_of

import shapebuckets as sb

# A GPU multiplies float32 matrices in TF32, with 10 bits, and padding changes the order of sums.
TF32 = 1e-2


def put(*shape):
    return jax.device_put(normal(*shape))


def attention(w, x):
    return jax.nn.softmax(x @ w @ x.T / 4) @ x


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    """With poison in the padding, at one size. Full precision keeps factorisations comparable."""
    function, dims, calls = prepared(name)
    args = jax.device_put(calls[len(calls) // 2])
    with jax.default_matmul_precision("highest"):
        try:
            jax.jit(function).lower(*args)
        except NotImplementedError:
            pytest.skip("plain JAX cannot run it on this device")
        sb.check(masked(function, dims), [args], rtol=2e-3, atol=2e-3)


def test_a_gradient_at_the_default_precision():
    gradient = jax.grad(lambda w, x: attention(w, x).var(), (0, 1))
    sb.check(
        masked(gradient, {"x": "n, _"}), [(put(16, 16) / 4, put(37, 16))], rtol=TF32, atol=TF32
    )


def test_nothing_is_read_back_to_the_host():
    f, args = masked(attention, {"x": "n, _"}, name="on the device"), (put(16, 16) / 4, put(37, 16))
    f(*args)
    with jax.transfer_guard_device_to_host("disallow"), sb.no_compiles():
        result = f(*args)
    assert metric("host_round_trips_total", function="on the device") == 0
    assert_same(result, jax.jit(attention)(*args), TF32)


def test_numpy_arguments_and_results_compile_nothing_at_a_new_length():
    f, w = masked(attention, {"x": "n, _"}, returns="numpy"), put(16, 16) / 4
    f(w, normal(64, 16))
    with sb.no_compiles():
        result = f(w, normal(41, 16))
    np.testing.assert_allclose(result, jax.jit(attention)(w, normal(41, 16)), TF32, TF32)


def test_a_donated_cache_grows_in_place():
    grow = masked(
        lambda x, row: jnp.concatenate([x, row]),
        {"x": "n, _"},
        returns="padded",
        donate_argnames="x",
    )
    row = put(1, 4)
    cache = grow(sb.Padded(put(17, 4), "n, _"), row)
    address = cache._buffer.unsafe_buffer_pointer()
    with sb.no_compiles():
        for _ in range(8):
            cache = grow(cache, row)
    assert cache._buffer.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(cache.unpad(), np.vstack([normal(17, 4), *[normal(1, 4)] * 9]))


@pytest.mark.parametrize("n", [11, 16])
def test_a_donated_array_is_deleted_whether_or_not_it_is_padded(n):
    result = masked(lambda x: x * 2, donate_argnames="x")(x := put(n))
    assert x.is_deleted()
    np.testing.assert_array_equal(result, normal(n) * 2)


def test_the_mode_compiles_nothing_at_a_new_length(compiles):
    step = jax.jit(lambda w, x: attention(w, x) + x, donate_argnums=1)
    w = put(16, 16) / 4

    def run(n):
        return jnp.tanh(step(w, put(n, 16))).cumsum(0)

    with sb.install():
        for n in (40, 43, 50, 57):
            run(n)
        compiles.clear()
        results = {n: run(n) for n in (36, 45)}
    assert compiles == []
    assert_same(results, {n: run(n) for n in results}, TF32)


@pytest.mark.parametrize("n", [12, 100, 3000])
def test_argmax_finds_the_first_of_several_nans(n):
    x = normal(n)
    x[[2, 4, n - 3]] = np.nan
    assert [int(masked(f, {"a": "n"})(x)) for f in (jnp.argmax, jnp.argmin)] == [2, 2]


def masked_program(f, *args):
    route = route_of(f, *args)
    return f._engine.compiler.source(route).lower().as_text()


@pytest.mark.parametrize("mode", ["promise_in_bounds", "drop"])
def test_a_scatter_keeps_its_promise_of_unique_indices(mode):
    def scattered(x, ids):
        return jnp.ones_like(x).at[ids].add(x[: ids.shape[0]], unique_indices=True, mode=mode)

    f = masked(scattered, {"x": "n, _", "ids": "m"})
    args = put(37, 3), jax.device_put(np.random.default_rng(0).permutation(37)[:21])
    assert "unique_indices = true" in masked_program(f, *args)
    sb.check(f, [args])


def test_a_convolution_with_a_varying_window_has_no_branch_to_wait_for():
    f = masked(lambda x, window: jnp.convolve(x, window, "valid"), {"x": "n", "window": "m"})
    x = normal(37)
    x[20] = np.inf
    assert "stablehlo.case" not in masked_program(f, x, normal(11))
    sb.check(f, [(x, normal(11))], rtol=TF32, atol=TF32)
