"""Only named functions may hash a size or hear that it differs, whatever a module is called."""

import importlib.util

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, masked, normal
from jax import lax

import shapebuckets as sb

pytestmark = pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")

SOURCE = """
def _apply_recipe(x):
    return x * {10: 2.0}.get(x.size, 1.0)

def definitely_equal(x):
    return x * (2.0 if x.size == 10 else 1.0) + isinstance(x.size, int)
"""


@pytest.mark.parametrize(
    "name", ["einops.einops", "jax._src.core", "numpy.mine", "abc", "shapebuckets.mine"]
)
def test_a_users_module_is_not_trusted_for_its_name(name, tmp_path):
    path = tmp_path / f"{name.replace('.', '/')}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for function in (module._apply_recipe, module.definitely_equal):
        f = sb.bucketed({"x": "n"})(jax.checkpoint(function))  # so that JAX is what calls it
        for n in (11, 10):
            assert_same(f(normal(n)), jax.jit(function)(normal(n)))


class Total(nn.Module):
    def __call__(self, total, row):
        return total + row, total


NAMED = {
    "linspace": lambda x: jnp.linspace(0, 1, x.size),
    "samplers": lambda x: [
        draw(jax.random.key(0), shape=x.shape)
        for draw in (jax.random.normal, jax.random.uniform, jax.random.gumbel)
    ],
    "einops": lambda x: einops.reduce(einops.repeat(x, "n -> n k", k=2), "n k -> n", "sum"),
    "flax scan": lambda x: nn.scan(Total)().apply({}, 0.0, x),
    "flax vmap": lambda x: nn.vmap(Total, variable_axes={}, split_rngs={})().apply({}, x, x),
    "scan": lambda x: lax.scan(lambda c, pair: (c, pair[0] + pair[1]), 0.0, (x, x)),
    "vmap": lambda x: jax.vmap(jnp.add)(x, x),
    "vmap over sizes that are equal from 2 up": lambda x: jax.vmap(jnp.add)(
        jnp.concatenate([x[:1], x[1:-1]]), x[:-1]
    ),
    "stack": lambda x: jnp.stack([x, x]),
    "lexsort": lambda x: jnp.lexsort([x, x]),
    "tile": lambda x: jnp.tile(jnp.ones(2), x.size),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_named_function_stays_symbolic(name):
    f = masked(NAMED[name])
    for n in (10, 12):
        assert_same(f(normal(n)), jax.jit(NAMED[name])(normal(n)))
    assert f.stats().compiles == 1


def test_keys_that_collide_in_a_jax_cache_leave_no_guard():
    """Each trace adds a key to `vmap`'s cache. About one in fifty meets the concrete trace's."""
    double = jax.jit(lambda row: 2 * row)
    for _ in range(150):
        assert not masked(lambda x: jax.vmap(double)(x)).explain(normal(11)).guards


@pytest.mark.parametrize(
    "check",
    [lambda x, y: jnp.lexsort([x, y]), lambda x, y: nn.scan(Total)().apply({}, 0.0, (x, y))],
)
def test_a_check_that_sizes_agree_may_be_caught(check):
    def function(x):
        try:
            jax.eval_shape(check, x, jnp.ones(10))
        except (ValueError, TypeError) as error:
            return x * ("shape" in str(error) or "Inconsistent" in str(error))
        return -x

    f = sb.bucketed({"x": "n"})(function)
    for n in (11, 10):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))
