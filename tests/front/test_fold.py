import gc
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import metric, normal

import shapebuckets as sb


def test_summing_a_range():
    assert sb.fold(lambda total, item: total + item, 0, iter(range(10))) == 45
    assert sb.fold(lambda total, item: total + item, 7, []) == 7


@pytest.mark.parametrize("dims", ["n, _", None])
def test_batches_of_any_size_in_order(dims, compiles):
    def step(state, x):
        return state * 0.5 + x.sum(0) + x.shape[0]

    batches = [normal(n, 2, seed=i) for i, n in enumerate([16, 16, 12, 0, 16, 9, 3])]
    expected = np.zeros(2, np.float32)
    for batch in batches:
        expected = step(expected, batch)
    for _epoch in range(2):
        state = sb.fold(step, np.zeros(2, np.float32), iter(batches), dims)
        assert isinstance(state, jax.Array)
        np.testing.assert_allclose(state, expected, rtol=1e-5)
    assert len(compiles) <= 4


def test_it_is_lazy():
    seen = []

    def items():
        for i in range(5):
            jax.effects_barrier()
            assert seen == list(range(i))
            yield i

    sb.fold(lambda state, i: jax.debug.callback(lambda v: seen.append(int(v)), i), None, items())
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]


def test_a_bucketed_step_keeps_its_growing_state_padded():
    @sb.bucketed({"state": "n", "x": "m"}, returns="padded", donate_argnames="state")
    def collect(state, x):
        return jnp.concatenate([state, x])

    pieces = [normal(n) for n in (3, 0, 4, 7, 1)]
    result = sb.fold(collect, np.zeros(0, np.float32), pieces)
    np.testing.assert_array_equal(np.asarray(result), np.concatenate(pieces))


def test_a_dropped_step_takes_its_executables_with_it():
    def add(state, x):
        return state + x

    name = f"fold({add.__qualname__})"
    sb.fold(add, 0.0, [1.0])
    assert metric("executables", function=name) == 1
    del add
    gc.collect(), gc.collect()
    assert metric("executables", function=name) is None


def test_a_builtin_is_a_step_and_a_method_sees_its_instance_as_it_is_now():
    class Trainer:
        def step(self, total, x):
            return total + self.rate * x

    trainer = Trainer()
    for trainer.rate in (1, 0):
        assert sb.fold(trainer.step, 0, range(10)) == 45 * trainer.rate
    assert sb.fold(operator.add, 0, range(10)) == 45
