"""What a call depends on besides its arrays: the order of keywords, the instance, settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb


@pytest.mark.parametrize("order", ["zam", "maz"])
def test_keywords_arrive_in_the_order_that_jit_gives(order):
    def joined(**parts):
        return jnp.hstack(list(parts.values()))

    values = {"z": normal(3), "a": normal(3, seed=1), "m": 2}
    call = {name: values[name] for name in order}
    f = masked(joined, {"z": "n", "a": "n"}, static_argnames="m")
    assert_same(f(**call), jax.jit(joined, static_argnames="m")(**call))
    assert_same(f(**dict(reversed(call.items()))), f(**call))
    assert f.stats().compiles == 1


@pytest.mark.parametrize("call", [lambda f, x: f(x), lambda f, x: f.map(sb.each([x, x]))[0]])
def test_a_warm_call_follows_a_setting_that_has_changed(call):
    f, x = masked(lambda x: jnp.arange(x.shape[0]).sum()), sb.Padded(normal(5), "n")
    assert [call(f, x).dtype for _ in range(2)] == [np.int32] * 2
    with jax.enable_x64(True):
        assert call(f, x).dtype == np.int64


def test_map_runs_each_instance_as_itself():
    class Shifted:
        def __init__(self, by):
            self.by = by

        @sb.bucketed({"x": "n"})
        def peak(self, x):
            return x.max() + self.by

    one, two, x = Shifted(1), Shifted(20), np.arange(5)
    assert Shifted.peak.map(sb.each([one, two, one, two]), x) == [5, 24, 5, 24]
    assert Shifted.peak.map(sb.each([two, one, two]), sb.each([x, x[:3], x[:2]])) == [24, 3, 21]


@pytest.mark.parametrize(
    ("name", "context", "value"),
    [
        ("jax_enable_x64", jax.enable_x64, True),
        ("jax_threefry_partitionable", jax.threefry_partitionable, False),
    ],
)
def test_a_setting_that_was_global_and_is_now_a_context(name, context, value):
    def function(x):
        return jnp.arange(x.shape[0]).sum() + jax.random.randint(jax.random.key(0), (3,), 0, 999)

    f = masked(function)
    jax.config.update(name, value)
    try:
        f(normal(5))
    finally:
        jax.config.update(name, not value)
    with context(value):
        assert_same(f(normal(20)), jax.jit(function)(normal(20)))
