import copy
import dataclasses
import functools
import inspect
import pickle
import pydoc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, integers, masked, normal, run_python

import shapebuckets as sb


def centre(x):
    """Subtract the mean."""
    return x - x.mean(), x.std()


@sb.bucketed({"x": "n"})
def importable(x):
    return x.sum()


@pytest.mark.parametrize("returns", ["jax", "numpy"])
@pytest.mark.parametrize("put", [np.asarray, jax.device_put])
def test_256_sizes_compile_at_most_8_times_in_the_whole_process(compiles, put, returns):
    f = masked(centre, returns=returns)
    for n in range(1, 257):
        x = normal(n)
        centred, spread = f(put(x))
        assert isinstance(centred, jax.Array if returns == "jax" else np.ndarray)
        np.testing.assert_allclose(centred, x - x.mean(), atol=1e-5)
        np.testing.assert_allclose(spread, x.std(), atol=1e-5)
    assert len(compiles) == 6
    stats = f.stats()
    assert (stats.calls, stats.hits, stats.misses, stats.compiles) == (256, 250, 6, 6)
    assert [row.bucket for row in stats.buckets] == [f"n={2**k}" for k in range(3, 9)]
    assert stats.buckets[0].useful_elements == 36
    assert stats.buckets[0].padded_elements == 28
    assert "256 calls" in str(stats)


@pytest.mark.parametrize("n", [0, 1])
def test_sizes_zero_and_one(n):
    def summary(x, y):
        return x.sum(), x.mean(), jnp.cumsum(x), x[:, None] * y, x[1:]

    f = masked(summary, {"x": "n", "y": "m"})
    for m in (0, 1, 5):
        assert_same(f(normal(n), normal(m)), jax.jit(summary)(normal(n), normal(m)))
    assert f.stats().fallbacks == 0


def test_an_empty_dimension_leaves_the_others_bucketed():
    f = masked(lambda x, y: jnp.concatenate([x, y]).mean(), {"x": "n", "y": "m"})
    for m in range(9, 17):
        np.testing.assert_allclose(f(normal(0), normal(m)), normal(m).mean(), atol=1e-6)
    assert f.stats().compiles == 1


def test_pytrees_and_prefix_specs():
    def loss(weights, batch):
        return {"loss": jnp.mean((batch["x"] @ weights[0] - batch["y"]) ** 2) * batch["scale"]}

    f = masked(loss, {"batch": {"x": "n, ...", "y": "n", "scale": None}})
    for n in (3, 7):
        batch = {"x": normal(n, 4), "y": normal(n), "scale": 2.0}
        assert_same(f([normal(4)], batch), jax.jit(loss)([normal(4)], batch))
    assert f.stats().compiles == 1


def test_keywords_and_defaults_share_an_executable():
    def scaled(x, scale=2.0, *, shift=None, bias=1):
        return (x * scale + bias).mean() + (0 if shift is None else shift.mean())

    f = masked(scaled, {"x": "n", "shift": "m"})
    x = normal(5)
    for args, kwargs in [((x, 3.0), {}), ((x,), {"scale": 4.0}), ((), {"scale": 5.0, "x": x})]:
        assert_same(f(*args, **kwargs), jax.jit(scaled)(*args, **kwargs))
    assert f.stats().compiles == 1
    assert_same(f(x), jax.jit(scaled)(x))
    assert_same(f(x, shift=normal(3)), jax.jit(scaled)(x, shift=normal(3)))


def test_variadic_parameters():
    def total(*xs, **named):
        return sum(x.mean() for x in (*xs, *named.values()))

    f = masked(total, {"xs": "n", "named": "m", "special": "k"}, static_argnums=())
    call = (normal(3), normal(3, seed=1)), {"a": normal(5), "special": normal(6)}
    assert_same(f(*call[0], **call[1]), jax.jit(total)(*call[0], **call[1]))
    assert f.explain(*call[0], **call[1]).sizes == {"n": 3, "m": 5, "k": 6}


def test_static_arguments_are_keyed_by_type():
    f = masked(lambda x, k: x.sum() * jnp.asarray(k), static_argnums=1)
    values = [1, 1.0, True, (1,), (1.0,)]
    results = [f(integers(0, 9, 5), k) for k in values]
    assert [r.dtype for r in results] == [np.int32, np.float32, np.int32, np.int32, np.float32]
    assert f.stats().compiles == len(values)
    assert np.signbit([f(np.ones(2, np.float32), k) for k in (0.0, -0.0)]).tolist() == [False, True]


def test_dtypes_weak_types_and_fixed_axes_are_part_of_the_key():
    def scale(x, k):
        return x * k

    f = masked(scale, {"x": "n, _"})
    half = normal(3, 2).astype(jnp.bfloat16)
    calls = [(half, 2.0), (half, np.float32(2)), (normal(3, 4), 2), (jnp.full((3, 2), 1.0), 2.0)]
    for call in calls:
        assert_same(f(*call), jax.jit(scale)(*call))
    assert f.stats().compiles == len(calls)


def test_numpy_jax_and_float64_inputs_share_an_executable():
    f = masked(centre)
    for x in (normal(5), jnp.asarray(normal(6)), normal(7, dtype=np.float64), normal(14)[::2]):
        assert_same(f(x), jax.jit(centre)(x))
    assert f.stats().compiles == 1


def test_typed_keys_vary_without_compiling(compiles):
    def draw(keys):
        return jax.vmap(jax.random.normal)(keys), keys[::-1]

    calls = [jax.random.split(jax.random.key(n), n) for n in (3, 4, 8)]
    expected = [jax.jit(draw)(keys) for keys in calls]
    f = masked(draw, {"keys": "n"})
    compiles.clear()
    got = [f(keys) for keys in calls]
    assert len(compiles) == 1
    assert_same(got, expected)


def test_given_sizes():
    def draw(key, n_max=5):
        return jax.random.uniform(key, (n_max,))

    f, key = sb.bucketed(size_argnames="n_max")(draw), jax.random.key(0)
    assert_same([f(key), f(key, 7), f(key, n_max=np.int64(3))], [draw(key, n) for n in (5, 7, 3)])
    assert f.stats().compiles == 1


def test_computed_sizes(compiles):
    @sb.bucketed(size_argnames={"n_max": lambda n: n.max()})
    def below(n, n_max):
        return jnp.arange(n_max) < n[:, None]

    counts = [jax.device_put(np.array([2, k])) for k in (3, 6)]
    assert [below(n).shape for n in counts] == [(2, 3), (2, 6)]
    assert below(counts[0], 8).shape == (2, 8)
    assert len(compiles) == 1
    assert jax.jit(lambda n: below(n, n_max=4))(counts[0]).shape == (2, 4)
    with pytest.raises(sb.SizeError, match=r"'n_max' is computed from \['n'\].*pass n_max"):
        jax.jit(below)(counts[0])


def test_a_size_and_an_axis_of_one_name_must_agree():
    f = sb.bucketed({"x": "n"}, size_argnames="n")(lambda x, n: x.sum() / n)
    assert f(np.ones(3, np.float32), 3) == 1
    with pytest.raises(sb.SizeError, match="n is 4 in the argument n, but 3 in axis 0 of x"):
        f(normal(3), 4)


@pytest.mark.parametrize("n", [5, 8, 16])
def test_a_donated_array_is_invalidated_at_every_size(n):
    f = masked(lambda x, state: (x + 1, x.sum() + state), donate_argnums=(0, 1))
    x, state, host = jnp.asarray(normal(n)), jnp.zeros(3), normal(n)
    result = f(x, state)
    assert x.is_deleted()
    assert state.is_deleted()
    np.testing.assert_array_equal(result[0], normal(n) + 1)
    f(host, np.zeros(3, np.float32))
    np.testing.assert_array_equal(host, normal(n))


def test_a_method_of_a_plain_object_is_static_by_identity():
    @dataclasses.dataclass
    class Scaler:
        factor: float

        @sb.bucketed({"x": "n"})
        def mean(self, x):
            return self.factor * x.mean()

    a, b, x = Scaler(2.0), Scaler(3.0), np.ones(5, np.float32)
    assert (a.mean(x), b.mean(x), a.mean(x[:3]), Scaler.mean(b, x)) == (2, 3, 2, 3)
    assert a.mean.stats().compiles == 2
    assert list(inspect.signature(a.mean).parameters) == ["x"]


def test_a_method_of_a_pytree_takes_it_as_an_argument():
    class Scaler(eqx.Module):
        factor: jax.Array

        @sb.bucketed({"x": "n"})
        def mean(self, x):
            return self.factor * x.mean()

    assert [Scaler(np.float32(k)).mean(np.ones(k, np.float32)) for k in (2, 3)] == [2, 3]
    assert Scaler.mean.stats().compiles == 1


def test_inside_jit_or_with_jit_disabled_it_is_the_plain_function():
    def spread(x):
        return centre(x)[1]

    f, x = masked(spread), normal(5)
    assert_same(jax.jit(f)(x), spread(jnp.asarray(x)))
    assert_same(masked(lambda x: f(x[1:]))(x), spread(jnp.asarray(x[1:])))
    with jax.disable_jit():
        assert_same(f(x), spread(jnp.asarray(x)))
    assert f.stats().calls == 0


def test_it_looks_like_the_function_it_wraps():
    f = masked(centre)
    assert inspect.signature(f) == inspect.signature(centre)
    assert (f.__name__, f.__doc__) == ("centre", "Subtract the mean.")
    assert "centre(x)" in pydoc.render_doc(f, renderer=pydoc.plaintext)
    assert pickle.loads(pickle.dumps(importable)) is importable


def test_importing_changes_no_setting_and_starts_no_backend():
    run_python("""
        import sys
        import jax
        from jax._src import xla_bridge
        before = dict(jax.config.values)
        import shapebuckets
        assert jax.config.values == before
        assert not xla_bridge.backends_are_initialized()
        assert not {"typer", "starlette", "huggingface_hub", "flax"} & sys.modules.keys()
    """)


def test_a_number_that_is_called_cls_is_an_argument():
    f = masked(lambda cls, x: x.sum() + (cls + cls))
    assert [float(f(cls, np.ones(2))) for cls in (True, 1, 2)] == [3, 4, 6]
    assert f.stats().compiles == 2


def test_a_negative_static_number_counts_from_the_last_argument():
    f = masked(lambda x, a, b=2: x * b if a > 0 else x, static_argnums=-1)
    assert f(np.ones(1), 3) == 2


def test_copies_are_as_for_a_function_or_a_method():
    class Scaler:
        def __init__(self):
            self.factor, self.run = 1, self.scale

        @sb.bucketed({"x": "n"})
        def scale(self, x):
            return self.factor * x.sum()

    twin, f = copy.deepcopy(Scaler()), masked(functools.partial(lambda a, x: x, 2))
    twin.factor = 5
    assert (twin.run(np.ones(2)), copy.deepcopy(f), copy.copy(f)) == (10, f, f)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "bool"])
def test_a_large_argument_is_padded_with_zeros_on_every_axis(dtype):
    f = sb.pad_to_bucket({"x": "n, _, m"})(lambda x: x)
    for n, m in [(256, 256), (129, 200), (256, 130), (130, 256)]:  # so that freed memory is dirty
        x = np.ones((n, 2, m), dtype)
        np.testing.assert_array_equal(f(x), np.pad(x, [(0, 256 - n), (0, 0), (0, 256 - m)]))
