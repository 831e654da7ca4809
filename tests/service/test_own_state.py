"""A model that changes its weights, or JAX's settings, after its warm-up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hosted_models import Ready

import shapebuckets as sb

X = np.ones(3, "f4")
KINDS = {"decorated": sb.bucketed({"x": "n"}), "jit": jax.jit, "eager": lambda f: f}


def scaled(w, x):
    return jnp.sum(x) * w.sum()


def ready_with(kind, state, **changes):
    function = KINDS[kind](lambda w, x: scaled(w["scale"], x))

    def run(x):
        with jax.default_matmul_precision(state.get("precision")):
            return function({"scale": state["w"]}, x)

    return Ready(run, **changes)


@pytest.mark.parametrize("changes", [{}, {"dims": {"x": "_"}, "example": {"x": X}}])
@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_are_moved_to_a_named_device_are_served(kind, changes):
    limits = {"max_sizes": {}} if changes and kind != "decorated" else {}
    ready = ready_with(kind, state := {"w": jnp.ones(1)}, **changes, **limits)
    for value, device in enumerate([*jax.devices()[:2], jax.devices()[0]], 5):
        state["w"] = jax.device_put(np.float32([value]), device)
        assert ready.answers([{"x": X}] * 2) == [3 * value] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_key_that_is_moved_with_the_weights_is_served(kind):
    function = KINDS[kind](lambda key, x: jnp.sum(x) + jax.random.uniform(key))
    state = {"key": jax.random.key(0)}
    ready = Ready(lambda x: function(state["key"], x))
    state["key"] = jax.device_put(jax.random.key(1), jax.devices()[0])
    assert ready.answers([{"x": X}]) == [3 + jax.random.uniform(jax.random.key(1))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": jnp.ones(1, jnp.bfloat16)}, "bfloat16"),
        ({"w": jnp.ones((1, 1))}, "number of axes"),
        ({"precision": "highest"}, "precision"),
    ],
)
def test_a_compile_that_its_own_state_causes_is_the_servers_fault(kind, change, cause, caplog):
    ready = ready_with(kind, state := {"w": jnp.ones(1)})
    before = state.copy()
    state |= change
    assert ready(x=X) == 500
    assert cause in caplog.text
    state.clear()
    state |= before
    assert ready(x=X) == 3


def test_a_cleared_cache_is_the_servers_fault():
    function = sb.bucketed({"x": "n"})(lambda x: x.sum())
    ready = Ready(lambda x: function(x))
    function.clear_cache()
    assert ready(x=X) == 500


def test_a_static_parameter_and_an_undeclared_length_are_the_clients():
    power = sb.bucketed({"x": "n"}, static_argnames="k")(lambda x, y, k: x**k + y.sum())

    def run(x, y, k=2):
        return power(x, y, k)

    ready = Ready(run, example={"x": X, "y": X}, parameters={"k": int})
    assert ready({"k": 3}, x=X, y=X) == ready(x=X, y=X[:2]) == 400
