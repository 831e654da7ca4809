"""A result's `PartitionSpec` is spelled as JAX spells it, since programs compare and save them."""

import jax
import numpy as np
import pytest
from jax import P
from meshes import KINDS, mesh_of

import shapebuckets as sb

PROGRAMS = {
    "elementwise": (lambda x: x * 2, None),
    "a length that does not divide": (lambda x: x[1:], None),
    "other ranks": (lambda x: (x.sum(0), x.sum(1)), None),
    "replicated": (lambda x: x + 1, P()),
    "replicated, in full": (lambda x: x + 1, P(None, None)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", [None, P(), P(None, None), P("a"), P("a", None)], ids=str)
def test_specs_are_those_of_jit(kind, given):
    mesh = mesh_of(kind, a=2, b=2)
    xs = [np.ones((n, 4), np.float32) for n in (36, 40, 44, 64)]
    xs = xs if given is None else jax.device_put(xs, jax.NamedSharding(mesh, given))

    def specs(decorator, function, **options):
        f = decorator(**options)(lambda x: function(x))
        return [[repr(y.sharding.spec) for y in jax.tree.leaves(f(x))] for x in xs]

    for name, (function, out) in PROGRAMS.items():
        if mesh.explicit_axes and given and given[0] and "divide" in name:  # JAX refuses that
            continue
        options = {} if out is None else {"out_shardings": jax.NamedSharding(mesh, out)}
        with jax.set_mesh(mesh):
            expected = specs(jax.jit, function, **options)
            dims = {"dims": {"x": "n, _"}, "on_unsupported": "raise"}
            assert specs(sb.bucketed, function, **dims, **options) == expected, name
            with sb.install():
                assert specs(jax.jit, function, **options) == expected, name
