"""A softmax needs one mask, whatever its rows hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, route_of

DIMS = {"scores": "m, n", "v": "n, _"}


def shifted(scores, axis=1):
    return jnp.exp(scores - scores.max(axis, keepdims=True))


PROGRAMS = {
    "attention": lambda scores, v: jax.nn.softmax(scores) @ v,
    "in a jit": lambda scores, v: jax.jit(lambda x: (1.0, jax.nn.softmax(x)))(scores)[1] @ v,
    "normalised late": lambda scores, v: (e := shifted(scores)) @ v / e.sum(1, keepdims=True),
    "summed across rows": lambda scores, v: (jax.nn.softmax(scores).sum(0), shifted(scores).sum()),
    "down columns": lambda scores, v: shifted(scores, 0) @ v,
    "gradient": jax.grad(lambda scores, v: (jax.nn.softmax(scores) @ v).sum(), (0, 1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("odd", [0, np.inf, -np.inf, np.nan])
def test_it_gives_what_jit_does(name, odd):
    scores, v = normal(5, 11) - 50, normal(11, 3)  # padding with 0 would be the maximum
    scores[1], scores[2, 3] = odd, odd
    assert_same(masked(PROGRAMS[name], DIMS)(scores, v), jax.jit(PROGRAMS[name])(scores, v))


def test_a_row_that_may_be_empty_adds_nothing():
    f = masked(lambda x: jax.nn.softmax(x[5:]) @ x[5:])
    assert f(normal(5)) == 0


def test_scores_that_are_broadcast_keep_their_masks():
    def total(x, y):
        return jnp.exp(x - jnp.broadcast_to(x.max(), y.shape)).sum()

    assert masked(total, {"x": "n, _", "y": "n, m"})(np.ones((7, 1)), np.ones((7, 5))) == 35


@pytest.mark.parametrize("name", ["attention", "in a jit"])
def test_only_the_scores_are_masked(name):
    f = masked(PROGRAMS[name], DIMS)
    source = f._engine.compiler.source(route_of(f, normal(5, 11), normal(11, 3)))
    equations = jax.make_jaxpr(source.function())(*source.arguments()).eqns
    selects = (each.invars[2] for each in equations if each.primitive.name == "select_n")
    assert len({each for each in selects if each.aval.shape == (8, 16)}) == 1
