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
from shapebuckets._program.jaxprs import nested


class Lowering(Exception):
    pass


def masked_program(function, dims, arguments):
    """The traced program that a call would compile."""

    def stop(traced, **_):
        raise Lowering(traced)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Traced, "lower", stop)
        with pytest.raises(Lowering) as caught:
            masked(function, dims)(*arguments)
    return caught.value.args[0]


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
        masked_program(function, None, [normal(9)]).lower(lowering_platforms=("tpu",))


def test_a_branch_for_this_platform_falls_back():
    f = sb.bucketed({"x": "n"})(lambda x: lax.platform_dependent(x, tpu=jnp.sort, default=spectrum))
    assert f.explain(normal(9)).fallback.reason == "eigh"


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(_jax, "default_platform", lambda: "cuda")


def loops_in(function):
    jaxpr = masked_program(function, None, [normal(11)]).jaxpr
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


def test_cudnn_attention_falls_back_with_the_way_out(monkeypatch):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *_, **__: None)

    def attend(x):
        return jax.nn.dot_product_attention(x, x, x, implementation="cudnn")

    f = sb.bucketed({"x": "_, n, _, _"})(attend)
    fallback = f.explain(normal(1, 11, 2, 8).astype(jnp.bfloat16)).fallback
    assert fallback.reason == "dot_product_attention_fwd_wrapper"
    assert 'implementation="xla"' in fallback.detail

    g = sb.bucketed({"x": "_, n, _, _"})(
        lambda x: jax.nn.dot_product_attention(x, x, x, implementation="xla")
    )
    sb.check(g, [(normal(1, n, 2, 8),) for n in (11, 13)], rtol=2e-4, atol=2e-4)
    assert g.explain(normal(1, 12, 2, 8)).method == "symbolic"


def lowering_error(traced, platform):
    try:
        traced.lower(lowering_platforms=(platform,))
    except NotImplementedError as error:
        return str(error)
    return None


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("name", CASES)
def test_a_case_lowers_for_cuda_and_tpu_wherever_plain_jit_does(name):
    function, dims, calls = prepared(name)
    program = masked_program(function, dims, calls[-1])
    for platform in ("cuda", "tpu"):
        if error := lowering_error(program, platform):
            assert error == lowering_error(jax.jit(function).trace(*calls[-1]), platform)
