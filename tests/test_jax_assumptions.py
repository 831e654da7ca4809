"""One test for each private name and version difference in `shapebuckets._jax`."""

import inspect
import operator
import pkgutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax import lax
from jax.experimental.layout import Format, Layout

from shapebuckets import _jax
from shapebuckets._arguments.leaves import fingerprints
from shapebuckets._jax import caches, devices, forwarding, patches, transforms
from shapebuckets._sizes.expr import Var
from shapebuckets._tracing.jaxprs import nested
from shapebuckets._tracing.symbolic.session import Session, Specialization
from shapebuckets._tracing.symbolic.symbols import SymbolicInt


@pytest.fixture
def n():
    return SymbolicInt(Var("n"), Session({"n": 11}, Specialization.NONE, ()))


def test_an_executable_shows_whether_it_closes_over_a_ref():
    ref = jax.new_ref(jnp.zeros(()))
    closure = jax.jit(lambda: jax.jit(lambda: ref[...])()).lower()
    others = jax.jit(lambda given: given[...]).lower(ref), jax.jit(jnp.sin).lower(1.0)
    assert _jax.closes_over_a_ref(closure.compile())
    assert not any(_jax.closes_over_a_ref(each.compile()) for each in others)


def test_the_key_changes_with_each_setting():
    contexts = [
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.default_device(jax.devices("cpu")[1]),
        jax.threefry_partitionable(False),
        jax.disable_jit(),
    ]
    keys = {_jax.jit_key()}
    for context in contexts:
        with context:
            keys.add(_jax.jit_key())
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))):
        keys.add(_jax.jit_key())
    assert len(keys) == len(contexts) + 2


def test_contexts_carry_over_to_another_thread_and_are_undone():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    outside, seen = _jax.jit_key(), []
    with jax.enable_x64(True), jax.disable_jit(), jax.set_mesh(mesh):
        inside, contexts = _jax.jit_key(), _jax.captured_contexts()

    def work():
        with contexts():
            seen.extend([_jax.jit_key(), _jax.jit_is_disabled()])
        seen.append(_jax.jit_key())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [inside, True, outside]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_any_transformation_is_noticed(transform):
    seen = []
    transform(lambda x: seen.append(_jax.outside_any_trace()) or x)(jnp.ones(2))
    assert (seen, _jax.outside_any_trace()) == ([False], True)


def test_fingerprints_tell_types_and_placements_apart():
    arrays = [jnp.ones(2), jnp.ones(3), jnp.full(2, 1.0), jnp.ones(2, int)]
    arrays += [jax.device_put(jnp.ones(2), device) for device in jax.devices("cpu")[:2]]
    assert {type(array) for array in arrays} == {_jax.ArrayImpl}
    assert len({*fingerprints([*arrays, jnp.zeros(2)])}) == len(arrays)


def test_a_weak_array_is_made_without_a_compile(compiles):
    like = jax.device_put(normal(4))
    array = _jax.array_maker(_jax.ShapedArray((2,), np.float32, True), like)(normal(4)[::2])
    assert (array.weak_type, array.committed, compiles) == (True, False, [])
    np.testing.assert_array_equal(array, normal(4)[::2])
    assert not jax.jit(lambda x: _jax.with_weak_type(x, False))(array).weak_type


def test_the_compile_event_fires_once_on_the_compiling_thread(compiles):
    assert _jax.COMPILE_EVENT == "/jax/core/compile/backend_compile_duration"
    jax.jit(lambda x: x + 1)(normal(3))
    assert len(compiles) == 1


def test_jax_takes_our_symbol_as_a_size_and_as_a_weak_scalar(n):
    def function(x):
        return jnp.einsum("nd,ne,nf->n", x, x, x), x.astype(jnp.bfloat16) * (0.5 * n), jnp.add(n, 1)

    summed, scaled, count = jax.eval_shape(function, jax.ShapeDtypeStruct((n, 3), np.float32))
    assert (summed.shape, scaled.dtype, count.weak_type) == ((n,), jnp.bfloat16, True)


def test_only_our_symbol_may_be_a_padding_or_an_fft_length(n):
    def convolve(low):
        return lax.conv_general_dilated(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 1)), (1,), [(low, 0)])

    assert jax.eval_shape(lambda: convolve(n)).shape[-1] == n + 4
    assert jax.eval_shape(lambda: jnp.fft.fft(jnp.ones(4), n + 4)).shape == (n + 4,)
    with pytest.raises(ValueError, match="padding"):
        convolve(1.5)


def test_wrapped_indices_take_our_symbol_and_are_otherwise_unchanged(n):
    def take(x):
        return jnp.take(x, jnp.array([-1, 7]), mode="wrap")

    assert jax.eval_shape(take, jax.ShapeDtypeStruct((n,), np.float32)).shape == (2,)
    np.testing.assert_array_equal(take(jnp.arange(5)), [4, 2])


def test_a_symbol_that_has_outlived_its_trace_is_an_int_to_the_patches(n):
    n.session.close()
    shape = jax.eval_shape(lambda: jnp.fft.fft(jnp.ones(4), n)).shape
    assert (shape, type(shape[0])) == ((11,), int)


def test_a_patch_leaves_alone_the_module_that_it_borrows_from():
    for name in patches.FOR_SYMBOLS:
        patched = pkgutil.resolve_name(name)
        assert inspect.signature(patched) == inspect.signature(patched.__wrapped__)
    assert pkgutil.resolve_name("jax._src.numpy.fft:operator.index").__wrapped__ is operator.index


def test_a_patched_helper_is_not_taken_for_the_users_code():
    assert _jax.equation_frames(jax.make_jaxpr(lambda: jnp.arange(3))().eqns[0])[0][0] == __file__


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_range_of_narrow_floats_rounds_as_under_jit(dtype):
    def ranges(x):
        n = x.shape[0]
        return (
            jnp.arange(1, 7 * n, 7, dtype),
            jnp.arange(3, n, 1, dtype),
            jnp.arange(3, n, None, dtype),
        )

    def on_data(k):
        return jnp.arange(1, k, 7, dtype), jnp.arange(3, k, None, dtype)

    assert_same(masked(ranges)(normal(3000)), jax.jit(ranges)(normal(3000)), tolerance=0)
    assert_same(masked(on_data, {})(3000), jax.jit(lambda: on_data(3000))(), tolerance=0)


def test_own_primitives_and_composites():
    jaxpr = jax.make_jaxpr(jnp.searchsorted)(jnp.ones(3), jnp.ones(2))
    primitives = {equation.primitive for each in nested(jaxpr) for equation in each.eqns}
    assert primitives <= _jax.own_primitives()
    assert "call_hi_primitive" not in {primitive.name for primitive in primitives}


def test_equations_rebind_and_know_their_source():
    w = jnp.ones(2)

    def scanned(xs):
        return lax.scan(lambda c, x: ((c[0] + w @ w, c[1] * x), x), (0.0, 1.0), xs)

    closed = jax.make_jaxpr(scanned)(jnp.ones(3))
    jaxpr, consts = _jax.open_jaxpr(closed)
    (equation,) = [each for each in jaxpr.eqns if each.primitive.name == "scan"]
    assert _jax.is_jaxpr(equation.params["jaxpr"])
    assert (_jax.scan_arity(equation.params), len(consts)) == ((1, 2), 1)
    assert _jax.equation_frames(equation)[0][0] == __file__
    with _jax.equation_context(equation):
        assert _jax.bind(equation.primitive, [w, 0.0, 1.0, jnp.ones(3)], equation.params)[0] == 6


def test_the_default_platform_is_the_one_that_picks_a_branch():
    branches = {_jax.default_platform(): lambda: 1, "default": lambda: 0}
    assert jax.jit(lambda: lax.platform_dependent(**branches))() == 1


def test_threefry_is_recognised():
    kinds = [
        _jax.is_threefry(jax.random.key(0, impl=impl).dtype) for impl in ("threefry2x32", "rbg")
    ]
    assert kinds == [True, False]


@pytest.mark.parametrize(
    ("transform", "is_eager"),
    [(jax.vmap, True), (jax.hessian, True), (lambda f: jax.jit(jax.vmap(f)), False)],
)
def test_transformations_can_be_taken_off_a_value_and_put_back(transform, is_eager):
    def rewrapped(x):
        transformation = transforms.Transformation()
        (value, constant), (tag, no_tag) = transformation.unwrap([x, 1.0])
        assert (transforms.is_eager(), constant, no_tag) == (is_eager, 1.0, None)
        assert (transforms.is_live_tracer(x), transforms.has_named_axes()) == (True, False)
        with transforms.untransformed():
            assert _jax.outside_any_trace()
        return jnp.sin(transformation.wrap(value, tag))

    np.testing.assert_allclose(transform(rewrapped)(normal(2)), transform(jnp.sin)(normal(2)))


def test_a_value_is_known_again_after_a_call_that_passes_it_through():
    def function(x, y):
        results = jax.jit(jax.checkpoint(lambda x, y: (y, x + 0, x, 1.0)))(x, y)
        seen.extend(forwarding.identity(each) == id(x) for each in results)

    seen = []
    jax.make_jaxpr(function)(1.0, 2.0)
    assert seen == [False, False, True, False]


def test_traces_of_jaxs_own_functions_are_bounded_and_the_users_are_kept(monkeypatch):
    monkeypatch.setattr(caches, "_TRACES_BETWEEN_SWEEPS", 0)
    monkeypatch.setattr(caches, "_MOST_TRACES_OF_A_FUNCTION", 2)
    runs = []
    helper = jax.jit(lambda x: runs.append(x.size) or jnp.cos(x))

    def traces_after(also_the_users):
        for n in (1, 2, 3):
            jax.make_jaxpr(lambda x: helper(x))(normal(n))
        caches.bound_traces(also_the_users)
        return {key[0]() for key in caches.partial_eval.trace_to_jaxpr.cache_keys()}

    assert {helper.__wrapped__, jnp.cos.__wrapped__} & traces_after(False) == {helper.__wrapped__}
    assert (helper.__wrapped__ in traces_after(True), runs) == (False, [1, 2, 3])


def test_an_executable_refuses_another_layout_in_words_that_we_know():
    usual = jax.device_put(np.ones((2, 3), np.float32), jax.devices()[0])
    other = jax.device_put(usual, Format(Layout((1, 0)), usual.sharding))
    assert (devices.own_layout(usual), devices.own_layout(other)) == (None, other.format.layout)
    with pytest.raises(ValueError, match="layout") as caught:
        jax.jit(lambda x: x + 1).lower(usual).compile()(other)
    assert devices.is_layout_mismatch(caught.value)


def test_the_mesh_in_force_can_be_read_under_a_trace_and_a_lone_process_has_no_coordinator():
    seen = []
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("d",), devices=jax.devices()[:1])):
        jax.eval_shape(lambda: seen.append(devices.current_mesh()))
    assert (seen, devices.current_mesh(), devices.coordinator()) == ([mesh], None, None)
