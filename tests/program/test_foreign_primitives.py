"""Other libraries' primitives are replaced by what `jit` lowers them to, or left alone."""

import sys
import types

import equinox.internal as eqxi
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir

from shapebuckets import _jax
from shapebuckets._program.foreign import expand_foreign
from shapebuckets._program.jaxprs import nested

X = np.arange(1.0, 6.0, dtype=np.float32)


def primitive(lowered, impl=None, platform=None):
    made = jex.Primitive("foreign")
    made.def_abstract_eval(lambda x: x)
    if impl:
        made.def_impl(impl)
    if lowered:
        mlir.register_lowering(made, mlir.lower_fun(lowered, multiple_results=False), platform)
    return made


def expanded(function, has_rule=lambda _: False):
    jaxpr = jax.make_jaxpr(function)(X)
    return jaxpr, expand_foreign(jaxpr, has_rule)


def foreign_in(jaxpr):
    return [e for each in nested(jaxpr) for e in each.eqns if not _jax.is_own(e.primitive)]


def assert_expands(function):
    before, after = expanded(function)
    assert foreign_in(before)
    assert not foreign_in(after)
    assert after.effects == before.effects
    (result,) = jax.jit(jex.jaxpr_as_fun(after))(X)
    np.testing.assert_allclose(result, jax.jit(function)(X), rtol=1e-6)


centre = primitive(lambda x: x - x.mean() + np.arange(5, dtype=np.float32)).bind


def with_derivative(kind):
    function = kind(lambda x: centre(x))
    if kind is jax.custom_jvp:
        function.defjvp(lambda x, t: (centre(*x), *t))
    else:
        function.defvjp(lambda x: (centre(x), None), lambda _, g: (g,))
    return function


def equinox_loop(x):
    def total(row):
        def step(state):
            return state[0] + 1, state[1].at[state[0]].set(row * state[0])

        options = {"max_steps": 4, "kind": "checkpointed", "buffers": lambda state: state[1]}
        return eqxi.while_loop(lambda s: s[0] < row, step, (0, jnp.zeros(4)), **options)[1].sum()

    return jax.vmap(total)(x)


PLACES = {
    "top": centre,
    "jit": jax.jit(lambda x: centre(x)),
    "remat": jax.checkpoint(lambda x: centre(x)),
    "scan": lambda x: lax.scan(lambda c, _: (centre(c), None), x, length=2)[0],
    "while": lambda x: lax.while_loop(lambda c: centre(c)[0] > -3, lambda c: centre(c), x),
    "cond": lambda x: lax.cond(x[0] > 0, lambda y: centre(y), jnp.sin, x),
    "custom_jvp": with_derivative(jax.custom_jvp),
    "custom_vjp": with_derivative(jax.custom_vjp),
    "linear solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: centre(b)),
    "another primitive": primitive(lambda x: 2 * centre(x)).bind,
    "equinox": equinox_loop,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_primitive_is_expanded_wherever_it_is(place):
    assert_expands(PLACES[place])


@pytest.mark.parametrize("impl", [None, np.cos, jnp.cos, lambda x: 1 / 0])
def test_the_lowering_counts_and_the_impl_does_not(impl):
    assert_expands(primitive(jnp.sin, impl).bind)


def test_a_lowering_for_this_backend_comes_before_the_general_one():
    made = primitive(jnp.sin)
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(made, mlir.lower_fun(jnp.cos, multiple_results=False), platform)
    assert_expands(made.bind)


def lowered_by_hand():
    made = primitive(None, impl=jnp.sin)
    mlir.register_lowering(made, lambda _context, x: [x])
    return made


KEPT = {
    "no lowering": primitive(None, impl=jnp.sin),
    "lowered by hand": lowered_by_hand(),
    "for another backend": primitive(jnp.sin, platform="tpu"),
    "NumPy": primitive(np.sin),
    "raises": primitive(lambda x: 1 / 0),
    "another shape": primitive(jnp.sum),
    "another dtype": primitive(jnp.isnan),
    "an undeclared effect": primitive(lambda x: (jax.debug.print("{}", x), x)[1]),
    "JAX's own": lax.cumsum_p,
}


@pytest.mark.parametrize("kind", KEPT)
def test_with_nothing_to_expand_the_jaxpr_is_returned_as_it_is(kind):
    params = {"axis": 0, "reverse": False} if kind == "JAX's own" else {}
    before, after = expanded(jax.jit(lambda x: KEPT[kind].bind(x, **params)))
    assert after is before


def test_a_primitive_with_a_rule_is_kept():
    before, after = expanded(centre, has_rule=lambda _: True)
    assert after is before


def test_a_primitive_that_binds_itself_is_still_there():
    made = primitive(lambda x: made.bind(x))
    assert len(foreign_in(expanded(made.bind)[1])) == 1


def test_the_new_equations_point_at_the_line_that_bound_the_primitive():
    before, after = expanded(lambda x: primitive(lambda y: lax.sin(y)).bind(x))
    lines = {_jax.equation_frames(e)[0] for each in nested(after) for e in each.eqns}
    assert lines == {_jax.equation_frames(before.eqns[0])[0]}


def test_a_primitive_in_a_module_that_jax_imports_late_is_its_own(monkeypatch):
    late = types.ModuleType("jax._src.late")
    late.late_p = jex.Primitive("late")
    assert not _jax.is_own(late.late_p)
    monkeypatch.setitem(sys.modules, late.__name__, late)
    assert _jax.is_own(late.late_p)
