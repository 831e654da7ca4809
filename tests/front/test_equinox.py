"""`sb.filter_bucketed`, against `eqx.filter_jit`."""

import dataclasses

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb

ROWS = {"x": "n, _"}
STRICT = {"on_unsupported": "raise"}


@pytest.fixture(scope="module")
def mlp():
    return eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))


def predict(model, x, scale=1.0):
    return jax.vmap(model)(x) * scale - x.mean(), "label", model.activation


def test_an_equinox_model_is_told_of_filter_bucketed(mlp):
    with pytest.raises(TypeError, match=r"model\.activation is a .*sb\.filter_bucketed"):
        masked(predict, ROWS)(mlp, normal(5, 3))


def test_other_leaves_are_static_in_and_out(mlp):
    f = sb.filter_bucketed(ROWS, **STRICT)(predict)
    for n, scale in [(5, 2), (7, 2), (7, 2.0)]:
        got, expected = (g(mlp, normal(n, 3), scale) for g in (f, eqx.filter_jit(predict)))
        assert_same(got[0], expected[0])
        assert got[1:] == expected[1:]
    assert f.stats().compiles == 2


def test_the_tools_work_with_an_equinox_model(mlp, compiles):
    f, xs = sb.filter_bucketed(ROWS, **STRICT)(predict), [normal(n, 3) for n in (3, 5)]
    assert f.warmup(mlp, sb.each(xs), max_sizes={"n": 8}, max_batch=2) == 2
    compiles.clear()
    results = f.map(mlp, sb.each(xs), max_batch=2)
    assert f.explain(mlp, xs[0]).is_compiled
    assert (results[1][1], f.stats().hits, compiles) == ("label", 2, [])
    assert_same(results[1][0], f(mlp, xs[1])[0])
    assert f.eval_shape(mlp, xs[1]) == eqx.filter_eval_shape(predict, mlp, xs[1])
    assert "8x3" in f.lower(mlp, xs[0]).as_text()
    sb.check(f, [(mlp, xs[0])])


def test_filter_grad_outside(mlp):
    def loss(model, x):
        return (predict(model, x)[0] ** 2).mean()

    f = sb.filter_bucketed(ROWS, **STRICT)(loss)
    for x in (normal(5, 3), normal(6, 3)):
        assert_same(eqx.filter_grad(f)(mlp, x), eqx.filter_grad(eqx.filter_jit(loss))(mlp, x))
    assert (f.stats().calls, f.stats().compiles) == (2, 2)


def test_filtered_methods_sizes_and_bare_use():
    class Head(eqx.Module):
        gain: jax.Array
        power: int

        @sb.filter_bucketed({"x": "n"}, size_argnames={"k": lambda self: self.power + 1})
        def __call__(self, x, k):
            return self.gain * x.mean() ** self.power * jnp.ones(k)

    assert Head(np.float32(2), 2)(np.full(5, 3.0)).tolist() == [18] * 3
    assert sb.filter_bucketed(lambda x, mode: getattr(x, mode)())(np.ones(3), "sum") == 3


def test_a_size_that_is_returned_is_a_python_int():
    f = sb.filter_bucketed({"x": "n"})(lambda x: (x.sum(), x.shape[0]))
    sizes = [f(normal(n))[1] for n in (5, 6)]
    assert [(type(size), size) for size in sizes] == [(int, 5), (int, 6)]


def test_a_static_leaf_must_be_hashable():
    @dataclasses.dataclass
    class Settings:
        k: int

    with pytest.raises(ValueError, match=r"how\['a'\] is a Settings, which is neither"):
        sb.filter_bucketed({"x": "n"})(lambda x, how: x)(normal(3), {"a": Settings(1)})


class Gain(eqx.Module):
    w: jax.Array

    def __call__(self, x, power=1):
        return (self.w * x).sum() ** power

    @sb.filter_bucketed({"x": "n"})
    def method(self, x, power=1):
        return self(x, power)


@pytest.mark.parametrize(
    "wrap", [sb.filter_bucketed({"x": "n"}, static_argnums=1), lambda module: module.method]
)
def test_a_wrapped_module_is_trained_with_the_model_that_holds_it(wrap, compiles):
    model = [wrap(Gain(jnp.float32(2)))]
    step = eqx.filter_grad(lambda model, x: model[0](x, 2))
    gradient = step(model, np.ones(3, np.float32))
    assert jax.tree.leaves(gradient) == [36]
    model = eqx.apply_updates(model, gradient)
    compiles.clear()
    assert (jax.tree.leaves(step(model, np.ones(5, np.float32))), compiles) == ([1900], [])
    assert cloudpickle.loads(cloudpickle.dumps(model))[0](np.ones(2, np.float32)) == 76
