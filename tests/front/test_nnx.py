"""`shapebuckets.nnx.bucketed`, against `nnx.jit`."""

import threading

import jax
import numpy as np
import optax
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb

# Flax may not have caught up with the newest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
bucketed = pytest.importorskip("shapebuckets.nnx").bucketed

ROWS = {"x": "n, _"}
STRICT = {"on_unsupported": "raise"}


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def state(*objects):
    return jax.tree.leaves(nnx.state(objects))


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - 1) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.parametrize("donated", [(), ("model", "optimizer")])
def test_modules_optimisers_and_rngs_are_updated(donated):
    def train(step):
        model = Net()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        return [step(model, optimizer, normal(n, 3)) for n in (9, 16)], state(model, optimizer)

    f = bucketed(ROWS, donate_argnames=donated, **STRICT)(train_step)
    assert_same(train(f), train(nnx.jit(train_step)), 1e-4)
    assert f.stats().compiles == 1


def test_shared_objects_new_attributes_and_returned_modules():
    def tag(first, second, x):
        assert first.norm is second
        first.last_mean = nnx.Variable(second(x).mean() + x.mean())
        return first

    model = Net()
    assert bucketed(ROWS)(tag)(model, model.norm, x=normal(5, 2)) is model
    np.testing.assert_allclose(model.last_mean[...], normal(5, 2).mean(), atol=1e-5)
    np.testing.assert_allclose(model.norm.mean[...], normal(5, 2).mean(0) / 100, atol=1e-6)


def test_the_tools_change_no_state_and_map_changes_it_in_turn():
    f = bucketed(ROWS, **STRICT)(Net.__call__)
    model, twin, xs = Net(), Net(), [normal(n, 3) for n in (3, 5)]
    assert f.warmup(model, xs[0], max_sizes={"n": 8}) == 1
    assert f.explain(model, xs[0]).is_compiled
    assert f.eval_shape(model, xs[0]).shape == (3, 2)
    sb.check(f, [(model, xs[1])])
    assert_same(state(model), state(twin))
    assert_same(f.map(model, sb.each(xs)), [nnx.jit(Net.__call__)(twin, x) for x in xs], 1e-4)
    assert_same(state(model), state(twin))
    assert f.stats().misses == 0


def test_map_runs_in_batches_if_nothing_changes():
    f = bucketed(ROWS, **STRICT)(Net.__call__)
    model, xs = Net(), [normal(n, 3) for n in (3, 5)]
    model.eval()
    assert_same(f.map(model, sb.each(xs)), [model(x) for x in xs])
    assert not f.explain(model, xs[0]).is_compiled
    assert_same(f.map(sb.each([model, model]), xs[0]), [model(xs[0])] * 2)


def test_nnx_transformations_outside_and_other_threads():
    def loss(model, x):
        return (model(x) ** 3).mean()

    def run(f, results):
        model = Net()
        grads = nnx.grad(f)(model, normal(5, 3))
        results.append(
            (
                jax.tree.leaves(grads),
                nnx.jit(lambda m, x: f(m, x))(model, normal(6, 3)),
                state(model),
            )
        )

    f, results = bucketed(ROWS, **STRICT)(loss), []
    thread = threading.Thread(target=run, args=(f, results))
    thread.start()
    thread.join()
    run(nnx.jit(loss), results)
    assert_same(*results, 1e-4)
    assert f.stats().compiles == 2


@pytest.mark.parametrize("inner", [lambda f: f, nnx.jit])
def test_a_lost_update_of_a_module_names_the_way_out(inner):
    f = masked(inner(lambda model, x: model(x)), ROWS)
    with pytest.warns(sb.LostUpdateWarning, match=r"'model'.*shapebuckets\.nnx\.bucketed") as seen:
        [f(Net(), normal(n, 3)) for n in (5, 11)]
    assert [warning.filename for warning in seen] == [__file__]


def test_a_module_that_is_only_read_is_not_reported():
    model = Net()
    model.eval()
    f = masked(nnx.jit(lambda model, x: nnx.remat(Net.__call__)(model, x)), ROWS)
    assert_same(f(model, normal(5, 3)), f.__wrapped__(model, normal(5, 3)))


@pytest.mark.parametrize("ref", [False, True])
def test_state_reaches_the_caller_as_jax_arrays_whatever_is_returned(ref):
    with nnx.var_defaults(ref=ref):
        norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0), momentum=0.5)
    f = bucketed({"x": "n, _"}, returns="numpy")(lambda norm, x: norm(x))
    results = [f(norm, np.ones((n, 3), np.float32)) for n in (5, 6)]
    assert {*map(type, results)} == {np.ndarray}
    assert isinstance(norm.mean.get_raw_value(), jax.Ref if ref else jax.Array)
    assert norm.mean[...].tolist() == [0.75] * 3


def test_map_keeps_a_change_that_only_some_data_leads_to():
    @bucketed({"x": "n"})
    def total(misses, x):
        if not (kept := x[x > 0]).size:
            misses[...] += 1
        return kept.sum()

    misses = nnx.Variable(jax.numpy.int32(0))
    assert total.map(misses, sb.each([np.ones(5), -np.ones(6), -np.ones(7)])) == [5, 0, 0]
    assert misses[...] == 2
