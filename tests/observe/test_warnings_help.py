"""Each warning's fix, followed: the warning stays away, and so do its compiles."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import shapebuckets as sb
from shapebuckets._program.data.datasize import NeedsData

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


def bucketed(*functions, make=row):
    return [lambda n, f=f: f(make(n)) for f in map(sb.bucketed({"x": "n"}), functions)]


@warned("drop `partitioned=True`")
def a_callback_for_each_shard():
    return bucketed(
        lambda x: jax.debug.callback(len, x, partitioned=True) or x.sum(),
        lambda x: jax.debug.callback(len, x) or x.sum(),
    )


@warned("has no zero to pad with; convert it to a wider type")
def a_dtype_with_no_zero():
    return bucketed(
        lambda x: jnp.dot(x, x, preferred_element_type="f4"),
        lambda x: jnp.dot(x.astype("f4"), x.astype("f4")),
        make=lambda n: np.full(n, 2, jnp.float8_e8m0fnu),
    )


@warned("make the callback outside the function")
def a_size_from_a_callback():
    def counts(x):
        return np.asarray(x, "i4") % 2

    def inside(x):
        return jnp.repeat(x, io_callback(counts, jax.ShapeDtypeStruct(x.shape, "i4"), x)).sum()

    outside = sb.bucketed({"x": "n", "k": "n"})(lambda x, k: jnp.repeat(x, k).sum())
    return *bucketed(inside, make=lambda n: row(n) // 40), lambda n: outside(
        x := row(n) // 40, counts(x)
    )


@warned("put `sb.bucketed` in its place")
def an_outer_jit():
    inner = sb.bucketed({"x": "n"})(lambda x: x.sum())
    outer = jax.jit(lambda x: 2 * inner(x))
    return lambda n: outer(row(n)), *bucketed(lambda x: 2 * inner(x))


def closing_over(w, x):
    return sb.bucketed({"x": "n"})(lambda x: (w * x).sum())(x)


@warned("pass the traced value as an argument")
def a_tracer_that_is_passed_instead():
    passed = sb.bucketed({"x": "n"})(lambda w, x: (w * x).sum())
    return [lambda n, f=f: jax.grad(f)(2.0, row(n)) for f in (closing_over, passed)]


@warned("as an argument, or bucket the transformed function")
def a_tracer_under_a_gradient_that_is_bucketed():
    gradient = sb.bucketed({"x": "n"})(jax.grad(lambda w, x: (w * x).sum()))
    return [lambda n, f=f: f(2.0, row(n)) for f in (jax.grad(closing_over), gradient)]


@warned("`jax.Ref`; pass an array and return the new one")
def a_ref_under_a_gradient():
    @sb.bucketed({"x": "n"})
    def in_place(w, x, calls):
        calls[...] += 1
        return (w * x).sum()

    @sb.bucketed({"x": "n"})
    def returning(w, x, calls):
        return (w * x).sum(), calls + 1

    def before(n):
        calls = jax.new_ref(0.0)
        return jax.grad(lambda w: in_place(w, row(n), calls))(2.0), calls[...]

    return before, lambda n: jax.grad(returning, has_aux=True)(2.0, row(n), 0.0)


def on_two_devices(body):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(body, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


@warned("move the `while` out of the `shard_map`")
def a_while_on_each_device():
    def determinant(x):
        return x / jnp.linalg.det(jnp.diag(1 + 0 * x))

    def halved(x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]

    return bucketed(
        lambda x: on_two_devices(lambda x: halved(determinant(x)))(x).sum(),
        lambda x: halved(on_two_devices(determinant)(x)).sum(),
        make=lambda n: row(2 * n),
    )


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


def test_a_selection_on_each_device_becomes_a_where(compiles):
    def summing(select):
        on_each = on_two_devices(lambda v: select(v).sum()[None])
        return sb.bucketed({"x": "n"}, on_unsupported="raise")(lambda x: on_each(x))

    before, after = summing(lambda v: v[v > 9]), summing(lambda v: jnp.where(v > 9, v, 0))
    with pytest.raises(sb.UnsupportedError, match=r"keep the full shape, and use `jnp\.where`"):
        before(row(34))
    after(row(34))
    compiles.clear()
    np.testing.assert_array_equal(after(row(40)), [sum(range(10, 20)), sum(range(20, 40))])
    assert compiles == []


def test_a_branch_on_a_data_size_in_a_loop_becomes_a_where():
    def steps(choose, **options):
        def total(x):
            return lax.fori_loop(0, 2, lambda i, c: c + choose(sb.compress(x < 4 * i, x).size), 0)

        return sb.bucketed({"x": "n"}, **options)(total)(row(9))

    def branch(size):
        return 1 if size > 2 else 5

    with pytest.raises(NeedsData, match='`on_unsupported="raise"`'):  # no eager run can serve it
        steps(branch)
    with pytest.raises(sb.UnsupportedError, match=r"data-dependent size.*`jnp\.asarray\(n\) > 2`"):
        steps(branch, on_unsupported="raise")
    assert steps(lambda size: jnp.where(jnp.asarray(size) > 2, 1, 5), on_unsupported="raise") == 6


def test_the_mode_buckets_an_outer_jit(compiles):
    inner = sb.bucketed({"x": "n"})(lambda x: x.sum())
    before, after = (jax.jit(lambda x: 2 * inner(x)) for _ in range(2))
    with pytest.warns(sb.FallbackWarning, match="run the program with `python -m shapebuckets`"):
        expected = [before(row(n)).item() for n in EARLY[:5]]
    with sb.install(), warnings.catch_warnings(action="error"):
        assert [after(row(n)).item() for n in EARLY[:5]] == expected
        compiles.clear()
        [after(row(n)) for n in LATE]
    assert compiles == []


def test_an_update_that_is_returned_is_not_lost():
    def count(totals, x):
        totals["seen"] += x.sum()

    totals = {"seen": 0.0}
    with pytest.warns(sb.LostUpdateWarning, match="return the new value"):
        sb.bucketed({"x": "n"})(count)(totals, row(5))
    assert totals == {"seen": 0}
    with warnings.catch_warnings(action="error"):
        totals = sb.bucketed({"x": "n"})(lambda t, x: count(t, x) or t)(totals, row(5))
    assert totals == {"seen": 10}


def test_a_modules_update_is_kept_by_the_decorator_for_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it may lag the newest JAX
    for_nnx = pytest.importorskip("shapebuckets.nnx").bucketed

    def mean_after(decorator):
        norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        decorator({"x": "n, _"})(lambda norm, x: norm(x))(norm, row(5)[:, None])
        return norm.mean[0]

    with pytest.warns(sb.LostUpdateWarning, match="decorate it with `shapebuckets.nnx.bucketed`"):
        assert mean_after(sb.bucketed) == 0
    with warnings.catch_warnings(action="error"):
        assert mean_after(for_nnx) == 1


def test_finer_buckets_end_the_warning_about_memory():
    def padding(**options):
        f = sb.bucketed({"x": "a, b, c, d"}, **options)(lambda x: x[0, 0, 0, 0])
        f(np.ones((33, 33, 33, 9), "f4"))
        return f.stats().waste

    with pytest.warns(sb.PaddingWarning, match=r"sb.PowersOfTwo\(min=1, steps=4\)"):
        before = padding()
    with warnings.catch_warnings(action="error"):
        assert padding(buckets=sb.PowersOfTwo(min=1, steps=4)) < 0.5 < 0.9 < before
