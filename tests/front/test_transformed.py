"""A bucketed function under `grad`, `jvp`, `vmap` and the rest, against `jit` in its place."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, integers, masked, normal
from jax import lax

import shapebuckets as sb
from shapebuckets import hosting


def loss(w, x):
    """Zeros in the padding would make its derivative NaN."""
    return jnp.mean(jnp.log(x**2) * jnp.tanh(w * x) / x)


def scaled(w, x):
    return jnp.sin(w * x) / x.mean()


W = np.float32(0.7)


def both(f, *args):
    return jax.value_and_grad(f, (0, 1))(*args)


def pull_twice(f, *args):
    out, pull = jax.vjp(f, *args)
    return out, pull(np.ones(out.shape, np.float32)), pull(np.asarray(out))


def linearized(f, *args):
    out, push = jax.linearize(f, *args)
    return out, push(*args)


# These make JAX compile nothing around the call that depends on its size.
QUIET = {
    "value_and_grad": (loss, both),
    "vjp": (scaled, pull_twice),
    "jvp": (scaled, lambda f, *args: jax.jvp(f, args, args)),
    "linearize": (scaled, linearized),
    "vmap": (scaled, lambda f, w, x: jax.vmap(f, (0, None))(normal(3), x)),
    "vmap along 1": (scaled, lambda f, w, x: jax.vmap(f, (None, 1))(w, normal(len(x), 3))),
    "vmap of grad": (loss, lambda f, w, x: jax.vmap(jax.grad(f, 1), (0, None))(normal(3), x)),
    "grad of vmap": (
        loss,
        lambda f, w, x: both(lambda w, x: jax.vmap(f, (0, None))(w, x).sum(), normal(3), x),
    ),
    "grad of grad": (loss, lambda f, *args: both(jax.grad(f), *args)),
    "jvp of grad": (loss, lambda f, *args: jax.jvp(jax.grad(f, 1), args, args)),
    "grad of jvp": (
        loss,
        lambda f, *args: both(lambda w, x: jax.jvp(lambda w: f(w, x), [w], [w])[1], *args),
    ),
    "hessian": (loss, lambda f, *args: jax.hessian(f)(*args)),
}


def manual(function, **options):
    def by_hand(w, x):
        if function is scaled:
            return jnp.sin(w * x) / (jnp.sum(x, where=sb.mask("n")) / sb.size("n"))
        terms = jnp.log(x**2) * jnp.tanh(w * x) / x
        return jnp.sum(terms, where=sb.mask("n")) / sb.size("n")

    return sb.pad_to_bucket({"x": "n"}, "n" if function is scaled else None, 1, **options)(by_hand)


def data(n):
    return normal(n) ** 2 + np.float32(0.5)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [(name, masked) for name in QUIET]
    + [(name, manual) for name in ("vjp", "linearize", "vmap along 1", "jvp of grad")],
)
def test_a_new_size_in_a_warm_bucket_compiles_nothing(compiles, name, wrap):
    function, transform = QUIET[name]
    f = wrap(function)
    transform(f, W, data(9))
    compiles.clear()
    got, _ = [transform(f, W, data(n)) for n in (12, 16)]
    assert compiles == []
    assert_same(got, transform(jax.jit(function), W, data(12)), 1e-4)
    stats = f.stats()
    assert stats.calls >= 3
    assert (stats.fallbacks, [row.bucket for row in stats.buckets]) == (0, ["n=16"])


def test_256_sizes_compile_at_most_16_times_in_the_whole_process(compiles):
    def network(weights, x, y):
        hidden = jnp.tanh(x @ weights[0])
        return jnp.mean((hidden @ weights[1] - y) ** 2), hidden.std()

    f, weights = masked(network, {"x": "n, _", "y": "n"}), [normal(3, 4), normal(4)]
    step = jax.value_and_grad(f, (0, 1), has_aux=True)
    got = {n: step(weights, normal(n, 3), normal(n)) for n in range(1, 257)}
    assert len(compiles) <= 16
    assert (f.stats().calls, f.stats().compiles) == (256, 12)
    for n in (1, 100):
        expected = jax.value_and_grad(jax.jit(network), (0, 1), has_aux=True)
        assert_same(got[n], expected(weights, normal(n, 3), normal(n)), 1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacrev(f, (0, 1)),
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: jax.hessian(lambda w, x: f(w, x).sum(), 1),
        lambda f: lambda w, x: jax.jit(jax.vjp(f, w, x)[1])(x[1:]),
        lambda f: lambda w, x: jax.linear_transpose(jax.linearize(f, w, x)[1], w, x)(x[1:]),
        lambda f: lambda w, x: pull_twice(f, w, x),
    ],
)
def test_a_result_whose_length_is_derived(transform):
    def steps(w, x):
        return jnp.sin(w * (x[1:] - x[:-1]))

    f = masked(steps)
    assert_same(transform(f)(W, data(9)), transform(jax.jit(steps))(W, data(9)), 1e-4)


@pytest.mark.parametrize("name", ["vjp", "vmap", "jvp"])
def test_a_function_that_needs_a_real_int(compiles, name):
    def head(w, x):
        return (jnp.sin(w * x) * np.linspace(0, 1, len(x)))[: int(0.8 * len(x))] / len(x)

    f, transform = masked(head), QUIET[name][1]
    for n in (9, 16, 11, 14):
        transform(f, W, data(n))
    compiles.clear()
    got = transform(f, W, data(13))
    assert compiles == []
    assert_same(got, transform(jax.jit(head), W, data(13)), 1e-4)


def test_a_result_may_be_longer_than_the_last_bucket():
    def twice(w, x):
        return jnp.concatenate([w * x, x**2])

    got = pull_twice(masked(twice, buckets=[8]), W, data(7))
    assert_same(got, pull_twice(jax.jit(twice), W, data(7)))


def test_a_mapped_axis_is_bucketed_once_it_changes(compiles):
    f = masked(loss)
    per_row = jax.vmap(f, (None, 0))
    rows = [normal(b, n) for b, n in [(2, 5), (3, 6), (4, 7), (7, 3)]]
    got = [per_row(W, x) for x in rows]
    assert len(compiles) == 2
    assert_same(got, [jax.vmap(jax.jit(loss), (None, 0))(W, x) for x in rows], 1e-4)


def test_custom_derivatives_are_used():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, x), lambda x, g: (jnp.clip(g, -0.01, 0.01) * x.mean(),))

    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda xs, ts: (rounded(*xs), 3 * ts[0]))

    def function(w, x):
        return jax.checkpoint(lambda y: rounded(clipped(y) * w) ** 2)(x).sum()

    f = masked(function)
    for transform in (both, lambda f, *args: both(jax.grad(f), *args)):
        assert_same(transform(f, W, data(11)), transform(jax.jit(function), W, data(11)), 1e-4)


def test_zeros_stay_symbolic_so_that_no_infinity_meets_one():
    def function(w, unused, x):
        return jnp.sqrt(0 * w), (w * x).sum(), x.argmax(), lax.stop_gradient(unused)

    def outer(f, w):
        _, total, index, constant = f(w, jnp.sqrt(w - W), data(11))
        return total * int(index) * (1 + np.asarray(constant))

    f = masked(function)
    for _ in range(3):  # the first guess at which results have cotangents is wrong
        assert_same(jax.grad(outer, 1)(f, W), jax.grad(outer, 1)(jax.jit(function), W))
    assert f.stats().calls == 4


def test_vmap_leaves_unmapped_what_jit_does():
    f = masked(lambda w, x: (w * x, x.sum(), 3))
    got = jax.vmap(f, (0, None), (1, None, None))(normal(2), data(5))
    assert_same(got, jax.vmap(jax.jit(f), (0, None), (1, None, None))(normal(2), data(5)))


def test_integers_keys_sizes_statics_and_methods():
    class Model:
        @sb.bucketed({"ids": "n"}, size_argnames="k", static_argnames="power")
        def score(self, table, ids, key, k, power):
            return (table[ids] ** power).mean() * jax.random.uniform(key, (k,)).sum()

    model, key = Model(), jax.random.key(0)
    for n, k in [(9, 3), (12, 5)]:
        args = normal(4), integers(0, 4, n), key, k, 2
        expected = jax.jit(model.score.__wrapped__, static_argnums=(3, 4))
        got = [jax.grad(f, (0, 1), allow_int=True)(*args) for f in (model.score, expected)]
        assert_same(got[0][0], got[1][0])
        assert got[0][1].dtype == jax.dtypes.float0
    assert (model.score.stats().compiles, model.score.stats().fallbacks) == (2, 0)


def test_python_scalars_complex_numbers_and_padded_arguments():
    def function(w, x):
        return abs(jnp.exp(1j * w * x).mean())

    f = masked(function, returns="numpy")
    for w in (0.5, np.complex64(1 + 1j)):
        expected = jax.value_and_grad(jax.jit(function))(w, data(11))
        assert_same(jax.value_and_grad(f)(w, sb.Padded(data(11), "n")), expected)


def test_nested_and_chained_calls(compiles):
    inner, prepare = masked(scaled), masked(lambda x: x / x.max())
    outer = masked(lambda w, x: loss(w, inner(w, x)))
    step = jax.grad(lambda w, x: outer(w, inner(W, prepare(x))))
    step(W, data(9))
    compiles.clear()
    got = step(W, data(12))
    assert compiles == []
    expected = jax.grad(lambda w, x: loss(w, scaled(w, scaled(W, x / x.max()))))(W, data(12))
    assert_same(got, expected, 1e-4)


def test_an_inferred_spec_and_an_empty_input():
    f = sb.bucketed(lambda w, x: (w * x).sum())
    for n in (5, 6, 7, 0):
        assert_same(both(f, W, data(n)), both(jax.jit(f.__wrapped__), W, data(n)))
    assert (f.stats().calls, f.stats().compiles, f.stats().fallbacks) == (4, 6, 0)


def test_a_pullback_keeps_the_settings_of_its_call():
    def pulled(f):
        with jax.threefry_partitionable(False):
            pull = jax.vjp(f, W, data(5))[1]
        return jax.vmap(pull)(normal(2))

    def noisy(w, x):
        return w * x.sum() * jax.random.uniform(jax.random.key(0), (3,)).sum()

    assert_same(pulled(masked(noisy)), pulled(jax.jit(noisy)), 1e-4)


def test_nothing_is_donated():
    x = jnp.asarray(data(8))
    assert_same(both(masked(loss, donate_argnames="x"), W, x), both(jax.jit(loss), W, x))


def test_a_committed_argument_keeps_its_device():
    device = jax.devices("cpu")[1]
    value, grads = both(masked(loss), W, jax.device_put(data(11), device))
    assert [each.devices() for each in (value, *grads)] == [{device}] * 3
    assert_same((value, grads), both(jax.jit(loss), W, data(11)))


def test_residuals_are_padded_on_the_device_and_go_with_the_pullback():
    f = masked(loss)
    both(f, W, data(100))
    before = {id(x): x for x in jax.live_arrays()}  # held, so that no residual reuses an id
    _, pull = jax.vjp(f, W, data(100))
    residuals = [weakref.ref(x) for x in jax.live_arrays() if id(x) not in before and x.size > 1]
    assert {each().shape for each in residuals} == {(128,)}
    del pull
    gc.collect()
    assert not any(each() is not None for each in residuals)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda w, x: lax.scan(lambda c, _: (f(c, x), None), w, length=2)[0]),
    ],
)
def test_inside_jit_checkpoint_or_scan_it_is_the_plain_function(transform):
    f = masked(loss)
    assert_same(transform(f)(W, data(5)), transform(jax.jit(loss))(W, data(5)))
    assert f.stats().calls == 0


def test_an_outer_jit_that_sees_several_sizes_is_named():
    f = sb.bucketed({"x": "n"})(loss)
    step = jax.jit(lambda x: f(W, x) + f(W, x[1:]) + f(W, x[2:]))
    step(data(5)), step(data(6)), jax.eval_shape(step, data(7))
    with pytest.warns(sb.FallbackWarning, match=r"outer jit at .*step\(data\(8\)\).*sb.bucketed"):
        step(data(8))


def test_an_outer_jit_is_an_error_if_fallbacks_are_unless_the_mode_buckets_it():
    step = jax.jit(masked(loss))
    with sb.install():
        assert len([step(W, data(n)) for n in (5, 6, 7, 8)]) == 4
    with pytest.raises(sb.UnsupportedError, match="outer jit"):
        [step(W, data(n)) for n in (9, 10, 11)]


@pytest.mark.parametrize("has_traced_argument", [False, True])
def test_a_closed_over_tracer_gets_its_gradient(has_traced_argument):
    def outer(wrap, w):
        return wrap(lambda x: loss(w, x))(data(5) * w if has_traced_argument else data(5))

    with pytest.warns(sb.FallbackWarning, match="closed-over tracer.*as an argument"):
        assert_same(jax.grad(outer, 1)(sb.bucketed({"x": "n"}), W), jax.grad(outer, 1)(jax.jit, W))


def test_a_tracer_that_is_put_in_the_closure_later():
    state = {"w": W}
    f = sb.bucketed({"x": "n"})(lambda x: loss(state["w"], x))
    jax.grad(lambda w: w * f(data(5)))(W)
    with pytest.warns(sb.FallbackWarning, match="closed-over tracer"):
        got = jax.grad(lambda w: state.update(w=w) or f(data(5)))(W)
    assert_same(got, jax.grad(loss)(W, data(5)))


@pytest.mark.filterwarnings("ignore:.*effects under grad")
@pytest.mark.parametrize("name", ["value_and_grad", "jvp", "vmap", "hessian", "grad of grad"])
def test_effects_run_as_often_as_under_jit(name, capsys):
    def function(w, x):
        jax.debug.print("{}", w)
        jax.debug.callback(print, w)
        return loss(w, x)

    def printed(f):
        QUIET[name][1](f, W, data(11))
        jax.effects_barrier()
        return sorted(capsys.readouterr().out.split())

    assert printed(sb.bucketed({"x": "n"})(function)) == printed(jax.jit(function)) != []


def test_a_named_axis_is_the_plain_functions_to_use():
    f, x = sb.bucketed({"x": "n"})(lambda x: lax.psum(x.mean(), "rows")), normal(2, 5)
    with pytest.warns(sb.FallbackWarning, match="named axis"):
        assert_same(jax.vmap(f, axis_name="rows")(x), jnp.full(2, x.mean(1).sum()))


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (lambda w, x: sum(w * x[i] for i in range(len(x))), {}, r"range\(n\)"),
        (loss, {"buckets": [4]}, "past the last bucket"),
        (lambda w, x: (w * x).sum(), {"dims": {"x": "n, _"}}, "needs rank 2"),
    ],
)
def test_a_fallback_warns_and_counts_unless_an_option_forbids_it(function, options, reason):
    options = {"dims": {"x": "n"}} | options
    f = sb.bucketed(**options)(function)
    with pytest.warns(sb.FallbackWarning, match=reason):
        assert_same(both(f, W, data(11)), both(jax.jit(function), W, data(11)))
    assert (f.stats().calls, f.stats().fallbacks) == (1, 1)
    with pytest.raises(sb.UnsupportedError, match=reason):
        both(masked(function, **options), W, data(11))
    with pytest.raises(sb.CompileForbiddenError):
        both(sb.bucketed(**options, on_miss="raise")(function), W, data(11))


def shifted(w, x):
    return (w * x)[1:] * x.mean()


def pull_ones(f):
    return lambda w, x: jax.vjp(f, w, x)[1](np.ones(len(x) - 1, np.float32))


@pytest.mark.parametrize(
    ("function", "under", "rows", "more"),
    [
        (loss, jax.grad, (), {}),
        (shifted, pull_ones, (), {}),
        (loss, lambda f: jax.vmap(jax.grad(f), (None, 0)), (3,), {}),
        (loss, lambda f: jax.vmap(f, (None, 0)), (3,), {"batch": 8}),
    ],
)
def test_a_transformation_that_may_not_compile_is_warmed_up(function, under, rows, more):
    f = masked(function, on_miss="raise")
    with pytest.raises(sb.CompileForbiddenError, match=r"under=jax\.grad"):
        under(f)(W, normal(*rows, 5))
    f.warmup(W, normal(*rows, 5), max_sizes={"n": 16} | more, under=under)
    warm = f.stats().compiles
    for shape in [(*rows, n) for n in (2, 8, 9, 10, 16)] + [(7, 11)] * len(more):
        assert_same(under(f)(W, normal(*shape)), under(jax.jit(function))(W, normal(*shape)), 1e-4)
    assert f.stats().compiles == warm
    with pytest.raises(sb.CompileForbiddenError, match=r"largest warm bucket is .*n=16"):
        under(f)(W, normal(*rows, 17))


def test_a_plain_warm_up_covers_the_transformations_that_have_been_used():
    f = masked(loss)
    both(f, W, data(5))
    f.warmup(W, data(5), max_sizes={"n": 32})
    with sb.no_compiles():
        assert both(f, W, data(30))[0] == pytest.approx(f(W, data(30)))


def test_an_argument_that_keeps_changing_is_named():
    f = sb.bucketed({}, static_argnums=1)(lambda w, k: w * k)
    with pytest.warns(sb.CacheWarning, match="k keeps changing"):
        assert [jax.jvp(lambda w, k=k: f(w, k), [1.0], [1.0])[1] for k in range(16)] == [*range(16)]


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
@pytest.mark.parametrize("dims", [{}, {"x": "n"}])
def test_arguments_that_are_not_traced_stay_concrete_if_they_must(dims):
    f = sb.bucketed(dims)(lambda x: jnp.ones(x.argmax()).sum() if x[0] > 0 else 0.0)
    assert jax.grad(lambda w: w * f(np.float32([1, 2, 5, 3])))(W) == 2


def test_a_supervisor_does_not_make_it_raise():
    with hosting.Supervisor(lambda *_: None, 1, forbids_compiles=True).watching():
        assert_same(both(masked(loss), W, data(5)), both(jax.jit(loss), W, data(5)))


def test_sizes_that_depend_on_data():
    def kept(w, x):
        return w * sb.compress(x > 1, x)

    x = data(11)
    assert_same(jax.grad(masked(lambda w, x: kept(w, x).sum()))(W, x), jnp.sum(x[x > 1]))
    with pytest.warns(sb.FallbackWarning, match="data-dependent size"):
        assert_same(
            jax.grad(lambda w: sb.bucketed({"x": "n"})(kept)(w, x).sum())(W), jnp.sum(x[x > 1])
        )


def test_an_error_is_the_one_that_jit_gives():
    f = sb.bucketed({"x": "n"})(
        lambda w, x: lax.while_loop(lambda c: c < 9, lambda c: c + w, x.sum())
    )
    with pytest.raises(ValueError, match="Reverse-mode"):
        jax.grad(f)(W, data(3))
