"""What the rules must get right on a GPU or a TPU, checked with no such device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, prepared
from helpers import assert_same, masked, normal
from jax import lax

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._errors import CannotMask
from shapebuckets._masking.program import MaskedProgram
from shapebuckets._masking.table import add_guards
from shapebuckets._sizes.expr import Var
from shapebuckets._sizes.region import Bucket
from shapebuckets._tracing.jaxprs import nested
from shapebuckets._tracing.trace import ArrayType, trace


def masked_program(function, specs, arguments):
    """The masked program for a call, traced with room for 16 along each varying axis."""
    sizes, inputs = {}, []
    for spec, array in zip(specs, arguments, strict=True):
        axes = dict(zip(range(array.ndim), spec.split(", ") if spec else (), strict=False))
        axes = {axis: name for axis, name in axes.items() if name != "_"}
        sizes |= {name: array.shape[axis] for axis, name in axes.items()}
        shape = (Var(axes[i]) if i in axes else size for i, size in enumerate(array.shape))
        inputs.append(ArrayType(tuple(shape), array.dtype, False))
    rungs = dict.fromkeys(sizes, 16)
    traced = trace(lambda leaves, _: function(*leaves), inputs, sizes, add_guards)
    program = MaskedProgram(traced, {}, Bucket(tuple(rungs.items())))
    leaves = [jax.ShapeDtypeStruct(each.shape_at(rungs), each.dtype) for each in inputs]
    return jax.jit(program).trace(program.size_arguments.structs(), [], leaves)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_top_k_is_right_on_a_backend_that_ranks_every_nan_first(dtype, monkeypatch):
    bind = _jax.bind

    def bind_with_nan_first(primitive, arrays, params):
        if primitive is lax.top_k_p:
            arrays = [jnp.where(jnp.isnan(x), np.nan, x) for x in arrays]
        return bind(primitive, arrays, params)

    monkeypatch.setattr(_jax, "bind", bind_with_nan_first)
    x = normal(11, 2).astype(dtype)
    x[2:, 0] = -np.inf
    f = masked(lambda x: lax.top_k(x, 4, axis=0), {"x": "n, _"})
    assert_same(f(x), lax.top_k(x, 4, axis=0))


def test_top_k_reaches_the_nans_that_rank_below_minus_infinity():
    x = np.array([0xFFC00000, 0xFF800000, 0xFFFFFFFF, 0, 0xFFC00001], np.uint32).view(np.float32)
    sb.check(masked(lambda x: lax.top_k(x, 5)[1]), [(x,)])


def spectrum(x):
    return jnp.linalg.eigvalsh(jnp.diag(x))


def test_a_branch_for_another_platform_matters_only_when_compiling_for_it():
    def function(x):
        return lax.platform_dependent(x, cpu=jnp.sort, cuda=jnp.sort, default=spectrum)

    sb.check(masked(function), [(normal(n),) for n in (9, 16)])
    with pytest.raises(CannotMask, match="eigh"):
        masked_program(function, ["n"], [normal(9)]).lower(lowering_platforms=["tpu"])


def test_a_branch_for_this_platform_falls_back():
    f = sb.bucketed({"x": "n"})(lambda x: lax.platform_dependent(x, tpu=jnp.sort, default=spectrum))
    assert f.explain(normal(9)).fallback.reason == "eigh"


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(_jax, "default_platform", lambda: "cuda")


def loops_in(function):
    jaxpr = masked_program(function, ["n"], [normal(11)]).jaxpr
    equations = [equation for each in nested(jaxpr) for equation in each.eqns]
    return [e for e in equations if e.primitive.name in ("scan", "while")]


def running_tanh(unroll):
    return lambda x: lax.scan(lambda c, v: (jnp.tanh(c + v), c), 0.0, x, unroll=unroll)


def test_a_varying_scan_runs_its_true_steps_in_unrolled_groups():
    (single,) = loops_in(running_tanh(1))
    groups, rest = loops_in(running_tanh(4))
    assert {loop.primitive.name for loop in (single, groups, rest)} == {"while"}
    calls = [e for e in groups.params["body_jaxpr"].eqns if e.params.get("name") == "advance"]
    assert len(calls) == 4


@pytest.mark.usefixtures("on_a_gpu")
def test_on_a_gpu_a_varying_scan_has_a_fixed_length_unless_steps_must_not_repeat():
    (loop,) = loops_in(running_tanh(4))
    assert (loop.primitive.name, loop.params["length"], loop.params["unroll"]) == ("scan", 16, 4)
    (loop,) = loops_in(lambda x: lax.scan(lambda c, v: (c, jax.debug.print("{}", v)), 0, x))
    assert loop.primitive.name == "while"


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("name", ["scan unrolled", "scan gradient", "scan no steps", "map"])
def test_a_scan_of_fixed_length_gives_the_same_answer(name):
    function, dims, calls = prepared(name)
    sb.check(masked(function, dims), calls, rtol=2e-4, atol=2e-4)
