"""Checks that JAX still has the private names that the library needs, before any is used."""

import inspect
import pkgutil

import jax

TESTED = "0.10.2 to 0.12"

# A test keeps this list equal to what the modules beside it use.
PRIVATE_NAMES = {
    "jax._src.api": "",
    "jax._src.api_util": "InternalFloatingPointError",
    "jax._src.checkify": "checkify_jaxpr error_checks user_checks",
    "jax._src.compilation_cache": """
        _cache _cache_initialized get_cache_key get_executable_and_time reset_cache
    """,
    "jax._src.config": """
        config config_ext disable_jit enable_pgle no_execution no_tracing trace_context
        trace_context_names transfer_guard_device_to_host transfer_guard_host_to_device
    """,
    "jax._src.core": """
        ShapedArray ShardingTypeError axis_env_state closed_call_p eval_trace
        internal_mutable_array_effect pytype_aval_mappings set_current_trace top_axis_env trace_ctx
        trace_state_strong_ref update_aval_with_sharding valid_jaxtype
    """,
    "jax._src.distributed": "global_state",
    "jax._src.dtypes": """
        python_scalar_types python_scalar_types_to_dtypes register_canonicalize_value_handler
        register_weak_scalar_type
    """,
    "jax._src.effects": """
        JaxprInputEffect control_flow_allowed_effects custom_derivatives_allowed_effects
        lowerable_effects partial_eval_kept_effects remat_allowed_effects
    """,
    "jax._src.interpreters.ad": """
        JVPTrace JVPTracer LinearizeTrace LinearizeTracer jvp_jaxpr primitive_transposes
    """,
    "jax._src.interpreters.batching": "BatchTrace BatchTracer batch_jaxpr",
    "jax._src.interpreters.mlir": """
        _lowerings _platform_specific_lowerings lower_fun register_lowering
    """,
    "jax._src.interpreters.partial_eval": """
        DynamicJaxprTrace JaxprTrace custom_partial_eval_rules lower_jaxpr2
        partial_eval_jaxpr_nounits trace_to_jaxpr
    """,
    "jax._src.interpreters.pxla": "UnloadedMeshExecutable shard_arg_handlers shard_args",
    "jax._src.layout": "",
    "jax._src.mesh": "get_concrete_mesh",
    "jax._src.numpy.einsum": "_poly_einsum_handlers",
    "jax._src.pjit": """
        _cpp_pjit _need_to_rebuild_with_fdo _pjit_call_impl _pjit_call_impl_python _run_python_pjit
    """,
    "jax._src.sharding_impls": "UNSPECIFIED",
    "jax._src.source_info_util": "current_name_stack register_exclusion user_context user_frames",
    "jax._src.traceback_util": "register_exclusion",
    "jax._src.util": "register_cache",
    "jax._src.xla_bridge": "backends canonicalize_platform",
    "jaxlib.xla_client": """
        ArrayImpl Client CompileOptions Device DeviceList LoadedExecutable batched_device_put
    """,
}
# What the library reads from JAX's objects, by class. A test looks for names that are left out.
PRIVATE_ATTRIBUTES = {
    "jax._src.api_util:InternalFloatingPointError": "name ty",
    "jax._src.config:Config": "_value_holders",
    "jax._src.config:config_ext.Config": "get_local set_local swap_local value",
    "jax._src.core:JaxprEqn": "ctx source_info",
    "jax._src.core:JaxprEqnContext": "manager",
    "jax._src.core:Tracer": "_trace to_concrete_value",
    "jax._src.core:TracingContext": "axis_env trace",
    "jax._src.interpreters.ad:JVPTrace": "parent_trace tag to_primal_tangent_pair",
    "jax._src.interpreters.ad:LinearizeTrace": """
        is_vjp parent_trace tag tangent_trace to_primal_tangent_pair
    """,
    "jax._src.interpreters.batching:BatchTrace": "parent_trace tag to_batch_info",
    "jax._src.interpreters.mlir:LoweringRuleEntry": "rule",
    "jax._src.interpreters.partial_eval:DynamicJaxprTracer": "parent val",
    "jax._src.interpreters.partial_eval:JaxprTrace": "default_process_primitive parent_trace",
    "jax._src.interpreters.partial_eval:JaxprTracer": "pval",
    "jax._src.interpreters.partial_eval:PartialVal": "get_known",
    "jax._src.interpreters.partial_eval:TracingEqn": "in_tracers",
    "jax._src.interpreters.pxla:MeshExecutable": "_mut _unloaded_executable create_cpp_call",
    "jax._src.interpreters.pxla:MutationData": "in_mut",
    "jax._src.interpreters.pxla:UnloadedMeshExecutable": "device_list load",
    "jax._src.random.prng:KeyTy": "_impl",
    "jax._src.source_info_util:SourceInfo": "name_stack traceback",
    "jax._src.stages:Compiled": "_executable _params",
    "jax._src.stages:CompiledCallParams": "const_args",
    "jax.extend.core:ClosedJaxpr": "is_high",
    "jaxlib.xla_client:ArrayImpl": "_committed _pjrt_layout aval",
}


def is_tested() -> bool:
    newest = tuple(map(int, TESTED.rpartition(" ")[2].split(".")))
    return tuple(jax.__version_info__[: len(newest)]) <= newest


def missing(name: str) -> ImportError:
    return ImportError(
        f"shapebuckets needs {name}, which JAX {jax.__version__} does not have. It works with JAX "
        f"{TESTED}: install one of those, or a newer shapebuckets"
    )


def require(*names: str) -> None:
    """Each is written `module:path`."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise missing(name.replace(":", ".").rstrip(".")) from error


def _instances_have(cls: type, attribute: str) -> bool:
    """Whether the class defines it, declares it or names it in an `__init__`."""
    inits = filter(inspect.isfunction, (vars(base).get("__init__") for base in cls.__mro__))
    return (
        hasattr(cls, attribute)
        or attribute in getattr(cls, "__dataclass_fields__", ())
        or any(attribute in init.__code__.co_names for init in inits)
    )


def _check() -> None:
    for module, names in PRIVATE_NAMES.items():
        require(*(f"{module}:{name}" for name in ["", *names.split()]))
    for cls, attributes in PRIVATE_ATTRIBUTES.items():
        require(cls)
        for attribute in attributes.split():
            if not _instances_have(pkgutil.resolve_name(cls), attribute):
                raise missing(f"{cls.replace(':', '.')}.{attribute}")


_check()
