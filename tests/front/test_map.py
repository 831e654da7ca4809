import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count_rows, masked, normal
from jax import lax

import shapebuckets as sb

LENGTHS = [12, 3, 16, 0, 9, 1, 200, 12, 5]


def pool(w, x, y):
    return {"mean": jax.nn.softmax(x @ w) @ x, "sorted": jnp.sort(y)[1:], "weak": 1.0 * y.size}


@pytest.mark.parametrize("returns", ["jax", "numpy", "padded"])
def test_results_come_in_order_and_equal_the_single_calls(returns):
    f, w = masked(pool, {"x": "n, _", "y": "n"}, returns=returns), normal(3)
    xs, ys = ([normal(n, *rest, seed=i) for i, n in enumerate(LENGTHS)] for rest in ([3], []))
    got = f.map(w, sb.each(xs), y=sb.each(iter(ys)))
    expected = [f(w, x, y) for x, y in zip(xs, ys, strict=True)]
    assert jax.tree.map(type, got) == jax.tree.map(type, expected)
    assert_same(got, expected)


def test_a_long_example_does_not_inflate_the_rest_and_counts_are_bucketed(compiles):
    f = masked(lambda x: x.mean())
    for count in (5, 7, 8):
        results = f.map(sb.each([np.full(200, 2.0), *(np.ones(n) for n in range(1, count + 1))]))
        assert list(map(float, results)) == [2] + [1] * count
    assert len(compiles) == 2
    assert [(row.bucket, row.hits + row.misses) for row in f.stats().buckets] == [
        ("n=8", 20),
        ("n=256", 3),
    ]


def test_spare_slots_hold_a_real_example():
    def doublings(x):  # on zeros this would never end
        return lax.while_loop(lambda v: v.sum() < 100, lambda v: v * 2, x)

    xs = [np.ones(n, np.float32) for n in (2, 3, 5)]
    assert_same(masked(doublings).map(sb.each(xs)), [jax.jit(doublings)(x) for x in xs])


def test_keys_sizes_and_static_values_may_differ_by_example():
    def draw(key, count, scale):
        return jax.random.randint(key, (2, count), 0, 100) * scale

    f = masked(draw, {}, size_argnames="count", static_argnames="scale")
    columns = [jax.random.key(i) for i in range(4)], [3, 7, 5, 2], [1, 1, 2, 2]
    assert_same(f.map(*map(sb.each, columns)), list(map(draw, *columns)))


def test_branches_data_sizes_and_fallbacks_are_per_example():
    xs = [normal(n) for n in (9, 10, 11, 12)]
    for function in (lambda x: x if x.shape[0] % 2 else -x[1:], lambda x: sb.compress(x > 0, x)):
        assert_same(masked(function).map(sb.each(xs)), [function(jnp.asarray(x)) for x in xs])
    with pytest.warns(sb.FallbackWarning):
        lengths = sb.bucketed({"x": "n"})(count_rows).map(sb.each(xs))
    assert lengths == [9, 10, 11, 12]


def test_a_shared_argument_may_vary_and_max_batch_splits():
    f = masked(lambda table, x: (x[:, None] - table).min(1), {"table": "m", "x": "n"})
    xs = [normal(n) for n in range(1, 8)]
    for table in (normal(5), normal(7)):
        assert_same(f.map(table, sb.each(xs), max_batch=3), [f(table, x) for x in xs])


def test_an_inferred_spec():
    f, xs = sb.bucketed(lambda x: x - x.mean()), [normal(n) for n in (3, 3, 4, 5, 6)]
    assert_same(f.map(sb.each(xs)), [jnp.asarray(x - x.mean()) for x in xs])


def test_misuse_is_named():
    f = masked(lambda x, y: x, donate_argnames="y")
    assert f.map(sb.each([]), 0) == []
    with pytest.raises(TypeError, match=r"sb\.each"):
        f.map(normal(3), 0)
    with pytest.raises(ValueError, match="equally long"):
        f.map(sb.each([normal(3)]), sb.each([0, 1]))
    with pytest.raises(ValueError, match="cannot share"):
        f.map(sb.each([normal(3), normal(3)]), 0)


def test_jaxs_debugging_switches_work():
    f, xs = masked(lambda x: (x / x).sum()), sb.each([np.zeros(2), np.ones(3)])
    with jax.disable_jit():
        assert (f.warmup(xs, max_sizes={"n": 8}), f.map(xs)[1]) == (0, 3)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        f.map(xs)
