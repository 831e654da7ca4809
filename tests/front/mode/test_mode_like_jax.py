"""Programs that work in plain JAX work the same under the mode, and mostly under the decorator."""

import contextlib
import logging
import signal

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, run_python
from jax.interpreters import mlir
from meshes import mesh_of

import shapebuckets as sb

SIZES = (40, 43, 50, 57)


@pytest.fixture(params=["mode", "decorator"])
def wrap(request):
    """What a program would put around a function of `x`, whose first axis varies."""
    if request.param == "decorator":
        yield sb.bucketed({"x": "n, ..."})
    else:
        with sb.install():
            yield jax.jit


@pytest.mark.parametrize("view", [np.asarray, jax.device_get, np.from_dlpack])
def test_a_donated_array_that_numpy_is_viewing_is_kept(view):
    viewed = view(x := jnp.ones(3) + 1)
    jax.jit(lambda x: 3 * x, donate_argnums=0)(x)
    if x.is_deleted():
        pytest.skip("this JAX deletes it too")
    step = jax.jit(lambda x: 2 * x, donate_argnums=0)
    with sb.install():
        for n in (*SIZES, 64):
            viewed = view(x := jnp.ones(n) + 1)
            assert (step(x).tolist(), x.tolist(), viewed.tolist()) == ([4] * n, [2] * n, [2] * n)


def test_a_donated_array_that_only_dead_code_reads_is_kept():
    step = jax.jit(lambda old, x: (old - x, 2 * x)[1], donate_argnums=0)
    with sb.install():
        for n in (*SIZES, 64):
            step(old := jnp.ones(n), normal(n))
            assert old.tolist() == [1] * n


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_an_array_that_is_donated_and_passed_twice_gets_jaxs_error(donated):
    step = jax.jit(lambda a, b: (a + b, a * b), donate_argnums=donated)
    with sb.install():
        for n in SIZES:
            step(jnp.ones(n), jnp.ones(n))
        with pytest.raises(jax.errors.JaxRuntimeError, match="donate"):
            step(x := jnp.ones(SIZES[-1]), x)


class OutOfTime(Exception):
    pass


def ring(*_):
    raise OutOfTime


def ring_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise OutOfTime


def ring_with_no_arguments(number, frame):
    del number, frame
    raise OutOfTime


def identity_whose_rule(action):
    primitive = jex.Primitive("identity")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda _context, x: [x])
    sb.register_rule(primitive)(lambda _step, x: action() or x)
    return primitive.bind


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", [ring, ring_once, ring_with_no_arguments])
def test_a_signal_handlers_exception_passes_through_masking(wrap, handler):
    with handling(handler) as send:
        identity = identity_whose_rule(send)
        f = wrap(lambda x: identity(x))
        with pytest.raises(OutOfTime):
            [f(normal(n)) for n in SIZES]
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        assert_same(f(normal(50)), jnp.asarray(normal(50)))
        with sb.no_compiles():  # the interrupted bucket was not given up
            f(normal(51))


@pytest.mark.parametrize("run", [0, 1])
def test_a_signal_handlers_exception_passes_through_each_trace(run):
    runs = []
    with handling(ring) as send:
        f = masked(lambda x: (len(runs) == run and send(), runs.append(None), x)[2])
        with pytest.raises(OutOfTime):
            f(normal(9))


def test_a_bug_of_ours_leaves_the_call_to_jax_and_is_logged(bugs):
    identity = identity_whose_rule(lambda: 1 / 0)
    f = jax.jit(lambda x: identity(x))
    with sb.install():
        assert_same([f(normal(n)) for n in SIZES], [jnp.asarray(normal(n)) for n in SIZES])
    assert [(each.levelno, "ZeroDivisionError" in each.getMessage()) for each in bugs] == [
        (logging.WARNING, True)
    ]
    bugs.clear()  # or this test would fail, as any other does


@pytest.mark.parametrize("wrapper", ["sb.install() and jax.jit", "sb.bucketed({'x': 'n'})"])
def test_every_live_array_may_be_deleted(wrapper):
    run_python(f"""
        import jax, numpy as np, shapebuckets as sb
        table = np.full(5000, 2, np.float32)
        f = ({wrapper})(lambda x: x.sum() * table)
        f(np.ones(9, np.float32)), f(np.ones(14, np.float32))  # the mode leaves two to JAX
        for n in (10, 11, 12, 13, 12, 20):
            for _ in range(25):
                assert np.asarray(f(np.ones(n, np.float32)))[0] == 2 * n
            for array in jax.live_arrays():
                array.delete()
            assert np.asarray(f(np.ones(n, np.float32)))[0] == 2 * n
    """)


def test_a_closed_over_array_may_be_deleted_with_every_other():
    run_python("""
        import jax, jax.numpy as jnp, numpy as np, shapebuckets as sb
        sb.install()
        weights = jnp.full(3, 2.0)
        f = jax.jit(lambda x: x.sum() * weights)
        for n in (10, 11, 12):
            f(np.ones(n, np.float32))
        for array in jax.live_arrays():
            array.delete()
        assert f(np.ones(12, np.float32)).tolist() == [24] * 3
    """)


OUT_OF_MEMORY = """
    import resource, warnings
    import jax, jax.numpy as jnp, numpy as np, shapebuckets as sb

    def likeliest(x):
        joint = x
        for _ in range(11):
            joint = joint[..., None] * x
        return jnp.sort(joint, axis=0).max()

    resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))  # 8**12 floats are eight times that
    with warnings.catch_warnings(record=True) as warned:
        f = {}
        print([float(f(np.full(n, 2, np.float32))) for n in (2, 3, 4, 3)], len(warned))
    print(*(each.message for each in warned), sb.compile_report())
"""


@pytest.mark.parametrize(
    ("wrapped", "warnings"),
    [("sb.install([8]) and jax.jit(likeliest)", 0), ("sb.bucketed({'x': 'n'})(likeliest)", 1)],
)
def test_a_call_whose_padding_is_out_of_memory_runs_exactly(wrapped, warnings):
    results, said = run_python(OUT_OF_MEMORY.format(wrapped)).stdout.split("\n", 1)
    assert results == f"{[4096.0] * 4} {warnings}"
    assert "padded arrays do not fit" in said


def test_a_callbacks_arrays_are_committed(wrap):
    seen = []
    f = wrap(lambda x: jax.debug.callback(lambda y: seen.append((y.shape, y.committed)), x))
    for n in SIZES:
        f(normal(n))
    jax.effects_barrier()
    assert seen == [((n,), True) for n in SIZES]


def test_each_mesh_of_one_shape_runs_on_its_own_devices(wrap):
    f = wrap(lambda x: jnp.tanh(x).max())
    for devices in jax.devices()[:2], jax.devices()[2:]:
        with jax.set_mesh(jax.sharding.Mesh(np.array(devices), "d")):
            assert [f(normal(n)).devices() for n in SIZES] == [{*devices}] * len(SIZES)


def test_another_optimization_level_gets_another_executable(wrap):
    f = wrap(lambda x: x.sum())
    for n in SIZES:
        f(normal(n))
    before = jax.config.values["jax_optimization_level"]
    jax.config.update("jax_optimization_level", "O1")
    try:
        with pytest.raises(sb.CompileForbiddenError), sb.no_compiles():
            f(normal(SIZES[-1]))
    finally:
        jax.config.update("jax_optimization_level", before)


def test_the_gradient_of_a_mean_on_a_mesh_is_still_bucketed(wrap):
    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        f = wrap(lambda x: jax.grad(jnp.var)(x))
        for n in SIZES:
            f(normal(n))
        with sb.no_compiles():
            got = f(normal(45))
        np.testing.assert_allclose(got, 2 * (normal(45) - normal(45).mean()) / 45, atol=1e-6)
