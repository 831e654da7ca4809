"""Each warning's fix, followed: the warning stays away, and so do its compiles."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shapebuckets as sb

EARLY, LATE = range(33, 51), range(51, 56)  # all in one bucket
CASES = []


def warned(fix):
    return lambda case: CASES.append(pytest.param(case, fix, id=case.__name__))


def row(n):
    return np.arange(n, dtype="f4")


def scaled(x, k):
    return x.sum() * jnp.asarray(k).sum()


def calling(dims, second, **options):
    f = sb.bucketed(dims, **options)(scaled)
    return lambda n: f(row(3), second(n))


@warned("name the axis of k that varies in `dims`")
def an_axis():
    return calling({"x": "n"}, row), calling({"x": "n", "k": "m"}, row)


@warned("make k an ordinary argument")
def a_static_float():
    return calling({"x": "n"}, float, static_argnames="k"), calling({"x": "n"}, float)


@warned("`f.map(sb.each(arrays))`")
def a_list():
    whole = sb.bucketed({"xs": "n"})(lambda xs: [x.sum() for x in xs])
    one = sb.bucketed({"x": "n"})(lambda x: x.sum())
    return lambda n: whole([row(3)] * n), lambda n: one.map(sb.each([row(3)] * n))


@warned("pass arrays, and build the rest inside the function")
def a_tree_that_stores_a_size():
    whole = sb.bucketed({"x": "n"})(lambda x, k: x.sum() * sum(k.values()))
    return lambda n: whole(row(3), {n: 2.0}), calling({"x": "n"}, lambda _: 2.0)


@warned("raise Cache(maxsize=...)")
def a_small_cache():
    def with_room(maxsize):
        f = sb.bucketed({"x": "n"}, cache=sb.Cache(maxsize))(lambda x: x.sum())
        return lambda n: f(row(8 << n % 2))

    return with_room(1), with_room(2)


@warned("cannot be bucketed, because of iteration")
def a_loop():
    functions = map(
        sb.bucketed({"x": "n"}),
        (lambda x: sum(1.0 for _ in x), lambda x: jax.vmap(jnp.ones_like)(x).sum()),
    )
    return [lambda n, f=f: f(row(n)) for f in functions]


@warned("compute that value with NumPy")
def a_value_that_is_computed_in_the_trace():
    def weighted(library, x):
        with jax.ensure_compile_time_eval():
            weights = library.arange(len(x), dtype="f4")
        return (x * weights).sum()

    functions = (functools.partial(weighted, library) for library in (jnp, np))
    return [lambda n, f=f: f(row(n)) for f in map(sb.bucketed({"x": "n"}), functions)]


@pytest.mark.parametrize(("case", "fix"), CASES)
def test_following_it_ends_the_compiles(case, fix, compiles):
    before, after = case()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = {}
        for n in EARLY:
            if not any(fix in str(each.message) for each in caught):
                expected[n] = before(n)
    assert any(fix in str(each.message) for each in caught), [each.message for each in caught]

    with warnings.catch_warnings(action="error"):
        results = {n: after(n) for n in EARLY}
        compiles.clear()
        [after(n) for n in LATE]
    assert compiles == []
    for n, wanted in expected.items():
        np.testing.assert_allclose(results[n], wanted)


def test_finer_buckets_end_the_warning_about_memory():
    def padding(**options):
        f = sb.bucketed({"x": "a, b, c, d"}, **options)(lambda x: x[0, 0, 0, 0])
        f(np.ones((33, 33, 33, 9), "f4"))
        return f.stats().waste

    with pytest.warns(sb.PaddingWarning, match=r"sb.PowersOfTwo\(min=1, steps=4\)"):
        before = padding()
    with warnings.catch_warnings(action="error"):
        assert padding(buckets=sb.PowersOfTwo(min=1, steps=4)) < 0.5 < 0.9 < before
