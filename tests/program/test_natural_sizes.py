"""Sizes that depend on data, as people write them. Eager JAX is the reference."""

import inspect
import math
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, metric, normal
from jax import lax
from jax.experimental import io_callback
from jax.numpy import nonzero
from masking.numpy_primitives import eagerly

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._jax import hooks, patches
from shapebuckets._program.data import natural

KEY = jax.random.key(0)


def eager(function, *args):
    return jax.tree.map(jnp.asarray, function(*map(jnp.asarray, args)))


def quickly_eager(function, *args):
    with eagerly():
        return eager(function, *args)


def with_positives(n, count):
    signs = np.where(np.random.default_rng(n).permutation(n) < count, 1, -1)
    return (signs * (abs(normal(n)) + 0.1)).astype(np.float32)


def count(x):
    return (x > 0).sum()


def grid(x):
    return x[:, None] * x[None, :3] + x[:, None]


def labels(x):
    return jnp.cumsum(x > 0)


def brownian(x):
    steps = count(x)
    times = jnp.linspace(0, 1, steps + 1)
    return jnp.sqrt(jnp.diff(times)) * jax.random.normal(KEY, (steps,))


# One executable serves every count, 0 and 1 too.
ONE_PROGRAM = {
    "mask": lambda x: (x[x > 0], x[x > 0].sum(), (x[x > 0] ** 2).mean()),
    "mask of rows and of columns": lambda x: (grid(x)[x > 0], grid(x).T[..., x > 0, None]),
    "mask of two axes": lambda x: jnp.outer(x, abs(x))[jnp.outer(x, abs(x)) > 0],
    "mask beside an index": lambda x: grid(x)[x > 0, 1],
    "set by mask": lambda x: (x.at[x > 0].set(0), grid(x).at[x > 0, 1:].add(2.0)),
    "update with selected values": lambda x: x.at[mask := x > 0].mul(x[mask]),
    "slices": lambda x: (x[: count(x)], x[count(x) :], x[-count(x) :], x[2 : count(x)]),
    "huge bound": lambda x: x[count(x) : 10**12],
    "strided slices": lambda x: (x[count(x) :: 3], x[count(x) :: -2], x[: count(x) - 9 : -1]),
    "slices of two axes": lambda x: grid(x)[count(x) :, None, : count(x) - 1],
    "set a slice": lambda x: (x.at[: count(x)].set(1), grid(x).at[count(x) :: 2, 0].add(5)),
    "nonzero": lambda x: (nonzero(grid(x) > 0), jnp.where(x > 0), (x > 0).nonzero()),
    "flatnonzero": lambda x: jnp.flatnonzero(jnp.maximum(x, 0)),
    "nonzero of a selection": lambda x: jnp.where(x[x > 0] > 0.5),
    "one mask, three ways": lambda x: x[m := x > 0] + jnp.compress(m, x) + nonzero(m)[0],
    "compress": lambda x: (jnp.compress(x > 0, grid(x), 0), jnp.extract(x > 0, x)),
    "short condition": lambda x: jnp.compress(x[:5] > 0, x),
    "lax.slice": lambda x: lax.slice(grid(x), (0, 1), (count(x), 3)),
    "top_k": lambda x: lax.top_k(x, count(x)),
    "max": lambda x: jnp.arange(sb.as_size(count(x), max=16)),
    "gradient": lambda x: jax.grad(lambda v: jnp.log(v[v > 0]).sum() + v[: count(v)].sum())(x),
    "in a loop": lambda x: (
        lax.map(lambda least: x[x > least].sum(), jnp.array([0.0, 1.0]))
        if isinstance(x, jax.core.Tracer)
        else jnp.array([x[x > 0].sum(), x[x > 1].sum()])
    ),
    "share": lambda x: x[x > 0].size / x.size,
}
FEW_PROGRAMS = {
    "argwhere": lambda x: jnp.argwhere(grid(x) * (x > 0)[:, None]),
    "unique": lambda x: jnp.unique(labels(x) // 2, True, True, True),
    "unique rows": lambda x: jnp.unique(jnp.sign(grid(x)), axis=0, return_counts=True),
    "repeat": lambda x: (jnp.repeat(x, (x > 0) * 2), jnp.repeat(grid(x), count(x), axis=1)),
    "bincount": lambda x: (jnp.bincount(labels(x)), jnp.bincount(labels(x), x, minlength=3)),
    "segment_sum": lambda x: jax.ops.segment_sum(x, labels(x)),
    "arange": lambda x: (jnp.arange(count(x)), jnp.arange(count(x), 2, -2, float)),
    "arange of floats": lambda x: jnp.arange(0, count(x) / 2, 0.75),
    "zeros": lambda x: (jnp.zeros(count(x)), jnp.full((2, count(x)), 1.0), jnp.eye(count(x))),
    "linspace": lambda x: jnp.linspace(0, x[0], count(x)),
    "draws": lambda x: (jax.random.uniform(KEY, (2, count(x))), jax.random.split(KEY, count(x))),
    "sizes that are equal": lambda x: x[x > 0] * (x + 1)[x > 0] + jnp.arange(count(x)),
    "sizes that are related": brownian,
    "mask of a selection": lambda x: (kept := x[x > 0])[kept > 0.5],
    "python branch": lambda x: kept[0] if (kept := x[x > 0]).size else x[0],
    "jitted helper": lambda x: (POSITIVE(x), POSITIVE(-x), POSITIVE(x * x)),
    "outer size in a loop": lambda x: (lambda k: lax.map(lambda v: v + jnp.arange(k), x))(count(x)),
    "outer mask under vmap": lambda x: (lambda m: jax.vmap(lambda v: v[m])(grid(x).T))(x > 0),
    "with len": lambda x: x[x > 0] / len(x),
    "choice": lambda x: jax.random.choice(KEY, x, (count(x),)),
}
POSITIVE = jax.jit(lambda x: x[x > 0])


@pytest.mark.parametrize("name", ONE_PROGRAM)
def test_one_executable_serves_every_count(name):
    f = masked(ONE_PROGRAM[name])
    for x in (with_positives(12, 6), with_positives(9, 0), with_positives(9, 1)):
        assert_same(f(x), quickly_eager(ONE_PROGRAM[name], x))
    for n in range(9, 17):
        f(with_positives(n, n)), f(with_positives(n, 2))
    assert f.stats().compiles == 1


@pytest.mark.parametrize("name", FEW_PROGRAMS)
def test_new_counts_in_a_bucket_compile_nothing(name):
    f = masked(FEW_PROGRAMS[name])
    for x in (with_positives(14, positives) for positives in (0, 1, 12)):
        assert_same(f(x), quickly_eager(FEW_PROGRAMS[name], x))
    before = f.stats().compiles
    for n, positives in ((13, 9), (16, 11), (12, 10)):
        f(with_positives(n, positives))
    assert f.stats().compiles == before


@pytest.mark.parametrize("name", ["bincount", "mask of a selection"])
def test_check_passes(name):
    sb.check(masked(FEW_PROGRAMS[name]), [(with_positives(14, 7),)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.union1d(labels(x), jnp.arange(2)),
        lambda x: jnp.setdiff1d(labels(x), jnp.arange(2)),
        lambda x: jnp.bincount(np.array([1, 3]), minlength=count(x)),
        lambda x: jnp.compress(jnp.append(x, -abs(x)) > 0, x),
        lambda x: jax.random.choice(KEY, x, (2, count(x) // 2), replace=False, p=abs(x)),
        lambda x: jnp.repeat(x, 2, total_repeat_length=count(x)),
        lambda x: jnp.repeat(x[x > 0], 1 + (x[x > 0] > 1)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_spellings(function):
    x = with_positives(14, 12)
    assert_same(masked(function)(x), quickly_eager(function, x))


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: jnp.unique(x)])
def test_an_empty_argument(function):
    x = np.zeros(0, np.float32)
    assert_same(masked(function)(x), eager(function, x))


@pytest.mark.parametrize(
    ("length", "counts"), [(lambda x: x.shape[0], (8, 2)), (len, (8,))], ids=["shape", "len"]
)
def test_a_fit_to_the_selected_rows(length, counts):
    def fit(x):
        kept = x[x > 0]
        return jnp.linalg.lstsq(jnp.vander(kept, 3), kept / length(x))[0]

    f = masked(fit)
    for x in (with_positives(12, k) for k in counts):
        assert_same(f(x), quickly_eager(fit, x), tolerance=1e-4)


def test_the_ceiling_of_top_k_is_the_axis_that_it_searches():
    def best_rows(x):
        return lax.top_k(grid(x), k=count(x), axis=0)

    f = masked(best_rows)
    for x in (with_positives(14, 12), with_positives(9, 0)):
        assert_same(f(x), eager(best_rows, x))
    assert f.stats().compiles == 1


def test_a_float_range_has_as_many_steps_as_in_eager_jax():
    f = masked(lambda stop: jnp.arange(0, stop, 0.3), {})
    stops = np.arange(17, 33, dtype=np.float32) * np.float32(0.3)
    assert [f(stop).size for stop in stops] == np.ceil(stops / np.float32(0.3)).tolist()


def counting(k):
    return jnp.arange(k) * 2


def test_a_size_with_no_ceiling_moves_up_at_once_and_down_after_a_while():
    f = masked(counting, {}, returns="padded")
    assert [f(k).capacity for k in (5, 3000, 9)] == [(8,), (4096,), (4096,)]
    np.testing.assert_array_equal(f(3000), counting(3000))
    assert [f(100).capacity for _ in range(10)][-1] == (128,)
    assert (f.stats().compiles, f.stats().calls) == (3, 14)


def test_a_size_far_below_its_ceiling_costs_what_it_holds():
    def close_pairs(x):
        return jnp.argwhere(abs(x[:, None] - x) < 0.5)

    f, x = masked(close_pairs, returns="padded"), np.arange(100.0)
    assert [f(x).capacity[0] for _ in range(10)][::9] == [128 * 128, 128]
    np.testing.assert_array_equal(f(x * 0), close_pairs(jnp.zeros(100)))


def test_bad_sizes_are_errors():
    zeros = masked(lambda k: jnp.zeros(k), {}, buckets=sb.PowersOfTwo(max=64))
    with pytest.raises(TypeError, match="negative"):
        zeros(-1)
    with pytest.raises(sb.SizeError, match="is 65, past the last bucket, 64"):
        zeros(65)
    for huge in (lambda k: jnp.zeros(k), lambda k: jnp.bincount(k[None])):
        with pytest.raises(sb.SizeError, match="the limit"):
            masked(huge, {})(np.int32(2**31 - 1))
    with pytest.raises(sb.SizeError, match="got 7, past its max of 6"):
        masked(lambda k: jnp.ones(sb.as_size(k, max=6)), {})(7)
    with pytest.raises(ValueError, match="top_k"):
        masked(lambda x, k: lax.top_k(x, k))(normal(5), 6)
    with pytest.raises(ValueError, match="nonnegative"):
        masked(lambda x, k: lax.top_k(x, k))(normal(5), -1)
    with pytest.raises(ValueError, match="out of bounds"):
        masked(lambda x: jnp.compress(x < 9, x[1:]))(normal(5))
    with pytest.raises(ValueError, match="zero-size"):
        masked(lambda x: x[x > 9].max())(normal(5))
    with pytest.raises(IndexError, match="did not match"):
        masked(lambda x: x[x[1:] > 0])(normal(5))
    with pytest.raises(TypeError, match="one integer"):
        sb.as_size(1.5)
    assert (zeros(64).shape, masked(counting, {})(-3).shape) == ((64,), (0,))
    assert (sb.as_size(jnp.int32(3)), type(sb.as_size(np.int8(3)))) == (3, int)


def test_a_donated_argument_survives_the_first_try():
    f = masked(lambda x, k: (x + 1, jnp.arange(k)), donate_argnames="x")
    x = jnp.ones(8)
    assert_same(f(x, 100), (jnp.ones(8) + 1, jnp.arange(100)))
    assert x.is_deleted()


def test_no_callback_runs_twice():
    seen = []

    def function(k):
        io_callback(lambda value: seen.append(int(value)), None, k, ordered=True)
        steps = jnp.linspace(0, 1, k)
        io_callback(lambda values: seen.append(values.shape), None, steps, ordered=True)
        return steps

    f = masked(function, {})
    assert [f(k).size for k in (100, 1, 500)] == [100, 1, 500]
    jax.effects_barrier()
    assert seen == [100, (100,), 1, (1,), 500, (500,)]


def test_a_size_that_comes_from_a_callback_falls_back():
    seen = []

    def function(k):
        return jnp.arange(io_callback(lambda v: seen.append(int(v)) or v, k, k))

    with pytest.warns(sb.FallbackWarning, match="from a callback"):
        assert (sb.bucketed({})(function)(np.int32(20)).size, seen) == (20, [20])


def test_a_size_with_no_ceiling_in_a_loop():
    f = masked(lambda counts: lax.map(lambda k: jnp.arange(k).sum(), counts), {})
    assert f(np.array([3, 50, 0])).tolist() == [3, 1225, 0]
    capped = masked(lambda ks: lax.map(lambda k: jnp.ones(sb.as_size(k, 4)).sum(), ks), {})
    with pytest.raises(sb.SizeError, match="got 5"):
        capped(np.array([1, 5, 2]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.vmap(lambda row: row[row > 0].sum())(grid(x)), "under vmap.*f.map"),
        (lambda x: lax.map(lambda row: row[row > 0], grid(x)), "leaves the body.*jnp.where"),
        (lambda x: lax.fori_loop(0, 2, lambda _, v: v[v > 0], x), "leaves the body"),
        (lambda x: jnp.tile(x, count(x)), "sb.as_size"),
        (lambda x: x[:: count(x)], "sb.as_size"),
        (lambda x: np.arange(5)[x > 0], r"jnp.asarray\(table\)"),
    ],
)
def test_where_it_cannot_work_the_error_names_the_way_out(function, message):
    with pytest.raises((TypeError, IndexError), match=f"(?s){message}"):
        sb.bucketed({"x": "n"})(function)(normal(5))


def test_a_scan_whose_length_is_data_runs_as_eager_jax_does():
    def numbered(x):
        return lax.scan(lambda i, _: (i + 1, i), 0, length=count(x))[1]

    x = with_positives(9, 4)
    with pytest.warns(sb.FallbackWarning, match="concrete size"):
        assert sb.bucketed({"x": "n"})(numbered)(x).tolist() == [0, 1, 2, 3]


def test_len_of_a_selection_falls_back_with_its_rewrite():
    with pytest.warns(sb.FallbackWarning, match=r"x.shape\[0\]"):
        assert sb.bucketed({"x": "n"})(lambda x: len(x[x > 0]))(with_positives(9, 4)) == 4


def test_map_batches_examples_with_different_counts():
    def function(x):
        return x[x > 0], jnp.repeat(x, 3 * (x > 0))

    xs = [with_positives(n, k) for n, k in ((9, 2), (12, 12), (16, 5), (10, 3))]
    f = masked(function)
    assert_same(f.map(sb.each(xs)), [eager(function, x) for x in xs])
    xs[1] = with_positives(12, 0)
    assert_same(f.map(sb.each(xs)), [eager(function, x) for x in xs])


def test_after_warm_up_no_count_compiles(compiles):
    def function(x):
        return jnp.linspace(0, 1, count(x)), x[x < 0]

    f = masked(function, on_miss="raise", buckets=[8, 16], name="warm data")
    f.warmup(sb.each([with_positives(5, 2)]), max_sizes={"n": 16}, max_batch=2)
    compiles.clear()
    calls = [with_positives(n, k) for n, k in ((16, 16), (9, 0), (3, 1), (12, 5))]
    results = [*map(f, calls)], f.map(sb.each(calls), max_batch=2)
    assert compiles == []
    assert_same(results, ([eager(function, x) for x in calls],) * 2)
    assert metric("fallbacks_total", function="warm data") is None


def test_an_overflow_that_may_not_compile_leaves_the_rest_working():
    f = masked(counting, {}, on_miss="raise")
    f.warmup(20, max_sizes={})
    with pytest.raises(sb.CompileForbiddenError):
        f(33)
    assert [f(k).size for k in (32, 3)] == [32, 3]


def test_a_grad_outside():
    def loss(x):
        return jnp.log(x[x > 0]).sum()

    assert_same(jax.grad(masked(loss))(normal(11)), jax.grad(loss)(jnp.asarray(normal(11))))


def test_a_program_that_catches_jaxs_refusal_is_as_under_jit():
    def function(x):
        try:
            return x[x > 0].sum()
        except IndexError:
            return x.sum()

    assert_same(masked(function)(normal(11)), jax.jit(function)(normal(11)))


def test_the_hooks_act_on_one_thread_and_are_gone_afterwards():
    public = [jnp.nonzero, jnp.compress, jnp.repeat, jnp.bincount, jnp.arange, jnp.zeros]
    public += [jax.random.split, jax.random.choice, lax.top_k, lax.slice, math.prod]

    def looks():
        found = [getattr(sys.modules[f.__module__], f.__name__) for f in public]
        helpers = map(pkgutil.resolve_name, natural.HOOKS.hooks)
        codes = [getattr(f, "__code__", None) for f in public]
        return found, codes, [*map(inspect.signature, [*public, *helpers])]

    def elsewhere():
        with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
            jax.make_jaxpr(lambda x: x[x > 0])(normal(3))
        assert looks() == before
        assert jax.jit(lax.top_k, static_argnames="k")(jnp.arange(2, 9, 3), 2)[0].tolist() == [8, 5]
        return jax.make_jaxpr(lambda x: x[1:])(normal(3)).eqns[0]

    def function(x):
        kept = POSITIVE(x)
        with ThreadPoolExecutor() as pool:
            equations.append(pool.submit(elsewhere).result())
        return kept

    before, equations = looks(), []
    helpers = [*map(pkgutil.resolve_name, natural.HOOKS.hooks)]
    masked(function, {})(normal(3))
    assert {_jax.equation_frames(each)[0][0] for each in equations} == {__file__}
    assert [*map(pkgutil.resolve_name, natural.HOOKS.hooks)] == helpers
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        POSITIVE(normal(3))


def test_every_patch_is_documented():
    paths = [name.partition(":")[2] for name in [*natural.HOOKS.hooks, *patches.FOR_SYMBOLS]]
    assert [path for path in paths if f"{path}`" not in _jax.__doc__] == []


def test_a_variable_that_jax_has_renamed_gets_the_error_that_names_the_versions():
    with pytest.raises(ImportError, match=r"needs the variable gone of .* works with JAX 0\.10"):
        hooks.Caller()["gone"]


def test_the_users_own_function_is_not_taken_for_jaxs():
    def top_k(x, k):
        return x[x > 0] if k < 0 else x

    with pytest.raises(sb.UnsupportedError, match="if k < 0"):
        masked(lambda x: top_k(x[x > 0], count(x)))(normal(5))


def test_a_total_that_equals_a_length_is_bucketed_in_every_bucket():
    def sums(values, counts):
        groups = jnp.repeat(jnp.arange(counts.shape[0]), counts)
        return jax.ops.segment_sum(values, groups, counts.shape[0])

    f = masked(sums, {"values": "n", "counts": "g"})
    for counts in (10, 9, 11), (8, 9), (2, 2), (30, 1, 20), (12, 13, 1, 3), (3,):
        assert f(np.ones(sum(counts), np.float32), np.int32(counts)).tolist() == [*counts]
