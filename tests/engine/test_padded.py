import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, route_of

import shapebuckets as sb


def attend(cache, new):
    cache = jnp.concatenate([cache, new])
    return cache, jax.nn.softmax(cache @ new[-1]) @ cache


def growing(function=attend):
    return masked(function, {"cache": "n, _"}, returns="padded", donate_argnames="cache")


def padding_of(padded):
    whole = np.array(padded._buffer)
    whole[tuple(map(slice, padded.shape))] = 0
    return whole


def test_it_is_a_leaf_with_its_true_shape(compiles):
    x = normal(5, 3)
    p = sb.Padded(x, "n, _")
    assert (p.shape, p.capacity, p.dtype, p.ndim, len(p)) == ((5, 3), (8, 3), np.float32, 2, 5)
    assert jax.tree.leaves({"cache": p}) == [p]
    np.testing.assert_array_equal(np.asarray(p), x)
    assert isinstance(p.unpad(), jax.Array)
    np.testing.assert_array_equal(p.unpad(), x)
    assert compiles == []


@pytest.mark.parametrize("n", [5, 8])
@pytest.mark.parametrize(
    "make", [lambda n: jnp.full(n, 2.0), lambda n: jax.random.split(jax.random.key(0), n)]
)
def test_it_shares_no_memory_with_its_source_or_its_unpadded_copy(n, make):
    x = make(n)
    first = sb.Padded(x, "n")
    second, copy = sb.Padded(first, "n"), first.unpad()
    masked(lambda x: x[::-1], returns="padded", donate_argnames="x")(first)
    assert_same([x, second.unpad(), copy], [make(n)] * 3)


@pytest.mark.parametrize("step", [1, 3])
def test_a_cache_grows_in_place_and_moves_to_the_next_bucket(step, compiles):
    f, rows = growing(), normal(70, 4)
    cache, addresses = sb.Padded(rows[:0], "n, _"), set()
    for end in range(step, 70, step):
        cache, mixed = f(cache, rows[end - step : end])
        addresses.add((cache.capacity, cache._buffer.unsafe_buffer_pointer()))
        weights = np.exp(rows[:end] @ rows[end - 1])
        np.testing.assert_allclose(mixed, weights @ rows[:end] / weights.sum(), atol=1e-5)
    np.testing.assert_array_equal(np.asarray(cache), rows[:69])
    assert not padding_of(cache).any()
    assert cache.capacity == (128, 4)
    assert f.stats().sizes["n"] == dict.fromkeys(range(0, 69, step), 1)
    assert len(addresses) == len({capacity for capacity, _ in addresses})
    assert len(compiles) == f.stats().compiles <= 6


def test_a_step_does_not_mask_the_whole_cache():
    f, args = growing(), (sb.Padded(normal(40, 4), "n, _"), normal(1, 4))
    source = f._engine.compiler.source(route_of(f, *args))
    equations = jax.make_jaxpr(source.function())(*source.arguments()).eqns
    whole = [e.primitive.name for e in equations if e.outvars[0].aval.shape == (64, 4)]
    assert whole == ["dynamic_update_slice"]


@pytest.mark.parametrize("dims", [{"x": "n", "y": "n"}, {"x": "n"}, {}, None])
def test_a_warm_plan_follows_only_sizes_that_it_is_valid_for(dims):
    def function(x, y):
        return (x if x.shape[0] % 2 else -x) * y.mean()

    f = sb.bucketed(dims)(function)
    for n, m in ((9, 9), (11, 11), (12, 12), (16, 16), (12, 13), (11, 11)):
        for y in (sb.Padded(normal(m), "n"), normal(m)):
            if n != m and dims and "y" in dims:
                with pytest.raises(sb.SizeError):
                    f(sb.Padded(normal(n), "n"), y)
            else:
                expected = jnp.asarray(function(normal(n), normal(m)))
                assert_same(f(sb.Padded(normal(n), "n"), y), expected)


def test_padding_is_zero_whatever_the_function_does():
    f = masked(lambda x: (jnp.log(x) + 1, x.sum()), returns="padded")
    logs, total = f(np.ones(5, np.float32))
    assert (type(logs), isinstance(total, jax.Array)) == (sb.Padded, True)
    assert not padding_of(logs).any()
    assert masked(jnp.sum, {"a": "n"})(logs) == 5


def test_using_a_donated_one_is_a_clear_error():
    f, cache = growing(), sb.Padded(normal(5, 4), "n, _")
    copy = cache.unpad()
    f(cache, normal(1, 4))
    for use in (np.asarray, sb.Padded.unpad, lambda p: f(p, normal(1, 4))):
        with pytest.raises(RuntimeError, match="was donated to an earlier call"):
            use(cache)
    np.testing.assert_array_equal(copy, normal(5, 4))


def test_a_donated_one_lets_go_of_its_array_and_keeps_its_description():
    f, caches = growing(), [sb.Padded(normal(n, 4), "n, _") for n in (5, 6)]
    array = weakref.ref(caches[1]._buffer)
    for cache in caches:
        f(cache, normal(1, 4))
    assert array() is None
    assert repr(caches[1]) == "Padded(shape=(6, 4), capacity=(8, 4), dtype=float32, donated)"


def test_it_enters_a_function_with_other_buckets_or_none():
    p, x = sb.Padded(normal(11), "n"), normal(11)
    for options in ({"buckets": [12]}, {"buckets": [100]}, {"dims": {}}):
        assert_same(masked(lambda x: x - x.mean(), **options)(p), jnp.asarray(x - x.mean()))


def test_a_fallback_takes_and_returns_it():
    f = sb.bucketed({"x": "n"}, returns="padded")(lambda x: x / sum(jnp.ones_like(x)))
    with pytest.warns(sb.FallbackWarning):
        result = f(sb.Padded(normal(5), "n"))
    assert type(result) is sb.Padded
    np.testing.assert_allclose(np.asarray(result), normal(5) / 5, rtol=1e-6)


@pytest.mark.parametrize("returns", ["jax", "numpy", "padded"])
@pytest.mark.parametrize("n", [1, 2, 5, 8, 33])
def test_indices_index_numpy_arrays_and_never_point_into_padding(n, returns):
    def rank(x):
        return jnp.argsort(-x), x.argmax(), jax.lax.top_k(x, 1)[1]

    scores = -np.abs(normal(n))
    scores[n // 2 :] = -np.inf
    table = np.arange(3 * n).reshape(n, 3)
    order, best, top = masked(rank, returns=returns)(scores)
    np.testing.assert_array_equal(table[order], table[np.argsort(-scores, stable=True)])
    np.testing.assert_array_equal(table[best], table[scores.argmax()])
    np.testing.assert_array_equal(table[top], table[[scores.argmax()]])


def test_steps_are_right_whether_or_not_they_grow_as_the_last_did():
    def drop_or_add(cache, count):
        return jnp.concatenate([cache, cache[:2] + cache.mean()])[: cache.shape[0] + count]

    f = masked(drop_or_add, {"cache": "n"}, static_argnames="count", returns="padded")
    plain = [normal(17), normal(24)]
    padded = [sb.Padded(each, "n") for each in plain]
    one_then_the_other = [(0, 1)] * 3 + [(0, 2), (0, 0), (0, -1), (0, 1)] + [(1, 1)] * 3
    for which, count in one_then_the_other + [(0, 1), (1, 1)] * 8:
        plain[which], padded[which] = drop_or_add(plain[which], count), f(padded[which], count)
        assert_same(padded[which].unpad(), plain[which])


def test_the_last_step_does_not_fail_for_the_size_after_it():
    def step(cache):
        huge = 2.0 ** (75 * cache.shape[0])  # it overflows at 14
        return jnp.append(cache, huge * 2.0 ** (-75 * cache.shape[0]))

    f, plain = masked(step, {"cache": "n"}, returns="padded"), normal(9)
    padded = sb.Padded(plain, "n")
    for _ in range(5):
        plain, padded = step(plain), f(padded)
    assert_same(padded.unpad(), plain)
