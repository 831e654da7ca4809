import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb


def positives(x):
    kept = sb.compress(x > 0, x)
    return kept, kept.sum() / (kept.shape[0] + 1), jnp.sort(kept)[::-1]


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
def test_compress_is_boolean_indexing():
    f = sb.bucketed({"x": "n"})(positives)
    for x in (normal(12), normal(16), -np.ones(9), np.ones(16), np.array([1.0, -1.0]), normal(0)):
        kept = x[x > 0].astype(np.float32)
        expected = kept, kept.sum() / (len(kept) + 1), np.sort(kept)[::-1]
        assert_same(f(x), tuple(map(jnp.asarray, expected)))


def test_a_size_that_outgrows_its_capacity_makes_the_call_run_again():
    f = masked(lambda k: jnp.ones(sb.as_size(k)).sum(), {})
    assert [float(f(np.int32(k))) for k in (3, 9, 100, 5)] == [3, 9, 100, 5]


def test_one_executable_serves_every_count(compiles):
    f = masked(lambda x: sb.compress(x > 0, x).mean(), returns="numpy")
    for count in range(13):
        x = np.where(np.arange(12) < count, np.arange(1.0, 13), -1)
        np.testing.assert_allclose(f(x), (count + 1) / 2 if count else np.nan, rtol=1e-6)
    assert len(compiles) == 1


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_prefix_is_slicing(axis):
    f = masked(lambda x, k: sb.prefix(x, k, axis).cumsum(axis), {"x": "n, _"})
    x = normal(11, 4)
    for k in (-20, -2, 0, 1, 3, 11, 14, 99):
        cut = x[:k] if axis == 0 else x[:, :k]
        assert_same(f(x, k), jnp.asarray(cut.cumsum(axis)))
    assert f.stats().compiles == 1


def test_they_work_on_a_fixed_shape_and_stay_on_the_device():
    f = masked(lambda x, k: sb.prefix(x, k) + 1, {}, returns="padded")
    result = f(np.arange(6.0), 4)
    assert (result.shape, result.capacity) == ((4,), (6,))
    assert masked(lambda x: x.mean())(result) == 2.5


def test_they_work_on_concrete_arrays():
    x = normal(4, 3)
    np.testing.assert_array_equal(sb.prefix(x, jnp.int32(2)), x[:2])
    np.testing.assert_array_equal(sb.compress(np.array([True, False, True]), x, 1), x[:, ::2])


def test_they_work_in_a_template():
    def shares(x):
        kept = sb.compress(x > 0, x)
        return kept / len(x), jnp.zeros(len(x) - kept.shape[0])

    f = masked(shares)
    for n in (11, 14, 16):
        assert_same(f(normal(n)), shares(jnp.asarray(normal(n))))
    assert f.stats().compiles == 1


def test_they_work_in_a_fallback():
    f = sb.bucketed({"x": "n"})(lambda x: sb.compress(x > 0, x) / sum(x))
    with pytest.warns(sb.FallbackWarning, match="iteration"):
        result = f(normal(11))
    np.testing.assert_allclose(result, normal(11)[normal(11) > 0] / normal(11).sum(), rtol=1e-5)


def test_rows_that_are_left_out_stay_out_of_the_gradient():
    f = masked(lambda x: jax.grad(lambda v: jnp.log(sb.compress(v > 0, v)).sum())(x))
    np.testing.assert_array_equal(f(np.array([2.0, 0.0, -1.0, 4.0])), [0.5, 0, 0, 0.25])


def test_python_that_branches_on_a_data_size_is_right():
    def first_or_zero(x):
        kept = sb.compress(x > 0, x)
        return kept[0] if kept.shape[0] else jnp.float32(0)

    f = sb.bucketed({"x": "n"})(first_or_zero)
    assert f(np.array([-1.0, 3.0])) == 3
    assert (f(np.array([-1.0, -3.0])), f.stats().fallbacks) == (0, 0)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="outermost"):
        jax.jit(sb.prefix)(normal(4), 2)
    with pytest.raises(TypeError, match="one integer"):
        sb.prefix(normal(4), 1.5)
    with pytest.raises(TypeError, match=r"mask must be bool\[4\]"):
        sb.compress(np.ones(3, bool), normal(4))


def test_a_tiny_first_call_does_not_spoil_the_rest():
    f = masked(lambda x: sb.compress(x > 0, x)[1:])
    assert [f(np.ones(n)).size for n in (1, 8, 50)] == [0, 7, 49]
