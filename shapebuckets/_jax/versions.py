"""The private names of JAX's that each feature needs. They are looked up before any is used.

If one has gone, that feature is off and says so once. Only `CORE` stops the import. A test keeps
these lists equal to what the modules beside this one use.
"""

import inspect
import logging
import pkgutil
from collections.abc import Mapping, Sequence

import jax

TESTED = "0.10.2 to 0.12"

FEATURES: list["Feature"] = []


class Feature:
    def __init__(
        self,
        loss: str,
        names: Mapping[str, str] | None = None,
        attributes: Mapping[str, str] | None = None,
        helpers: Sequence[str] = (),
        parameters: Mapping[str, str] | None = None,
    ) -> None:
        """`loss` completes the sentence "JAX has no such name, so ...".

        `names` are listed by module, and `attributes` by class. `helpers` are the functions that
        it diverts, as `module:path`. `parameters` has the first ones of those that it calls itself.
        """
        self.loss, self.helpers = loss, helpers
        self.names, self.attributes = names or {}, attributes or {}
        self.lacks = self._first_missing(parameters or {})
        self._has_said = False
        FEATURES.append(self)

    def is_on(self) -> bool:
        """Ask when the feature is about to be used, since the first no is logged."""
        if self.lacks and not self._has_said:
            self._has_said = True
            logging.getLogger("shapebuckets").warning("%s", missing(self.lacks, self.loss))
        return not self.lacks

    def require(self) -> None:
        if self.lacks:
            raise missing(self.lacks, self.loss)

    def _first_missing(self, parameters: Mapping[str, str]) -> str:
        members = (
            f"{m}:{name}" for m, names in self.names.items() for name in ["", *names.split()]
        )
        for name in (*members, *self.attributes, *self.helpers):
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return _dotted(name)
        for cls, attributes in self.attributes.items():
            for attribute in attributes.split():
                if not _instances_have(pkgutil.resolve_name(cls), attribute):
                    return f"{_dotted(cls)}.{attribute}"
        for name, first in parameters.items():
            found, wanted = (
                [*inspect.signature(pkgutil.resolve_name(name)).parameters],
                first.split(),
            )
            if found[: len(wanted)] != wanted:
                return f"{_dotted(name)}({', '.join(wanted)})"
        return ""


def can_divert(helper: str) -> bool:
    return all(feature.is_on() for feature in FEATURES if helper in feature.helpers)


def is_tested() -> bool:
    newest = tuple(map(int, TESTED.rpartition(" ")[2].split(".")))
    return tuple(jax.__version_info__[: len(newest)]) <= newest


def missing(name: str, loss: str) -> ImportError:
    return ImportError(
        f"shapebuckets needs {name}, which JAX {jax.__version__} does not have, so {loss}. It "
        f"works with JAX {TESTED}: install one of those, or a newer shapebuckets"
    )


def _dotted(name: str) -> str:
    return name.replace(":", ".").rstrip(".")


def _instances_have(cls: type, attribute: str) -> bool:
    """Whether the class defines it, declares it or names it in an `__init__`."""
    inits = filter(inspect.isfunction, (vars(base).get("__init__") for base in cls.__mro__))
    return (
        hasattr(cls, attribute)
        or attribute in getattr(cls, "__dataclass_fields__", ())
        or any(attribute in init.__code__.co_names for init in inits)
    )


CORE = Feature(
    "it cannot be imported",
    names={
        "jax._src.api": "",
        "jax._src.api_util": "InternalFloatingPointError",
        "jax._src.config": """
            config config_ext disable_jit no_tracing trace_context trace_context_names
            transfer_guard_device_to_host transfer_guard_host_to_device
        """,
        "jax._src.core": """
            ShapedArray ShardingTypeError axis_env_state closed_call_p eval_trace
            internal_mutable_array_effect pytype_aval_mappings set_current_trace top_axis_env
            trace_ctx trace_state_strong_ref update_aval_with_sharding valid_jaxtype
        """,
        "jax._src.dtypes": """
            python_scalar_types python_scalar_types_to_dtypes register_canonicalize_value_handler
            register_weak_scalar_type
        """,
        "jax._src.effects": """
            JaxprInputEffect control_flow_allowed_effects custom_derivatives_allowed_effects
            lowerable_effects partial_eval_kept_effects remat_allowed_effects
        """,
        "jax._src.interpreters.ad": "",
        "jax._src.interpreters.batching": "",
        "jax._src.interpreters.mlir": "lower_fun register_lowering",
        "jax._src.interpreters.partial_eval": "lower_jaxpr2",
        "jax._src.interpreters.pxla": "shard_arg_handlers shard_args",
        "jax._src.layout": "",
        "jax._src.mesh": "get_concrete_mesh",
        "jax._src.pjit": "",
        "jax._src.sharding_impls": "UNSPECIFIED",
        "jax._src.source_info_util": """
            current_name_stack register_exclusion user_context user_frames
        """,
        "jax._src.traceback_util": "register_exclusion",
        "jax._src.util": "register_cache",
        "jax._src.xla_bridge": "_backends backends canonicalize_platform",
        "jaxlib.xla_client": "ArrayImpl batched_device_put",
    },
    attributes={
        "jax._src.api_util:InternalFloatingPointError": "name ty",
        "jax._src.config:Config": "_value_holders",
        "jax._src.config:config_ext.Config": "get_local set_local swap_local value",
        "jax._src.core:JaxprEqn": "ctx source_info",
        "jax._src.core:JaxprEqnContext": "manager",
        "jax._src.core:Tracer": "_trace to_concrete_value",
        "jax._src.core:TracingContext": "axis_env trace",
        "jax._src.interpreters.partial_eval:DynamicJaxprTracer": "parent val",
        "jax._src.interpreters.partial_eval:TracingEqn": "in_tracers",
        "jax._src.interpreters.pxla:MeshExecutable": "_mut create_cpp_call",
        "jax._src.interpreters.pxla:MutationData": "in_mut",
        "jax._src.random.prng:KeyTy": "_impl",
        "jax._src.source_info_util:SourceInfo": "name_stack traceback",
        "jax._src.stages:Compiled": "_executable _params",
        "jax.extend.core:ClosedJaxpr": "is_high",
        "jaxlib.xla_client:ArrayImpl": "_committed _pjrt_layout aval",
    },
)
CORE.require()

MODE = Feature(
    "the process-wide mode cannot be installed",
    names={
        "jax._src.config": "enable_pgle no_execution",
        "jax._src.pjit": "_need_to_rebuild_with_fdo _pjit_call_impl_python",
    },
)
GATHER = "jax._src.numpy.indexing:_gather"
INDEXING = Feature(
    "the process-wide mode serves indexing by an array as several operations",
    names={
        "jax._src.config": "error_checking_behavior_oob",
        "jax._src.numpy.indexing": "NDIndexer",
    },
    attributes={"jax._src.numpy.indexing:NDIndexer": "from_raw_indices indices"},
    helpers=[GATHER],
    parameters={GATHER: "arr dynamic_idx treedef"},
)
INFER = "jax._src.pjit:_infer_params"
SHORTCUTS = Feature(
    "the process-wide mode traces at each new size",
    names={
        "jax._src.config": "debug_key_reuse",
        "jax._src.interpreters.partial_eval": "DynamicJaxprTrace",
        "jax._src.pjit": "_cpp_pjit _infer_params_cached _run_python_pjit",
    },
    helpers=[INFER],
    parameters={
        INFER: "fun ji args kwargs",
        "jax._src.pjit:_run_python_pjit": "p args_flat fun args kwargs",
    },
)
REPORT = Feature(
    "the compile report cannot say what changed, and no warning names an outer `jit`",
    names={
        "jax._src.interpreters.pxla": "UnloadedMeshExecutable",
        "jax._src.pjit": "_cpp_pjit _pjit_call_impl _run_python_pjit",
    },
    attributes={"jax._src.interpreters.pxla:UnloadedMeshExecutable": "from_hlo"},
)
TRANSFORMATIONS = Feature(
    "a bucketed function compiles for each size under an outer `grad`, `jvp` or `vmap`",
    names={
        "jax._src.interpreters.ad": """
            JVPTrace JVPTracer LinearizeTrace LinearizeTracer primitive_transposes
        """,
        "jax._src.interpreters.batching": "BatchTrace BatchTracer",
    },
    attributes={
        "jax._src.interpreters.ad:JVPTrace": "parent_trace tag to_primal_tangent_pair",
        "jax._src.interpreters.ad:LinearizeTrace": """
            is_vjp parent_trace tag tangent_trace to_primal_tangent_pair
        """,
        "jax._src.interpreters.batching:BatchTrace": "parent_trace tag to_batch_info",
    },
)
FLATTEN = "jax._src.lax.control_flow.loops:tree_flatten"
REDUCE_JVP = "jax._src.lax.lax:_reduce_jvp"
SCANS = Feature(
    "`lax.associative_scan`, and the gradient of `prod`, compile for each length",
    names={
        "jax._src.checkify": "checkify_jaxpr error_checks user_checks",
        "jax._src.interpreters.ad": "JVPTrace LinearizeTrace jvp_jaxpr",
        "jax._src.interpreters.batching": "BatchTrace batch_jaxpr",
        "jax._src.interpreters.partial_eval": """
            DynamicJaxprTrace JaxprTrace custom_partial_eval_rules partial_eval_jaxpr_nounits
        """,
    },
    attributes={
        "jax._src.interpreters.partial_eval:JaxprTrace": "default_process_primitive parent_trace",
        "jax._src.interpreters.partial_eval:JaxprTracer": "pval",
        "jax._src.interpreters.partial_eval:PartialVal": "get_known",
    },
    helpers=[FLATTEN, REDUCE_JVP],
)
LOWERINGS = Feature(
    "another library's primitive falls back, and a start from the disk cache is slower",
    names={"jax._src.interpreters.mlir": "_lowerings _platform_specific_lowerings"},
    attributes={"jax._src.interpreters.mlir:LoweringRuleEntry": "rule"},
)
STORE = "jax._src.compilation_cache:_get_cache"
KEY = "jax._src.compilation_cache:get_cache_key"
WRITE = "jax._src.compiler:_cache_write"
DISK_CACHE = Feature(
    "the disk cache is off",
    names={
        "jax._src.compilation_cache": "get_cache_key get_executable_and_time reset_cache",
        "jaxlib.xla_client": "Client CompileOptions Device DeviceList LoadedExecutable",
    },
    attributes={
        "jax._src.interpreters.pxla:MeshExecutable": "_unloaded_executable",
        "jax._src.interpreters.pxla:UnloadedMeshExecutable": "device_list load",
        "jax._src.stages:CompiledCallParams": "const_args",
    },
    helpers=[STORE, KEY, WRITE],
    parameters={WRITE: "cache_key compile_time_secs"},
)
COMPILE = "jax._src.compiler:backend_compile_and_load"
LOAD = "jax._src.compilation_cache:get_executable_and_time"
INLINE = Feature(
    "a light call on a CPU takes a little longer",
    helpers=[COMPILE, LOAD],
    parameters={
        COMPILE: "backend module executable_devices options host_callbacks",
        LOAD: "cache_key compile_options backend",
    },
)
EINSUM = Feature(
    "an `einsum` of several operands is traced at each size",
    names={"jax._src.numpy.einsum": "_poly_einsum_handlers"},
)
BOUNDED_TRACES = Feature(
    "JAX's memory grows with each size that is traced",
    names={
        "jax._src.ad_checkpoint": "_trace_to_jaxpr",
        "jax._src.interpreters.partial_eval": "trace_to_jaxpr",
    },
)
PROCESSES = Feature(
    "several processes cannot share a bucketed call",
    names={"jax._src.distributed": "global_state"},
)
