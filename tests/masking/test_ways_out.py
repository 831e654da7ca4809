"""Each refusal to mask names a way out. Taken, it gives the same answer from one program."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import shapebuckets as sb
from shapebuckets._masking import limits

N = 11
X = np.linspace(1, 2, N, dtype="f4")
LONG = np.arange(200, dtype="f4")


def on_the_host(function, shape, a):
    return jax.pure_callback(
        lambda a: function(a).astype("f4"), jax.ShapeDtypeStruct(shape, "f4"), a
    )


def matrix(x):
    return jnp.diag(x) + 0.1


def of_a_matrix(in_jax, in_numpy):
    """Both functions give a vector as long as a side of the matrix."""
    return lambda x: in_jax(matrix(x)), lambda x: on_the_host(in_numpy, x.shape, matrix(x))


def windows(x):
    return lax.reduce_window(jnp.asarray(LONG), 0.0, lax.add, x.shape, (1,), "VALID")[:3]


def strided_windows(stride):
    return lax.reduce_window(jnp.asarray(LONG), 0.0, lax.add, (2,), (stride,), "VALID")


def shifted_if_it_fits(x):
    try:
        return jax.vmap(jnp.add)(x, jnp.ones(5))
    except ValueError:
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sized:
    values: jax.Array
    size: int | None = dataclasses.field(metadata={"static": True})


def through_a_ref(x):
    ref = jax.new_ref(x)
    ref[0] = 5.0
    return ref[...]


PRIMITIVES = {
    "`np.linalg.eigh`": of_a_matrix(jnp.linalg.eigvalsh, np.linalg.eigvalsh),
    "`np.linalg.eig`": of_a_matrix(
        lambda a: jnp.sort(jnp.linalg.eigvals(a).real), lambda a: np.sort(np.linalg.eig(a)[0].real)
    ),
    "`np.linalg.svd`": of_a_matrix(
        lambda a: abs(jnp.linalg.svd(a)[0][:, 0]), lambda a: abs(np.linalg.svd(a)[0][:, 0])
    ),
    "`scipy.linalg.qr`": of_a_matrix(
        lambda a: jax.scipy.linalg.qr(a, pivoting=True)[2] * 1.0,
        lambda a: scipy.linalg.qr(a, pivoting=True)[2],
    ),
    "`scipy.linalg.hessenberg`": of_a_matrix(
        lambda a: jax.scipy.linalg.hessenberg(a)[0], lambda a: scipy.linalg.hessenberg(a)[0]
    ),
    "`scipy.linalg.schur`": of_a_matrix(
        lambda a: jnp.sort(jnp.diag(jax.scipy.linalg.schur(a)[0])),
        lambda a: np.sort(np.diag(scipy.linalg.schur(a)[0])),
    ),
    "`scipy.linalg.lapack.ssytrd`": of_a_matrix(
        lambda a: lax.linalg.tridiagonal(a)[1], lambda a: scipy.linalg.lapack.ssytrd(a, lower=1)[1]
    ),
    "use `lax.top_k`": (lambda x: lax.approx_max_k(x, 2)[0], lambda x: lax.top_k(x, 2)[0]),
    "`x[stride * jnp.arange(count)]`": (
        lambda x: lax.slice(jnp.asarray(LONG), [0], [3 * x.size], [x.size]),
        lambda x: jnp.asarray(LONG)[x.size * jnp.arange(3)],
    ),
    "use a stride of 1": (
        lambda x: strided_windows(x.size)[:3],
        lambda x: strided_windows(1)[x.size * jnp.arange(3)],
    ),
    "gather each window": (
        windows,
        lambda x: jnp.asarray(LONG)[jnp.arange(3)[:, None] + jnp.arange(x.size)].sum(1),
    ),
    "`.at[step * jnp.arange(n)].set(x)`": (
        lambda x: lax.pad(x[:2], 0.0, [(0, 0, x.size - 1)]),
        lambda x: jnp.zeros(x.size + 1).at[x.size * jnp.arange(2)].set(x[:2]),
    ),
    "reduce over that axis outside the `vmap`": (
        lambda x: jax.vmap(lambda y: y / lax.psum(y, "i"), axis_name="i")(x),
        lambda x: x / x.sum(),
    ),
    "use `.at[...]` updates": (through_a_ref, lambda x: x.at[0].set(5.0)),
    "or use integers throughout": (
        lambda x: jnp.linspace(1, x.size, x.size).astype(int),
        lambda x: jnp.arange(1, x.size + 1),
    ),
}
IDIOMS = {
    "`x.shape[0]` for `len(x)`": (lambda x: x / len(x), lambda x: x / x.shape[0]),
    "scan over `jnp.arange(n)`": (
        lambda x: lax.scan(lambda c, _: (c + 1, c), 0, length=x.size)[1],
        lambda x: lax.scan(lambda c, _: (c + 1, c), 0, jnp.arange(x.size))[1],
    ),
    "`math.floor(0.8 * n)`": (
        lambda x: x[: int(0.8 * x.size)],
        lambda x: x[: math.floor(0.8 * x.size)],
    ),
    "`n ** 0.5`": (lambda x: x / math.sqrt(x.size), lambda x: x / x.size**0.5),
    "compare the size with `==`": (
        lambda x: x * {3: 2}.get(x.size, 1),
        lambda x: x * (2 if x.size == 3 else 1),
    ),
    "do not print or format": (lambda x: (f"{x.size}", x)[1], lambda x: x),
    "`math.prod(x.shape)`": (
        lambda x: x * (np.ones(1, "f4") * x.size),
        lambda x: x * (jnp.ones(1) * x.size),
    ),
    "give the callback the size as an argument": (
        lambda x: on_the_host(lambda a: np.multiply(a, x.size), x.shape, x),
        lambda x: jax.pure_callback(
            np.multiply, jax.ShapeDtypeStruct(x.shape, "f4"), x, 1.0 * x.size
        ),
    ),
    "combine a size with Python ints": (
        lambda x: x[: x.size - np.int64(1)],
        lambda x: x[: x.size - 1],
    ),
    "test shapes with `if` instead of `try`": (
        shifted_if_it_fits,
        lambda x: x + 1 if x.size == 5 else x,
    ),
    "keep sizes out of the result's static fields": (
        lambda x: Sized(x, x.size),
        lambda x: Sized(x, None),
    ),
    "`isinstance(n, int)`": (
        lambda x: x * (1 + (type(x.size) is int)),
        lambda x: x * (1 + isinstance(x.size, int)),
    ),
    "`x ** float(n)`": (lambda x: lax.integer_pow(x, x.size), lambda x: x ** (1.0 * x.size)),
    "write `jnp.arange(n)`": (
        lambda x: x * jnp.array([*range(x.size)]),
        lambda x: x * jnp.arange(x.size),
    ),
    "`lax.scan` or `jax.vmap`": (lambda x: jnp.stack([jnp.sin(y) for y in x]), jax.vmap(jnp.sin)),
}


def bucketed(function):
    return sb.bucketed({"x": "n"})(lambda x: function(x))


@pytest.mark.parametrize("way_out", PRIMITIVES | IDIOMS)
def test_taking_it_gives_one_symbolic_program(way_out):
    before, after = (PRIMITIVES | IDIOMS)[way_out]
    refused = bucketed(before).explain(X)
    assert way_out in str(refused.fallback or refused.why_template), refused
    fixed = bucketed(after)
    results = (jax.tree.leaves(f(X)) for f in (fixed, jax.jit(before)))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)
    at_another_size = fixed.explain(np.ones(N + 2, "f4"))
    assert (at_another_size.method, at_another_size.is_compiled) == ("symbolic", True)


def test_every_limit_has_its_way_out_taken_above():
    untested = [
        each
        for each in limits.BY_PRIMITIVE.values()
        if not any(x in each.way_out for x in PRIMITIVES)
    ]
    assert untested == []


def test_what_has_no_better_way_out_is_masked_by_hand(compiles):
    def updated(x):
        return lax.linalg.cholesky_update(jnp.eye(x.shape[0]), x)[0]

    assert "`sb.pad_to_bucket`" in bucketed(updated).explain(X).fallback.detail
    by_hand = sb.pad_to_bucket({"x": "n"}, out="n")(updated)
    np.testing.assert_allclose(by_hand(X), jax.jit(updated)(X), rtol=1e-5)
    compiles.clear()
    by_hand(X[:-1])
    assert compiles == []


@pytest.mark.parametrize(
    ("way_out", "before", "after"),
    [
        ("use threefry keys", ("rbg", True), ("threefry2x32", True)),
        ("turn `jax_threefry_partitionable` on", ("threefry2x32", False), ("threefry2x32", True)),
    ],
)
def test_random_draws(way_out, before, after):
    def fallback(kind, is_partitionable):
        noise = bucketed(lambda x: jax.random.bits(jax.random.key(0, impl=kind), x.shape))
        with jax.threefry_partitionable(is_partitionable):
            return noise.explain(X).fallback

    assert way_out in fallback(*before).detail
    assert fallback(*after) is None


def test_poisson_draws():
    key = jax.random.key(0)
    whole = bucketed(lambda x: jax.random.poisson(key, x))
    if whole.explain(X).fallback is None:
        pytest.skip("this JAX has no primitive for them, so they are masked")
    assert '`method="approximate"`' in whole.explain(X).fallback.detail
    approximate = bucketed(lambda x: jax.random.poisson(key, x, method="approximate"))
    assert approximate.explain(X).fallback is None


def test_what_a_callback_cannot_take():
    def shown(convert):
        def show(x):
            jax.debug.print("{}", convert(jax.random.split(jax.random.key(0), x.size)))

        return bucketed(show).explain(X).fallback

    assert "`jax.random.key_data(keys)`" in shown(lambda keys: keys).detail
    assert shown(jax.random.key_data) is None


@pytest.mark.parametrize(
    ("way_out", "before", "after", "x"),
    [
        (
            "`jnp.nan_to_num`",
            lambda x: jnp.linalg.det(jnp.diag(x)),
            lambda x: jnp.linalg.det(jnp.diag(jnp.nan_to_num(x))),
            np.append(X, np.float32("nan")),
        ),
        (
            "start from a neutral value",
            lambda x: lax.reduce(x, x[0], lambda a, b: a + b, [0]),
            lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, [0]) + x[0],
            X,
        ),
        (
            "return it as an array",
            lambda x: Sized(x, x[x > 1].size),
            lambda x: x[x > 1].size * x,
            X,
        ),
    ],
)
def test_what_only_the_values_reveal(way_out, before, after, x):
    with pytest.warns(sb.FallbackWarning, match=way_out):
        bucketed(before)(x)
    sb.bucketed({"x": "n"}, on_unsupported="raise")(after)(x)


def test_state_that_changes_is_passed_as_an_argument():
    state = {"scale": 1.0}
    reading = bucketed(lambda x: x * state["scale"])
    passed = sb.bucketed({"x": "n"})(lambda x, scale: x * scale)
    for n in (9, 10):
        state["scale"] += 1
        np.testing.assert_allclose(reading(X[:n]), passed(X[:n], state["scale"]))
    assert "pass what changes as an argument" in reading.explain(X).why_template.detail
    assert passed.explain(X, 5.0).method == "symbolic"


def test_a_size_is_not_kept_in_python_state():
    sizes = []
    keeping = bucketed(lambda x: sizes.append(x.size) or x)
    assert "pass the state as an argument" in keeping.explain(X).why_template.detail
    passed = sb.bucketed({"x": "n"})(lambda x, sizes: (x, jnp.append(sizes, x.size)))
    assert passed.explain(X, np.zeros(1, "i4")).method == "symbolic"


def test_a_branch_for_each_size_becomes_a_where():
    def branching(x):
        return next(x * k for k in range(99) if x.size == k)

    before, after = bucketed(branching), bucketed(lambda x: jnp.where(x.size < 99, x * x.size, 0))
    found = [before.explain(np.ones(n)) for n in range(33, 50)][-1]
    assert "use `jnp.where`" in (found.fallback or found.why_template).detail
    assert {after.explain(np.ones(n)).method for n in range(33, 50)} == {"symbolic"}


@pytest.mark.parametrize(
    ("transform", "function"),
    [
        (lambda f: jax.vmap(f, axis_name="i"), lambda x: lax.psum(x, "i")),
        (lambda f: jax.grad(lambda x: f(x).sum()), lambda x: jax.debug.callback(len, x) or x * x),
    ],
)
def test_the_transformed_function_is_bucketed_instead(transform, function):
    x, dims = np.stack([X, X]), {"x": "..., n"}
    with pytest.warns(sb.FallbackWarning, match="bucket the transformed function"):
        expected = transform(sb.bucketed(dims)(function))(x)
    inside = sb.bucketed(dims, on_unsupported="raise")(lambda x: transform(function)(x))
    np.testing.assert_allclose(inside(x), expected)
