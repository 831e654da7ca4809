"""`jax.debug.print` prints what it would under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masked, normal
from jax import lax

import shapebuckets as sb
from shapebuckets._masking.operand import Operand
from shapebuckets._masking.rules.callbacks import at_true_shapes
from shapebuckets._masking.size import Sizes
from shapebuckets._sizes.expr import Var
from shapebuckets._sizes.region import Region


def show(text, *values, **named):
    jax.debug.print(text, *values, ordered=True, **named)


PRINTERS = {
    "arrays": lambda x: show("{} {rest} {n}", x, rest={"a": x[1:, None], "b": "text"}, n=x.size),
    "fields": lambda x: show("{0.shape} {0!r} {1:.2f}", x.astype(jnp.bfloat16), x.max()),
    "unordered": lambda x: jax.debug.print("{}", x[: x.size - 5]),
    "in a loop": lambda x: lax.scan(lambda c, v: (c + v, show("{}", c)), x, x)[0],
    "in a branch": lambda x: lax.cond(x[0] > 0, lambda: show("{}", x), lambda: None),
    "under a gradient": jax.grad(lambda x: (show("{}", x), x.sum())[1]),
}


@pytest.mark.parametrize("name", PRINTERS)
def test_it_prints_what_jit_prints_with_one_compile(name, capsys, compiles):
    def printed(function):
        for n in (5, 7, 8):
            jax.block_until_ready(function(np.arange(n, dtype=np.float32) + n - 6))
            jax.effects_barrier()
        return capsys.readouterr().out

    expected = printed(jax.jit(PRINTERS[name]))
    compiles.clear()
    assert printed(masked(lambda x: PRINTERS[name](x))) == expected != ""
    assert len(compiles) == 1


def test_a_varying_array_of_keys_falls_back():
    f = sb.bucketed({"x": "n"})(lambda x: show("{}", jax.random.split(jax.random.key(0), x.size)))
    assert "key_data" in f.explain(normal(5)).fallback.detail


def test_results_are_checked_against_their_true_shapes_and_padded():
    n = Sizes(Region({"n": (1, 4)}, ()), {}, {"n": jnp.int32(3)}).resolve(Var("n"))
    x = Operand(jnp.arange(1, 5), (n,))
    on_host, arrays = at_true_shapes(lambda v: [v[::-1], v.sum()], [x], [(n,), ()])
    assert [each.tolist() for each in on_host(*arrays)] == [[3, 2, 1, 0], 6]
    on_host, arrays = at_true_shapes(lambda v: [np.ones(4)], [x], [(n,)])
    with pytest.raises(RuntimeError, match=r"returned shape \(4,\), but declared \(3,\)"):
        on_host(*arrays)
