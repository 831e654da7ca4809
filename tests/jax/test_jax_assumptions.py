"""One test for each private name and version difference in `shapebuckets._jax`."""

import contextlib
import gc
import inspect
import operator
import pkgutil
import platform
import re
import threading
import weakref

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, run_python
from jax import lax
from jax.experimental import checkify
from jax.experimental.layout import Format, Layout

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._engine.arguments.leaves import fingerprints
from shapebuckets._jax import (
    caches,
    compiling,
    data_sizes,
    devices,
    dispatching,
    entering,
    errors,
    forwarding,
    gathering,
    guards,
    hooks,
    patches,
    scans,
    transforms,
    versions,
    xla,
)
from shapebuckets._program.jaxprs import nested
from shapebuckets._program.symbolic.session import Session, Specialization
from shapebuckets._program.symbolic.symbols import SymbolicInt
from shapebuckets._sizes.expr import Var

TESTED = set()


def relies_on(names):
    """Marks the test that fails if JAX changes what one of these private names means."""
    TESTED.update(names.split())
    return lambda test: test


def test_each_private_name_has_a_test():
    tables = (table for each in versions.FEATURES for table in (each.names, each.attributes))
    assert {
        name for table in tables for names in table.values() for name in names.split()
    } == TESTED


def test_each_diverted_helper_has_a_test():
    helpers = {name for feature in versions.FEATURES for name in feature.helpers}
    assert {*helpers, dispatching._NAME} == {*REACHED_BY}


@pytest.fixture
def n():
    return SymbolicInt(Var("n"), Session({"n": 11}, Specialization.NONE, ()))


@relies_on("_executable _mut in_mut")
def test_an_executable_shows_whether_it_closes_over_a_ref():
    ref = jax.new_ref(jnp.zeros(()))
    closure = jax.jit(lambda: jax.jit(lambda: ref[...])()).lower()
    others = jax.jit(lambda given: given[...]).lower(ref), jax.jit(jnp.sin).lower(1.0)
    assert _jax.closes_over_a_ref(closure.compile())
    assert not any(_jax.closes_over_a_ref(each.compile()) for each in others)


@contextlib.contextmanager
def setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@relies_on("trace_context trace_context_names")
def test_the_key_changes_with_each_setting_and_names_it():
    cpus = jax.devices("cpu")
    contexts = [
        lambda: jax.enable_x64(True),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.default_device(cpus[1]),
        lambda: jax.threefry_partitionable(False),
        jax.disable_jit,
        lambda: setting("jax_optimization_level", "O1"),
        lambda: setting("jax_memory_fitting_level", "O1"),
        lambda: jax.set_mesh(jax.sharding.Mesh(cpus[:2], "x")),
        lambda: jax.set_mesh(jax.sharding.Mesh(cpus[1::-1], "x")),
    ]
    keys = [_jax.jit_key()]
    for context in contexts:
        with context():
            keys.append(_jax.jit_key())
    assert len({*keys}) == len(contexts) + 1
    assert [_jax.named_settings(key)["jax_enable_x64"] for key in keys[:2]] == [False, True]


def test_the_key_has_every_setting_that_jits_own_has():
    declared = re.compile(r"^(\w+) = (?:[^\n]*\n(?=\s))*[^\n]*", re.MULTILINE)
    in_jits_key = {
        found[1]
        for module in (_jax.config, _jax.mesh, _jax.core, _jax.layout, _jax.api)
        for found in declared.finditer(inspect.getsource(module))
        if "include_in_jit_key=True" in found[0] and "include_in_trace_context=True" not in found[0]
    }
    pairs = zip(_jax._BESIDE_THE_TRACE_CONTEXT, _jax._settings, strict=True)
    # A call under a trace never reaches our key.
    assert in_jits_key - {"trace_state"} == {name for name, found in pairs if found.name}


@relies_on("config config_ext _value_holders get_local set_local swap_local value disable_jit")
@relies_on("no_tracing")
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
@relies_on("trace_state_strong_ref eval_trace axis_env_state top_axis_env")
def test_any_transformation_is_noticed(transform):
    seen = []
    transform(lambda x: seen.append(_jax.outside_any_trace()) or x)(jnp.ones(2))
    assert (seen, _jax.outside_any_trace()) == ([False], True)


@relies_on("ArrayImpl _committed aval")
def test_fingerprints_tell_types_and_placements_apart():
    arrays = [jnp.ones(2), jnp.ones(3), jnp.full(2, 1.0), jnp.ones(2, int)]
    arrays += [jax.device_put(jnp.ones(2), device) for device in jax.devices("cpu")[:2]]
    assert {type(array) for array in arrays} == {_jax.ArrayImpl}
    assert len({*fingerprints([*arrays, jnp.zeros(2)])}) == len(arrays)


@relies_on("ShapedArray batched_device_put")
def test_a_weak_array_is_made_without_a_compile(compiles):
    like = jax.device_put(normal(4))
    array = _jax.array_makers(like, np.dtype(np.float32), True)((2,))(normal(4)[::2])
    assert (array.weak_type, array.committed, compiles) == (True, False, [])
    np.testing.assert_array_equal(array, normal(4)[::2])
    assert not jax.jit(lambda x: _jax.with_weak_type(x, False))(array).weak_type


def test_the_compile_event_fires_once_on_the_compiling_thread(compiles):
    assert _jax.COMPILE_EVENT == "/jax/core/compile/backend_compile_duration"
    jax.jit(lambda x: x + 1)(normal(3))
    assert len(compiles) == 1


@relies_on("pytype_aval_mappings python_scalar_types python_scalar_types_to_dtypes")
@relies_on("_poly_einsum_handlers register_canonicalize_value_handler register_weak_scalar_type")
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


def test_jaxs_own_comparison_hears_the_truth_from_a_symbol_that_has_outlived_its_trace():
    one = SymbolicInt(Var("n"), session := Session({"n": 1}, Specialization.NONE, ()))
    session.close()
    assert jnp.linspace(2, 3, one).tolist() == [2]


def test_a_patch_leaves_alone_the_module_that_it_borrows_from():
    for name in patches.FOR_SYMBOLS:
        patched = pkgutil.resolve_name(name)
        assert inspect.signature(patched) == inspect.signature(patched.__wrapped__)
    assert pkgutil.resolve_name("jax._src.numpy.fft:operator.index").__wrapped__ is operator.index


@relies_on("register_exclusion user_frames source_info traceback")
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


@relies_on("is_high lower_jaxpr2")
def test_own_primitives_and_composites():
    jaxpr = jax.make_jaxpr(jnp.searchsorted)(jnp.ones(3), jnp.ones(2))
    primitives = {equation.primitive for each in nested(jaxpr) for equation in each.eqns}
    assert primitives <= _jax.own_primitives()
    assert "call_hi_primitive" not in {primitive.name for primitive in primitives}


@relies_on("ctx manager")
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


@relies_on("canonicalize_platform")
def test_the_default_platform_is_the_one_that_picks_a_branch():
    branches = {_jax.default_platform(): lambda: 1, "default": lambda: 0}
    assert jax.jit(lambda: lax.platform_dependent(**branches))() == 1


@relies_on("_impl")
def test_threefry_is_recognised():
    kinds = [
        _jax.is_threefry(jax.random.key(0, impl=impl).dtype) for impl in ("threefry2x32", "rbg")
    ]
    assert kinds == [True, False]


@pytest.mark.parametrize(
    ("transform", "is_eager"),
    [(jax.vmap, True), (jax.hessian, True), (lambda f: jax.jit(jax.vmap(f)), False)],
)
@relies_on("JVPTrace JVPTracer LinearizeTrace LinearizeTracer BatchTrace BatchTracer trace_ctx")
@relies_on("trace _trace axis_env parent_trace tag is_vjp to_primal_tangent_pair to_batch_info")
@relies_on("set_current_trace")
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


@relies_on("parent val in_tracers")
def test_a_value_is_known_again_after_a_call_that_passes_it_through():
    def function(x, y):
        results = jax.jit(jax.checkpoint(lambda x, y: (y, x + 0, x, 1.0)))(x, y)
        seen.extend(forwarding.identity(each) == id(x) for each in results)

    seen = []
    jax.make_jaxpr(function)(1.0, 2.0)
    assert seen == [False, False, True, False]


@relies_on("trace_to_jaxpr")
def test_traces_of_jaxs_own_functions_are_bounded_and_the_users_are_kept(monkeypatch):
    monkeypatch.setattr(caches, "_TRACES_BETWEEN_SWEEPS", 0)
    monkeypatch.setattr(caches, "_MOST_TRACES_OF_A_FUNCTION", 2)
    runs = []
    helper = jax.jit(lambda x: runs.append(x.size) or jnp.cos(x))

    def traces_after(also_the_users):
        for n in (1, 2, 3):
            jax.make_jaxpr(lambda x: helper(x))(normal(n))
        caches.bound_traces(1, also_the_users)
        return {key[0]() for key in caches.partial_eval.trace_to_jaxpr.cache_keys()}

    assert {helper.__wrapped__, jnp.cos.__wrapped__} & traces_after(False) == {helper.__wrapped__}
    assert (helper.__wrapped__ in traces_after(True), runs) == (False, [1, 2, 3])


@relies_on("_trace_to_jaxpr")
def test_a_checkpoint_is_traced_again_once_its_traces_are_forgotten():
    runs = []

    def function(x):
        return runs.append(x.size) or x

    checkpointed = jax.checkpoint(function)
    checkpointed(1.0), checkpointed(1.0)
    caches.forget_traces(function)
    checkpointed(1.0)
    assert runs == [1, 1]


@relies_on("_pjrt_layout")
def test_an_executable_refuses_another_layout_in_words_that_we_know():
    usual = jax.device_put(np.ones((2, 3), np.float32), jax.devices()[0])
    other = jax.device_put(usual, Format(Layout((1, 0)), usual.sharding))
    assert (devices.own_layout(usual), devices.own_layout(other)) == (None, other.format.layout)
    with pytest.raises(ValueError, match="layout") as caught:
        jax.jit(lambda x: x + 1).lower(usual).compile()(other)
    assert errors.is_layout_mismatch(caught.value)


@relies_on("get_concrete_mesh global_state")
def test_the_mesh_in_force_can_be_read_under_a_trace_and_a_lone_process_has_no_coordinator():
    seen = []
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("d",), devices=jax.devices()[:1])):
        jax.eval_shape(lambda: seen.append(devices.current_mesh()))
    assert (seen, devices.current_mesh(), devices.coordinator()) == ([mesh], None, None)


@relies_on("InternalFloatingPointError name ty")
def test_an_executable_reports_a_nan_with_its_kind():
    with jax.debug_nans(True), pytest.raises(_jax.DebugNansError) as caught:
        jax.jit(jnp.log).lower(-1.0).compile()(-1.0)
    assert str(errors.as_public_error(caught.value)).startswith(
        "invalid value (nan) encountered in "
    )


@relies_on("create_cpp_call _params")
def test_the_quick_call_of_an_executable_is_not_its_python_one():
    compiled = jax.jit(jnp.negative).lower(normal(3)).compile()
    call = _jax.quick_call(compiled)
    assert call != compiled.__call__
    np.testing.assert_array_equal(call(normal(3)), -normal(3))


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.jit(lambda x: jnp.full((2**30, 2**20), x))(1.0).block_until_ready()
    assert errors.is_out_of_memory(caught.value)
    assert not errors.is_out_of_memory(jax.errors.JaxRuntimeError("INTERNAL: something else"))


@relies_on("valid_jaxtype")
def test_what_jit_takes_as_an_array():
    values = 1.0, np.ones(2), jax.random.key(0), "text", None
    assert [*map(_jax.is_array_like, values)] == [True, True, True, False, False]


@relies_on("ShardingTypeError update_aval_with_sharding")
def test_an_array_that_is_made_of_shards_has_its_sharding_in_its_type():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    make = _jax.shards_maker((4,), jax.NamedSharding(mesh, jax.P("x")), jnp.ones(1))
    array = make([*np.arange(4, dtype=np.float32).reshape(2, 2)])
    assert (array.tolist(), jax.typeof(array).sharding.spec) == ([0, 1, 2, 3], jax.P("x"))
    with jax.set_mesh(mesh), pytest.raises(_jax.ShardingTypeError):
        jnp.dot(array, array)


@relies_on("JaxprInputEffect internal_mutable_array_effect")
def test_a_ref_shows_in_a_programs_effects():
    (writing,) = jax.make_jaxpr(lambda ref: ref.set(1.0))(jax.new_ref(0.0)).effects
    making = jax.make_jaxpr(lambda: jax.new_ref(0.0)[...])().effects
    assert isinstance(writing, _jax.InputEffect)
    assert _jax.MAKES_A_REFERENCE in making


@relies_on("control_flow_allowed_effects custom_derivatives_allowed_effects lowerable_effects")
@relies_on("partial_eval_kept_effects remat_allowed_effects")
def test_a_lasting_effect_is_allowed_anywhere_and_is_never_dropped():
    effect, marker = hooks.lasting_effect(), jex.Primitive("marker")
    marker.multiple_results = True
    marker.def_effectful_abstract_eval(lambda: ([], {effect}))
    jax.interpreters.mlir.register_lowering(marker, lambda _: [])

    def doubled(x):
        marker.bind()
        return 2 * x

    custom = jax.custom_jvp(doubled)
    custom.defjvps(lambda tangent, *_: 2 * tangent)
    for function in (custom, jax.checkpoint(doubled), lambda x: lax.cond(x > 0, doubled, abs, x)):
        traced = jax.jit(jax.grad(function)).trace(1.0)
        assert ("marker" in str(traced.jaxpr), traced.lower().compile()(1.0)) == (True, 2)


@relies_on("closed_call_p current_name_stack user_context name_stack")
def test_an_equation_can_become_a_call_and_lend_its_source():
    jaxpr = jax.make_jaxpr(jax.named_call(lax.sin, name="scope"))(0.0)
    (equation,) = jaxpr.eqns
    call = _jax.as_call(equation, jax.make_jaxpr(lax.cos)(0.0))
    assert _jax.bind(call.primitive, [0.0], call.params) == [1]

    def elsewhere(x):
        with jax.named_scope("outer"), _jax.equation_source(equation):
            return lax.cos(x)

    (lent,) = jax.make_jaxpr(elsewhere)(0.0).eqns
    assert _jax.equation_frames(lent) == _jax.equation_frames(equation)
    assert str(lent.source_info.name_stack) == "outer/scope"


@relies_on("shard_arg_handlers shard_args")
def test_a_compiled_function_takes_a_symbol_that_has_outlived_its_trace(n):
    n.session.close()
    assert jax.jit(lambda k: k + 1)(n) == 12


@relies_on("to_concrete_value")
def test_a_tracer_has_a_value_under_grad_and_none_under_jit():
    seen = []
    for transform in (jax.grad, jax.jit):
        transform(lambda x: seen.append(x.to_concrete_value()) or x)(3.0)
    assert seen == [3.0, None]


@relies_on("tangent_trace primitive_transposes")
def test_a_linear_step_can_be_added_to_the_backward_pass():
    class Tripling:
        residuals = (3.0,)
        out_avals = (jax.typeof(jnp.ones(())),)

        def transposed(self, residuals, cotangents):
            return [residuals[0] * cotangents[0]]

    def tripled(x):
        transformation = transforms.Transformation()
        (value,), tangents = transformation.unwrap([x])
        with transformation.outside():
            value *= 3
        return transformation.wrap(value, *transformation.record(Tripling(), tangents))

    assert jax.value_and_grad(tripled)(jnp.float32(2)) == (6, 3)


@pytest.fixture
def log_and_sum():
    """A primitive of our own kind, with two results."""
    primitive = scans.Unrollable("log_and_sum", lambda x, y: [jnp.log(x), x + y])
    primitive.def_abstract_eval(lambda x, y: [x, y])
    return primitive


@relies_on("register_lowering lower_fun _lowerings _platform_specific_lowerings backends rule")
def test_the_function_that_lowers_a_primitive_is_found(log_and_sum):
    assert jax.jit(log_and_sum.bind)(1.0, 2.0) == [0, 3]
    assert _jax.lowered_function(log_and_sum)(1.0, 2.0) == [0, 3]
    assert _jax.lowered_function(lax.add_p) is None


@relies_on("checkify_jaxpr error_checks user_checks")
def test_checkify_looks_inside_our_primitive_only_for_float_errors(log_and_sum):
    kinds = checkify.float_checks, checkify.user_checks
    found = [checkify.checkify(log_and_sum.bind, kind)(-1.0, 2.0)[0].get() for kind in kinds]
    assert ("nan generated by primitive: log" in found[0], found[1]) == (True, None)


@relies_on("JaxprTrace custom_partial_eval_rules default_process_primitive pval get_known")
@relies_on("partial_eval_jaxpr_nounits")
def test_a_result_of_our_primitive_can_stay_known_beside_an_unknown_one(log_and_sum):
    scans.split_when_partly_known(log_and_sum, lambda operands: [jnp.log(operands[0]), None])
    jaxpr = jax.make_jaxpr(log_and_sum.bind)(1.0, 2.0)
    known, is_unknown = scans.known_part_of(jaxpr, [False, True], [False, False])
    assert (jex.jaxpr_as_fun(known)(1.0)[0], [*is_unknown]) == (0, [False, True])


@relies_on("jvp_jaxpr batch_jaxpr")
def test_a_jaxpr_can_be_differentiated_and_batched():
    jaxpr = jax.make_jaxpr(lambda x, y: (x * y, y))(1.0, 2.0)
    derivative, has_tangent = scans.jvp_of(jaxpr, [True, False], [False, False])
    assert (jex.jaxpr_as_fun(derivative)(3.0, 2.0, 1.0), has_tangent) == ([6, 2, 2], [True, False])

    def batched(x):
        axis_data = jex.find_top_trace(()).axis_data
        seen.extend(scans.vmap_of(jaxpr, axis_data, [True, False], [False, False]))

    seen = []
    jax.vmap(batched)(jnp.ones(3))
    assert ([aval.shape for aval in seen[0].out_avals], seen[1]) == ([(3,), ()], [True, False])


@relies_on("DynamicJaxprTrace")
def test_jit_is_found_behind_other_transformations():
    seen = []
    gradient = jax.vmap(jax.grad(lambda x: seen.append(scans.is_building_a_jaxpr()) or x))
    gradient(jnp.ones(2))
    jax.jit(gradient)(jnp.ones(2))
    assert seen == [False, True]


@relies_on("transfer_guard_device_to_host transfer_guard_host_to_device")
def test_our_own_transfers_pass_a_guard():
    assert not guards.transfers_are_guarded()
    with jax.transfer_guard_device_to_host("disallow"):
        assert guards.transfers_are_guarded()
    with jax.transfer_guard("disallow"):
        with guards.own_transfers():
            jnp.negative(normal(3))
        with guards.own_transfers(True), pytest.raises(jax.errors.JaxRuntimeError, match="Disal"):
            jnp.negative(normal(3))


@relies_on("enable_pgle no_execution")
@pytest.mark.parametrize("name", ["jax_enable_pgle", "jax_no_execution"])
def test_settings_that_need_jaxs_own_executable_are_seen(name):
    assert not dispatching.is_being_inspected()
    with setting(name, True):
        assert dispatching.is_being_inspected()


@relies_on("register_cache")
def test_clearing_jaxs_caches_calls_us_while_we_live():
    said = run_python("""
        import jax
        from shapebuckets._jax.caches import OnClear
        listener = OnClear(lambda: print("cleared"))
        jax.clear_caches()
        del listener
        jax.clear_caches()
    """)
    assert said.stdout == "cleared\n"


@relies_on("_pjit_call_impl_python _need_to_rebuild_with_fdo UNSPECIFIED")
def test_jax_asks_again_for_a_call_that_we_answered_and_not_for_one_that_we_left():
    def answer(miss):
        seen.append((miss.name, miss.in_shardings))
        return miss.answered([one]) if len(seen) < 3 else miss.left_to_jax()

    seen, one, negative = [], jnp.ones(()), jax.jit(lambda x: -x)
    dispatching.require_a_known_jax()
    with dispatching.intercepting(answer, lambda: True).installed():
        results = [negative(one) for _ in range(5)]
    assert (results, seen) == ([1, 1, -1, -1, -1], [("<lambda>", [None])] * 3)


@relies_on("_run_python_pjit _pjit_call_impl _cpp_pjit UnloadedMeshExecutable from_hlo")
def test_the_stack_tells_what_is_being_traced_and_compiled():
    def scaled(x, factor):
        traces.append(compiling.outermost_jit())
        return x * factor

    traces = []
    jitted, x = jax.jit(scaled, static_argnums=1), jax.device_put(normal(2, 3))
    for factor in (2, 3):
        jitted(x, factor)
    (row,) = [
        row for row in sb.compile_report() if (row.function, row.file) == ("scaled", __file__)
    ]
    assert "factor" in row.changed
    assert [(source.split()[0], shapes) for source, _, shapes in traces] == [
        ("scaled", ((2, 3), 2)),
        ("scaled", ((2, 3), 3)),
    ]


@relies_on("reset_cache get_cache_key get_executable_and_time")
@relies_on("_unloaded_executable device_list load const_args")
@relies_on("Client CompileOptions Device DeviceList LoadedExecutable")
def test_an_executable_comes_back_from_our_store_with_no_lowering():
    said = run_python("""
        import jax
        from shapebuckets._jax import stored

        class Store(dict):
            keeps_arrays = True
            put = dict.__setitem__

        stored.environment()
        store = Store(unused=b"")
        stored.look_for_a_store_again()
        stored.use_executable_store(lambda: store, lambda: True)
        lowered = jax.jit(lambda x: x + 1).lower(1)
        compiled = lowered.compile()
        _, key = store
        print(key.split("-")[0], stored.unwrapped(stored.wrapping(lowered, compiled, key))(2))
    """)
    assert said.stdout == "jit_run 3\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flag names an x86 instruction set")
def test_jaxs_key_tells_processors_apart():
    """Otherwise a folder that two machines share could give one of them code that it cannot run."""
    program = """
        import os
        os.environ["XLA_FLAGS"] = {!r}
        import jax
        from jaxlib import xla_client
        print(xla_client.get_topology_for_devices(jax.devices()).fingerprint())
    """
    own, older = (run_python(program.format(x)).stdout for x in ("", "--xla_cpu_max_isa=SSE4_2"))
    assert own != older


@relies_on("_backends")
def test_a_new_backend_or_lowering_rule_changes_the_toolchain():
    said = run_python("""
        import jax, jax.extend
        from jax.interpreters import mlir
        from shapebuckets._jax.caches import Toolchain

        toolchain = Toolchain()
        for change in (
            lambda: None,
            jax.extend.backend.clear_backends,
            lambda: mlir.register_lowering(jax.lax.sin_p, lambda _context, x, **_: [x]),
            lambda: jax.config.update("jax_disable_most_optimizations", True),
        ):
            jax.devices(), toolchain.note(), change()
            print(toolchain.has_changed())
    """)
    assert said.stdout.split() == ["False", "True", "True", "True"]


@relies_on("_infer_params_cached debug_key_reuse")
def test_a_jitted_call_can_be_answered_before_it_is_traced():
    def answer(entry):
        leaves, tree, statics = entry.split()
        seen.append((leaves, statics, entry.caller(tree)(leaves, statics), entry.storage()))
        return [jnp.zeros(2)], jax.tree.structure({"given": 0})

    seen, f = [], jax.jit(lambda x, power, *, scale: x["a"] ** power * scale, static_argnums=1)
    misses = dispatching.intercepting(None, lambda: False)
    jnp.zeros(2)
    with entering.intercepting(answer, lambda: not seen, misses).installed():
        f.trace({"a": 1}, 3, scale=1)  # only a call is answered
        assert f({"a": 2}, 3, scale=5)["given"].tolist() == [0, 0]
    assert (seen[0][:3], f({"a": 2}, 3, scale=5)) == (([2, 5], {1: 3}, 40), 40)
    storage, generation = weakref.ref(seen.pop()[3]), entering.generation()
    assert (storage() is not None, entering.generation() is generation) == (True, True)
    f.clear_cache()
    del f
    gc.collect()
    assert (storage(), entering.generation() is generation) == (None, False)


def test_an_eager_primitive_shows_its_parameters_before_it_is_traced():
    def note(entry):
        seen.append((entry.primitive, entry.split()[2]["dimensions"]))
        return entry.trace()

    seen, x = [], normal(3, 19)
    with entering.intercepting(note, lambda: True, None).installed():
        lax.rev(x, (1,))
    assert seen == [(lax.rev_p, (1,))]


@relies_on("NDIndexer from_raw_indices indices")
def test_a_gather_can_be_given_its_index_again():
    x = jnp.arange(12).reshape(3, 4)
    with gathering.intercepting(lambda: True).installed():
        assert x[:, np.array([-1, 0])].tolist() == [[3, 0], [7, 4], [11, 8]]
    assert gathering._jitted(gathering.indexing._gather)._cache_size()


@relies_on("error_checking_behavior_oob")
def test_a_gather_that_checks_its_bounds_is_left_to_jax():
    assert not gathering._is_special()
    with gathering.config.error_checking_behavior_oob("raise"):
        assert gathering._is_special()


def ones():
    return jnp.ones(4)


def branch_on_a_tracer():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(lambda x: bool(x))(1.0)


# For each helper that the library diverts, a public call that must go through it.
REACHED_BY = {
    "jax._src.lax.convolution:operator.index": lambda: lax.conv_general_dilated(
        jnp.ones((1, 1, 4)), jnp.ones((1, 1, 1)), (1,), [(1, 0)]
    ),
    "jax._src.numpy.fft:operator.index": lambda: jnp.fft.fft(ones(), 5),
    "jax._src.numpy.indexing:operator.index": lambda: ones()[1],
    "jax._src.numpy.indexing:lax._const": lambda: jnp.take(ones(), jnp.arange(2), mode="wrap"),
    data_sizes.DIMENSION: lambda: jax.core.ShapedArray((jnp.int32(2),), np.float32),
    data_sizes.CONCRETE: lambda: jnp.unique(np.ones(4), size=2),
    data_sizes.TRUTH: branch_on_a_tracer,
    data_sizes.GET: lambda: ones()[1:],
    data_sizes.UPDATE: lambda: ones().at[1].set(0),
    data_sizes.NONZERO: lambda: jnp.nonzero(ones(), size=0),
    data_sizes.ARANGE: lambda: jnp.arange(3),
    data_sizes.REPEAT: lambda: jnp.repeat(ones(), jnp.arange(4), total_repeat_length=6),
    data_sizes.SPLIT: lambda: jax.random.split(jax.random.key(0), 3),
    data_sizes.DRAWS: lambda: jax.random.choice(jax.random.key(0), 5, (2,)),
    data_sizes.SLICE: lambda: lax.slice(ones(), (0,), (2,)),
    data_sizes.TOP_K: lambda: lax.top_k(ones(), 2),
    versions.FLATTEN: lambda: lax.associative_scan(jnp.add, ones()),
    versions.REDUCE_JVP: lambda: jax.grad(jnp.prod)(ones()),
    dispatching._NAME: lambda: jax.jit(lambda: 1)(),
    versions.GATHER: lambda: ones()[np.arange(2)],
    versions.INFER: lambda: jax.jit(lambda: 1)(),
    versions.COMPILE: lambda: jax.jit(lambda: 1)(),
    # Only a persistent cache reaches these, as in the test of our store.
    **dict.fromkeys([versions.LOAD, versions.STORE, versions.KEY, versions.WRITE]),
}


@pytest.mark.parametrize("name", [name for name, call in REACHED_BY.items() if call])
def test_jax_still_goes_through_a_helper_that_we_divert(name):
    def spy(original, *args, **kwargs):
        seen.append(name)
        return original(*args, **kwargs)

    seen = []
    with hooks.fresh_trace_caches(), hooks.Hooks({name: spy}, lambda: True).installed():
        REACHED_BY[name]()
    assert seen


def test_xla_merges_constants_in_the_versions_that_we_say():
    x, a, b = normal(1000), np.float32(0.1), np.float32(0.7)
    expected = x * (a * b) if xla.MERGES_CONSTANTS else x * a * b
    assert not np.array_equal(x * (a * b), x * a * b)
    np.testing.assert_array_equal(jax.jit(lambda x: x * a * b)(x), expected)


@pytest.mark.parametrize(
    ("function", "is_for_an_int", "is_for_a_value"),
    [
        (int, True, True),
        (range, True, True),
        (hash, False, True),
        (lambda k: float(k / 2), False, True),
        (lambda k: k + "text", False, False),
    ],
)
def test_an_error_shows_what_it_wanted_of_a_tracer(function, is_for_an_int, is_for_a_value):
    with pytest.raises(TypeError) as caught:
        jax.jit(lambda k: function(k))(3)
    assert errors.wants_an_int(caught.value) == is_for_an_int
    assert errors.wants_a_value(caught.value) == is_for_a_value
