"""Ways in which padding, caching or staging could give a wrong answer."""

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax import lax
from jax.interpreters import mlir

import shapebuckets as sb


def test_infinities_in_padded_batch_rows_do_not_hang_lapack():
    f = masked(lambda x: jnp.linalg.svd(1 / x, compute_uv=False), {"x": "n, _, _"})
    sb.check(f, [(np.abs(normal(3, 4, 4)) + 1,)])


def test_padding_does_not_trip_debug_nans():
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_array_equal(masked(lambda x: (x / x, 1 / x))(np.ones(5))[0], np.ones(5))
        cold, warm = masked(lambda x: x / x), masked(lambda x: x / x)
        warm(np.ones(5)), warm(np.ones(5))
        for f in (cold, warm):
            with pytest.raises(FloatingPointError):
                f(np.zeros(5))


def test_a_closed_over_tracer_is_never_cached():
    box = {}
    f = sb.bucketed({"x": "n"})(lambda x: (x * box["w"]).sum())

    def loss(w):
        box["w"] = w * w
        return f(np.ones(5, np.float32))

    with pytest.warns(sb.FallbackWarning, match="closed-over tracer"):
        assert [jax.grad(loss)(w) for w in (1.0, 2.0)] == [10, 20]
    assert jax.jit(loss)(3.0) == 45


def test_contexts_are_part_of_the_key():
    f, x = masked(lambda x: x * x.mean()), normal(5, dtype=np.float64)
    assert f(x).dtype == np.float32
    with jax.enable_x64(True):
        assert f(x).dtype == np.float64
        np.testing.assert_allclose(f(x), x * x.mean(), rtol=1e-12)
    with jax.default_matmul_precision("highest"):
        f(x)
    with jax.default_device(jax.devices("cpu")[1]):
        assert f(x).devices() == {jax.devices("cpu")[1]}
    assert f(x).dtype == np.float32
    assert f.stats().compiles == 4


def test_the_old_threefry_layout_falls_back():
    def draw(x):
        return jax.random.bits(jax.random.key(0), x.shape)

    f = sb.bucketed({"x": "n"})(draw)
    f(normal(11))
    with jax.threefry_partitionable(False), pytest.warns(sb.FallbackWarning, match="partitionable"):
        assert_same(f(normal(11)), jax.jit(draw)(normal(11)))


def test_results_are_placed_and_committed_as_by_jit(compiles):
    f, device = masked(lambda x: x + 1), jax.devices("cpu")[2]
    for n in (5, 8):
        result = f(jax.device_put(normal(n), device))
        assert (result.devices(), result.committed) == ({device}, True)
        assert not f(normal(n)).committed
    downstream = jax.jit(jnp.sum)
    downstream(jax.device_put(normal(5)))
    compiles.clear()
    downstream(f(normal(5)))
    assert not compiles


def test_calls_in_flight_do_not_share_a_staging_buffer():
    f = masked(lambda x: lax.fori_loop(0, 50, lambda _, v: jnp.maximum(v, x), x).max())
    results = [f(np.full(50_000, k, np.float32)) for k in range(50)]
    assert [float(result) for result in results] == list(range(50))


def test_a_large_closed_over_array_is_an_argument_and_is_snapshotted():
    table = normal(1000, 64)
    f = masked(lambda x: jnp.asarray(table)[x].mean(0))
    expected = table[:5].mean(0)
    np.testing.assert_allclose(f(np.arange(5)), expected, atol=1e-6)
    table[:] = 0
    np.testing.assert_allclose(f(np.arange(5)), expected, atol=1e-6)
    (warm,) = f._engine._warm_calls.values()
    assert [constant.shape for constant in warm.entry.executable.constants] == [table.shape]


def test_scan_pays_only_for_the_true_steps(capsys):
    def steps(x):
        return lax.scan(lambda _, v: (jax.debug.print("at {}", v, ordered=True), v), None, x)[1]

    masked(steps)(np.arange(3))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["at", "0", "at", "1", "at", "2"]


def test_callbacks_never_see_padding():
    seen = []

    def report(x):
        jax.debug.callback(lambda total: seen.append(x.shape[0]), x.sum())
        return jax.pure_callback(lambda v: v - v.min(), jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    np.testing.assert_array_equal(masked(report)(np.arange(1, 4)), [0, 1, 2])
    jax.effects_barrier()
    assert seen == [3]


def test_a_long_fft_keeps_its_precision():
    x = normal(70_001)
    exact = np.fft.rfft(x.astype(np.float64))
    assert np.abs(masked(jnp.fft.rfft, {"a": "n"})(x) - exact).max() < 1e-5 * np.abs(exact).max()


def test_a_bucket_too_large_to_enumerate():
    def halves(x):
        pooled = lax.reduce_window(x, 0.0, lax.add, (3,), (2,), "SAME")
        return pooled[::-1][:5], x[x.shape[0] // 2 :].mean()

    x = normal(2**21 + 5)
    assert_same(masked(halves)(x), jax.jit(halves)(x))


def primitive(name):
    total_p = jex.Primitive(name)
    total_p.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
    lower = mlir.lower_fun(lambda x: x / x.sum(), multiple_results=False)
    mlir.register_lowering(total_p, lambda *args: lower(*args))  # as opaque as a custom kernel
    return total_p


def test_a_users_primitive_is_unsupported_until_it_has_a_rule():
    share_p = primitive("neg")  # a name that JAX uses too

    def share(x):
        return share_p.bind(x + 1)

    with pytest.raises(sb.UnsupportedError, match=r"neg at .*share_p.bind.*register_rule"):
        masked(share)(normal(11))
    sb.register_rule(share_p)(lambda step, x: step.bind(x.filled(0)))
    sb.check(masked(share), [(np.abs(normal(n)),) for n in (9, 16)])


def test_check_catches_a_rule_that_only_zero_padding_hides():
    share_p = primitive("share")
    sb.register_rule(share_p)(lambda step, x: step.bind(x.array))
    f = masked(lambda x: share_p.bind(x))
    with pytest.raises(AssertionError, match=r"call 1, with sizes {'n': 11} and NaN padding"):
        sb.check(f, [(np.ones(16, np.float32),), (np.ones(11, np.float32),)])
    assert f.stats().calls == f.stats().compiles == 0
    with pytest.raises(TypeError, match="tuple of arguments"):
        sb.check(f, [normal(3)])
