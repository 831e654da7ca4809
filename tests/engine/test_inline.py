"""A light program runs in its caller's thread."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, run_python
from jax import lax

import shapebuckets as sb
from shapebuckets._jax.inline import running_inline

DIMS = {"x": "n, _"}


def runs_inline(function, rows=11, **options):
    f = sb.bucketed(DIMS, **options)(function)
    route, _ = f._engine.outline(f._take_apart((normal(rows, 8),), {}))
    return f._engine.compiler.source(route).runs_inline


def test_it_is_chosen_for_light_runs_unless_they_return_padded_arrays():
    assert runs_inline(jnp.tanh)
    assert runs_inline(lambda x: x.sum(), returns="numpy")
    assert runs_inline(lambda x: x.sum())
    assert not runs_inline(lambda x: x.sum(), rows=10**5)
    assert not runs_inline(jnp.tanh, returns="padded")


def test_a_run_that_may_be_long_is_left_to_xla():
    def pairs(x):
        return (x[:, None] - x).sum(0)

    def repeated(steps):
        return lambda x: lax.scan(lambda y, _: (jnp.sin(y), None), x, length=steps)[0]

    def until_small(x):
        return lax.while_loop(lambda y: y.max() > 1e-3, lambda y: y / 2, x)

    assert [runs_inline(pairs, rows) for rows in (11, 1000)] == [True, False]
    assert [runs_inline(pairs, n, returns="numpy") for n in (1000, 5000)] == [True, False]
    assert [runs_inline(repeated(steps)) for steps in (3, 10**6)] == [True, False]
    assert not runs_inline(jax.jit(until_small), returns="numpy")


def test_it_waits_for_an_argument_that_is_not_ready():
    def shift(x, by):
        return x + by[0, 0]

    f, x = masked(shift, DIMS), normal(11, 8)
    slow = jax.jit(lambda a: jnp.linalg.matrix_power(a / 20, 16))
    for _ in range(3):
        by = slow(normal(400, 400))[:1, :1]
        assert_same(f(x, by), shift(x, by))


def test_a_program_for_several_devices_still_runs():
    split = jax.NamedSharding(
        jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )
    with running_inline():
        assert jax.jit(lambda x: x.sum())(jax.device_put(np.ones(4000, "f4"), split)) == 4000


PROGRAM = """
    import json, sys
    import jax, jax.numpy as jnp, numpy as np, shapebuckets as sb
    from shapebuckets._engine.compiling import disk

    sb.enable_disk_cache(sys.argv[1])
    disk._library_digest = lambda: sys.argv[2]
    f = sb.bucketed({"x": "n, _"}, returns="numpy")(lambda x: jnp.sin(x @ x.T).sum(0))
    x = jax.block_until_ready(jnp.ones((1024, 64)))
    result = f(x)
    (entry,) = f._engine.compiler.cache._entries.values()
    size = jax.block_until_ready(jnp.array([1024]))
    are_ready = [entry.executable.compiled(size, x)[0].is_ready() for _ in range(5)]
    print(json.dumps([float(result[0]), all(are_ready), f._engine.tally.disk_hits]))
"""


def test_jax_runs_it_inline_whether_it_was_compiled_or_loaded(tmp_path):
    """After an upgrade of the library it is loaded through JAX's own key, and not the shortcut."""
    for library, disk_hits in ("old", 0), ("old", 1), ("new", 1):
        said = json.loads(run_python(PROGRAM, tmp_path, library).stdout)
        assert said == [pytest.approx(1024 * np.sin(64), rel=1e-4), True, disk_hits]
