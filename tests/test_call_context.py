"""What a call depends on besides its arrays: the order of keywords, the instance, settings."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, masked, normal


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
