"""`lax.associative_scan`, and the derivatives that JAX builds by halving a length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax import lax
from jax.experimental import checkify, jet

import shapebuckets as sb
from shapebuckets._program.scans.staging import SCANS

ROWS = {"x": "n, _"}


def compose(early, late):
    """It does not commute."""
    return early[0] * late[0], late[0] * early[1] + late[1]


def recurrence(x, **options):
    return lax.associative_scan(compose, (jnp.cos(x), x), **options)[1]


def running_product(x):
    return lax.associative_scan(jnp.multiply, x)


def gradient(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def program(function, *args):
    return str(jax.make_jaxpr(lambda *args: function(*args))(*args))


def is_one_equation(function, x):
    with SCANS.in_this_thread():
        return "combine_pairs" in program(function, x)


def test_a_bucket_has_one_compile_for_any_direction_axis_and_tree(compiles):
    def scans(x):
        def keep_last_seen(early, late):
            value = jnp.where(late["seen"][:, None], late["value"], early["value"])
            return {"seen": early["seen"] | late["seen"], "value": value}

        filled = lax.associative_scan(keep_last_seen, {"seen": x[:, 0] > 0, "value": x})
        return filled, recurrence(x.T, axis=1, reverse=True)

    f = masked(scans, ROWS)
    results = {n: f(normal(n, 2)) for n in range(2, 9)}
    assert len(compiles) == 1
    assert f.explain(normal(5, 2)).method == "symbolic"
    assert_same(results[5], jax.jit(scans)(normal(5, 2)))
    assert_same(f(normal(1, 2))[1], normal(1, 2).T)


def test_a_gradient_ignores_the_padding_of_every_axis():
    def loss(x):
        rate = x[0, 0]  # the function closes over it
        rows = jax.vmap(lambda row: lax.associative_scan(lambda a, b: a + b + rate * a * b, row))
        return rows(x).mean()

    sb.check(masked(jax.grad(loss), {"x": "b, n"}), [(normal(3, 5),)])


def test_a_gradient_through_shard_map():
    def local(rate, x):
        return lax.associative_scan(lambda a, b: a + b + rate * a * b, x, axis=1).prod(1)

    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    spread = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    function = jax.grad(lambda rate, x: spread(rate, x).sum(), (0, 1))
    f, arguments = masked(function, {"x": "_, n"}), (np.float32(0.5), normal(4, 3))
    assert_same(f(*arguments), jax.jit(function)(*arguments))
    assert f.explain(*arguments).method == "symbolic"


def test_gradients_of_products_are_right_at_zeros():
    def both(x):
        return jax.grad(jnp.prod)(x), jax.grad(lambda x: jnp.cumprod(x).sum())(x)

    f = masked(both)
    for x in np.float32([2, 3, 0, 5, 7]), np.float32([2, 0, 3, 0, 5, 7, 1e9]):
        others = np.where(np.eye(len(x), dtype=bool), np.float32(1), x)
        assert_same(f(x), (others.prod(1), np.triu(others.cumprod(1)).sum(1)))
    assert f.stats().compiles == 1


@pytest.mark.parametrize("room", [11, 16])
def test_the_gradient_of_a_product_overflows_where_jits_does(room):
    """Only JAX's own order of multiplying gives its infinities and zeros."""
    f, rng = masked(jax.grad(lambda x: x.prod()), buckets=[room]), np.random.default_rng(0)
    for n in range(2, room + 1):
        x = 2 ** rng.choice(np.float32([-70, 1, 70]), n)
        np.testing.assert_array_equal(f(x), jax.jit(jax.grad(jnp.prod))(x))


def test_a_tie_shares_its_gradient_as_under_jit():
    function, x = gradient(lambda x: lax.cummax(x, reverse=True)), np.float32([1, 3, 3, 3, 3])
    assert_same(masked(function)(x), jax.jit(function)(x))


def test_a_result_that_is_not_used_makes_no_nan():
    def with_a_root(early, late):
        return early[0] + late[0], jnp.sqrt(early[1] * late[1])

    f = masked(jax.grad(lambda x: lax.associative_scan(with_a_root, (x, x))[0].sum()))
    assert_same(f(np.zeros(3, np.float32)), np.float32([3, 2, 1]))


def test_a_loop_in_the_function_never_sees_padding():
    @jax.vmap
    def gcd_by_subtraction(a, b):
        """It would not end for a zero beside another number."""

        def subtract(pair):
            return jnp.minimum(*pair), jnp.abs(pair[0] - pair[1])

        return lax.while_loop(lambda pair: pair[0] != pair[1], subtract, (a, b))[0]

    x = np.int32([48, 36, 42, 9, 5])
    assert_same(
        masked(lambda x: lax.associative_scan(gcd_by_subtraction, x))(x), np.gcd.accumulate(x)
    )


def test_a_template_serves_a_function_that_closes_over_the_length():
    f = masked(lambda x: lax.associative_scan(lambda a, b: a + b + len(x), x))
    for n in (13, 10, 15):
        assert_same(f(np.ones(n, np.int32)), np.arange(n, dtype=np.int32) * (n + 1) + 1)
    assert (f.explain(np.ones(10, np.int32)).method, f.stats().compiles) == ("template", 1)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


@jax.custom_jvp
def with_its_own_rule(x):
    return jnp.cumprod(x)


with_its_own_rule.defjvp(lambda xs, ts: lax.associative_scan(compose, (*xs, *ts)))


def transposed_once_and_twice(x):
    once = jax.linear_transpose(lambda y: lax.associative_scan(jnp.add, y), x)
    return once(x), jax.linear_transpose(once, x)((x,))


TRANSFORMED = {
    "a batch of one leaf": lambda x: jax.vmap(
        lambda y: lax.associative_scan(compose, (x, y)), out_axes=(None, 0)
    )(jnp.stack([x, -x])),
    "a Hessian": jax.jacfwd(jax.jacrev(lambda x: lax.cumlogsumexp(x)[-1])),
    "a Jacobian": jax.jacrev(recurrence),
    "a custom gradient": gradient(lambda x: lax.associative_scan(lambda a, b: clipped(a) + b, x)),
    "a custom derivative": gradient(with_its_own_rule),
    "two transposes": transposed_once_and_twice,
    "jet": lambda x: (running_product(x), jet.jet(jax.jit(running_product), [x], [[x]])),
    "a weak type": lambda x: lax.associative_scan(compose, (jnp.full(x.shape, 0.5), x)),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_the_equation_is_transformed_as_the_unrolled_scan_is(name):
    function, x = TRANSFORMED[name], normal(3)
    with SCANS.in_this_thread():
        traced = jax.jit(function).trace(x)
    assert "combine_pairs" in str(traced.jaxpr)
    assert_same(traced.lower().compile()(x), jax.jit(function)(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b - a.mean(),
        lambda a, b: a + b / len(a),
        lambda a, b: a + b[::-1],
        lambda a, b: a + jnp.cumsum(b, 0),
        lambda a, b: a + jnp.roll(b, 1, 0),
        lambda a, b: a + b * jnp.arange(len(b))[:, None],
        lambda a, b: a + b[a[:, 0].astype(int)],
        lambda a, b: a + b.T.reshape(b.shape),
        lambda a, b: jax.debug.print("{}", a) or a + b,
    ],
)
def test_a_function_that_looks_at_other_pairs_is_left_to_jax(function):
    assert not is_one_equation(lambda x: lax.associative_scan(function, x), normal(3, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b - a.mean(1, keepdims=True),
        lambda a, b: jnp.take_along_axis(b, a.astype(int), 1),
        lambda a, b: jnp.stack([a[:, 0], b[:, 1]], 1),
        lambda a, b: jnp.gcd(a.astype(int), b.astype(int)).astype(float),
    ],
)
def test_a_function_may_mix_the_other_axes(function):
    assert is_one_equation(lambda x: lax.associative_scan(function, x), normal(3, 2))


def test_checkify_still_looks_inside():
    f = masked(checkify.checkify(lambda x, y: (x, running_product(y)), checkify.nan_checks))
    assert "nan generated" in f(normal(5), np.float32([0, np.inf]))[0].get()


def test_a_misuse_gets_jaxs_own_error():
    with pytest.raises(ValueError, match="must have the same first dimension"):
        masked(lambda x: lax.associative_scan(compose, (x, x[1:])))(normal(5))


def test_an_inner_jit_keeps_our_traces_and_jaxs_apart():
    inner, x = jax.jit(recurrence), normal(5)
    plain = program(inner, x)
    assert is_one_equation(inner, x)
    assert program(inner, x) == plain


def test_the_process_wide_mode_buckets_scans_and_leaves_none_behind(compiles):
    running_sum = jax.jit(lambda x: lax.associative_scan(jnp.add, x))
    with sb.install():
        assert "combine_pairs" not in program(running_sum, normal(9)), "no length has changed"
        results = {n: running_sum(normal(n)) for n in (9, 12, 15, 10, 16, 11)}
        assert len(compiles) == 3
        with sb.paused():
            assert "combine_pairs" not in program(running_sum, normal(12))
    assert "combine_pairs" not in program(running_sum, normal(12))
    assert_same(results, {n: normal(n).cumsum() for n in results})
