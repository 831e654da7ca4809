"""Every private JAX name, patch and version difference that the library relies on.

`tests/jax` has a test for each. `versions.py` checks each name on import, and turns off the feature
that needs one that has gone. The few local variables that hooks read are checked at first use.
What follows is all that the library changes in JAX. Its modules are under `jax._src`.

On import, for our symbols alone (`patches.py`):

- The symbol classes join the tables of scalar types in `core`, `dtypes` and `interpreters.pxla`,
  and get a planner in `numpy.einsum`.
- `operator.index` lets a size through in `lax.convolution`, `numpy.fft` and `numpy.indexing`, as
  does the last's `lax._const`, for `take(mode="wrap")`.
- `numpy.lax_numpy._arange` steps through 16-bit floats in float32, as it does for int bounds.

The library also hides its wrappers from `source_info_util` and `traceback_util`, and registers its
caches with `jax.clear_caches`. It adds two entries to the key of JAX's trace caches, one kind of
effect, its own primitives, and listeners for compile events. It bounds two caches that JAX never
empties (`caches.py`): JAX's own functions are evicted from `partial_eval.trace_to_jaxpr`, and empty
records from JAX 0.10's `pjit._seen_qdds`.

The disk cache becomes the store of JAX's persistent cache, by diverting `_get_cache` and
`get_cache_key` in `compilation_cache`, and `compiler._cache_write` (`stored.py`).
`sb.enable_disk_cache` also sets `jax_compilation_cache_dir` and that cache's other settings.

While one of our light programs is compiled or loaded, `compiler.backend_compile_and_load` and
`compilation_cache.get_executable_and_time` are diverted in that thread (`inline.py`).

During our traces, and under `sb.install()`, a parallel scan becomes one equation (`scans.py`). That
diverts `tree_flatten` in `lax.control_flow.loops`, when `associative_scan` calls it, and
`lax.lax._reduce_jvp`, for `prod`. The equation has rules in JAX's tables, those of `checkify` and
partial evaluation among them. Any other interpreter, such as `jet`, gets the unrolled scan.

During a trace with a size that depends on data, these hooks act in its thread (`data_sizes.py`):

- `core._canonicalize_dimension`, for a traced integer in a shape;
- `core.concrete_or_error`, for a traced count, `compress`, `unique` and the set functions;
- `core.ShapedArray._bool`, for the argument checks of `lax.top_k` and `compress`;
- `numpy.indexing.rewriting_take` and `ops.scatter._scatter_update`, for `x[...]` and `x.at[...]`;
- in `numpy.lax_numpy`: `_arange`, `_repeat`, and for `nonzero` either `hijax.nonzero` or JAX 0.10's
  `array_creation.zeros`;
- in `random.core`: `_split`, and `math.prod` for `choice`;
- `lax.slicing.slice_p.bind` and `lax.lax.top_k_p.bind`.

The process-wide mode diverts `pjit._pjit_call_impl_python` in every thread that has not paused it,
as the eager fallback does in its own (`dispatching.py`). To answer with no trace it diverts
`pjit._infer_params`, and keeps a table on each jitted function's `cache_miss` (`entering.py`). It
diverts `numpy.indexing._gather` (`gathering.py`), and evicts the user's functions from
`trace_to_jaxpr`.

While a trace runs that will serve other sizes, `sys.setprofile` is set in its thread, to learn
which Python code runs (`watching.py`).
"""

from . import versions as versions  # first, so that a missing name gets a clear error

# isort: split
import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax._src import (
    api,
    api_util,
    config,
    core,
    effects,
    layout,
    mesh,
    source_info_util,
    xla_bridge,
)
from jax._src.interpreters import mlir, partial_eval
from jaxlib import xla_client

Jaxpr = Any  # open or closed: from JAX 0.11 they are one class
Equation = Any
Aval = Any

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"
DISK_HIT_EVENT = "/jax/compilation_cache/cache_hits"

ShapedArray: Any = core.ShapedArray
InputEffect: Any = effects.JaxprInputEffect
MAKES_A_REFERENCE: Any = core.internal_mutable_array_effect
ShardingTypeError = core.ShardingTypeError
ArrayImpl: Any = xla_client.ArrayImpl
DebugNansError = api_util.InternalFloatingPointError  # `jit` translates it; a `Compiled` does not
is_array_like: Callable[[object], bool] = core.valid_jaxtype
is_committed: Callable[[Any], bool] = operator.attrgetter("_committed")  # without a property
flatten: Callable[..., tuple[list[Any], Any]] = jax.tree_util.default_registry.flatten

_trace_context = config.trace_context
_trace, _axes = core.trace_state_strong_ref, core.axis_env_state
# These change what a trace is compiled to, and not the trace. Pallas's came in JAX 0.11.
_BESIDE_THE_TRACE_CONTEXT = (
    *("device_context", "optimization_level", "memory_fitting_level"),
    *("jax_pallas_auto_assign_collective_ids", "jax_pallas_auto_assign_collective_ids_limit"),
)
_ABSENT = types.SimpleNamespace(name="", value=None)
_settings = [(vars(config) | vars(mesh)).get(name, _ABSENT) for name in _BESIDE_THE_TRACE_CONTEXT]
_mesh, _speed, _memory, _ids, _most_ids = _settings  # every call reads them, and a loop is slow


def jit_key() -> tuple[Any, ...]:
    """Every setting for which `jit` keeps another executable, such as x64 or the mesh."""
    return _trace_context(), _mesh.value, _speed.value, _memory.value, _ids.value, _most_ids.value


def named_settings(key: tuple[Any, ...]) -> dict[str, Any]:
    """The settings in a `jit_key`. An old key lacks those that Pallas has added since."""
    beside = zip(["mesh", *(each.name for each in _settings[1:])], key[1:], strict=True)
    return dict(zip(config.trace_context_names(), key[0], strict=False)) | dict(beside)


def outside_any_trace() -> bool:
    """`core.trace_ctx.is_top_level`, without the two properties that it calls."""
    return _trace.value is core.eval_trace and _axes.value is core.top_axis_env


def fingerprints(leaves: Iterable[Any], otherwise: Callable[[Any], Any]) -> list[Any]:
    """An uncommitted array's is its type, read a few times faster than by `jax.typeof`."""
    found = []
    for x in leaves:
        if type(x) is ArrayImpl and not x._committed:
            found.append(x.aval)
        elif type(x) is np.ndarray:
            found.append((x.shape, x.dtype))
        else:
            found.append(otherwise(x))
    return found


def quick_call(compiled: jax.stages.Compiled) -> Callable[..., Any]:
    """What `compiled` calls, which is C++ unless the program has effects."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled.__call__


def bytes_allocated(compiled: jax.stages.Compiled) -> int:
    """What a run needs besides its arguments, or 0 if the backend does not say."""
    memory = compiled.memory_analysis()
    return int(memory.temp_size_in_bytes + memory.output_size_in_bytes) if memory else 0


def closes_over_a_ref(compiled: Any) -> bool:
    mutated = compiled._executable._mut
    return bool(mutated and mutated.in_mut)


def default_platform() -> str:
    """Such as "cuda", as `lax.platform_dependent` spells it; `jax.default_backend` says "gpu"."""
    return xla_bridge.canonicalize_platform(jax.default_backend())


def jit_is_disabled() -> bool:
    return bool(config.disable_jit.value)


def array_makers(
    like: jax.Array, dtype: Any, weak_type: bool
) -> Callable[[tuple[int, ...]], Callable[[np.ndarray], jax.Array]]:
    """For each shape, a function that puts host data on the one device of `like`, with no compile.

    `jax.device_put` is several times slower and cannot make a weakly typed array.
    """
    put: Any = xla_client.batched_device_put
    own, committed, ndim = like.sharding, like.committed, like.ndim
    space, devices = jax.typeof(like).memory_space, [*own.device_set]
    if not (is_named := isinstance(own, jax.NamedSharding)):
        own = like.addressable_data(0).sharding

    def for_shape(shape: tuple[int, ...]) -> Callable[[np.ndarray], jax.Array]:
        aval, sharding = _array_type(shape, dtype, weak_type, space), own
        if is_named:
            sharding = own if len(shape) == ndim else own.update(spec=jax.P())  # type: ignore[attr-defined]
            aval = core.update_aval_with_sharding(aval, sharding)
        return lambda data: put(aval, sharding, [data], devices, committed, enable_x64=True)

    return for_shape


@functools.lru_cache(maxsize=1024)
def _array_type(shape: tuple[int, ...], dtype: Any, weak_type: bool, space: Any) -> Aval:
    return ShapedArray(shape, dtype, weak_type, memory_space=space)


def shards_maker(
    shape: tuple[int, ...], sharding: Any, like: jax.Array
) -> Callable[[Sequence[np.ndarray]], jax.Array]:
    """As `array_maker`, for the data of each of this process's shards."""
    put: Any = xla_client.batched_device_put
    aval = ShapedArray(shape, like.dtype, like.weak_type, memory_space=like.aval.memory_space)
    aval = core.update_aval_with_sharding(aval, sharding)
    devices = [*sharding.addressable_devices_indices_map(shape)]
    return lambda shards: put(aval, sharding, shards, devices, True, enable_x64=True)


def captured_contexts() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """The settings now in force, as a context manager for later, or for another thread."""
    holders = [*config.config._value_holders.values(), core.axis_env_state]
    holders += [each for module in (api, config, layout, mesh) for each in vars(module).values()]
    settings = {id(each): each for each in holders if isinstance(each, config.config_ext.Config)}
    del settings[id(config.no_tracing)]  # it shapes no program
    captured = [(setting, setting.get_local(), setting.value) for setting in settings.values()]

    @contextlib.contextmanager
    def enter() -> Iterator[None]:
        outer = [(setting, setting.swap_local(local)) for setting, local, _ in captured]
        try:
            for setting, local, value in captured:
                if setting.value is not value:  # the global value has changed since
                    before = jit_key()
                    setting.set_local(value)
                    if jit_key() == before:  # such as logging, which should follow the global
                        setting.set_local(local)
            yield
        finally:
            for setting, local in outer:
                setting.set_local(local)

    return enter


def is_own(primitive: jex.Primitive) -> bool:
    """Whether JAX defines a primitive, so that a user's `Primitive("add")` is not taken for one."""
    return primitive in own_primitives()


def own_primitives() -> frozenset[jex.Primitive]:
    return _primitives_in_modules(len(sys.modules))  # JAX imports Pallas and others on demand


@functools.lru_cache(maxsize=1)
def _primitives_in_modules(_module_count: int) -> frozenset[jex.Primitive]:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src")]
    members = (member for module in modules for member in list(vars(module).values()))
    return frozenset(member for member in members if issubclass(type(member), jex.Primitive))


def lowered_function(primitive: jex.Primitive) -> Callable[..., Any] | None:
    """The `f` of `mlir.lower_fun(f)`, if every backend here lowers the primitive by that."""
    if not versions.LOWERINGS.is_on():
        return None
    general = mlir._lowerings.get(primitive)
    tables = (mlir._platform_specific_lowerings[name] for name in xla_bridge.backends())
    rules = [getattr(table.get(primitive, general), "rule", None) for table in tables]
    if any(getattr(rule, "__code__", None) is not _LOWER_FUN_CODE for rule in rules):
        return None
    first, *others = (inspect.getclosurevars(rule).nonlocals["fun"] for rule in rules if rule)
    return first if all(other is first for other in others) else None


_LOWER_FUN_CODE = mlir.lower_fun(abs).__code__


def as_call(equation: Equation, body: Jaxpr) -> Equation:
    """An equation with the same operands, results, effects and source, which calls `body`."""
    return equation.replace(primitive=core.closed_call_p, params={"call_jaxpr": body})


def rebuilt(
    jaxpr: Jaxpr, equations: list[Equation], outputs: list[Any], consts: list[Any]
) -> Jaxpr:
    changed = open_jaxpr(jaxpr)[0].replace(eqns=equations, outvars=outputs)
    return jex.ClosedJaxpr(changed, consts) if isinstance(jaxpr, jex.ClosedJaxpr) else changed


def to_base_primitives(jaxpr: Jaxpr) -> Jaxpr:
    """Expand composite primitives (`searchsorted`, `nonzero`...) into those that XLA knows."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The equations and the constants of a jaxpr, whether it is closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def is_jaxpr(value: object) -> bool:
    return issubclass(type(value), (jex.Jaxpr, jex.ClosedJaxpr))


def bind(primitive: jex.Primitive, arrays: list[Any], params: Mapping[str, Any]) -> Any:
    results = primitive.bind(*arrays, **primitive.get_bind_params(dict(params)))
    return [*results] if primitive.multiple_results else results  # `shard_map` gives no list


def equation_context(equation: Equation) -> contextlib.AbstractContextManager[Any]:
    """The settings under which an equation was traced, such as the threefry layout."""
    return equation.ctx.manager  # type: ignore[no-any-return]


def equation_source(equation: Equation) -> contextlib.AbstractContextManager[Any]:
    """Attribute whatever is traced in this context to an equation's line and named scopes."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def equation_frames(equation: Equation) -> list[tuple[str, int]]:
    """File and line of each caller of an equation that is outside JAX, innermost first."""
    return frames_of(equation.source_info)


def equation_stack(equation: Equation) -> Hashable:
    """Equal for the equations that were made by the same calls, as in the turns of a loop."""
    return equation.source_info.traceback  # type: ignore[no-any-return]


def frames_of(source_info: Any) -> list[tuple[str, int]]:
    frames = source_info_util.user_frames(source_info.traceback)
    return [(frame.file_name, frame.start_line) for frame in frames]


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_threefry(key_dtype: Any) -> bool:
    return bool(key_dtype._impl.name == "threefry2x32")


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    aval = jax.typeof(array)
    if aval.weak_type == weak_type:
        return array
    converted: jax.Array = jax.lax.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=weak_type, sharding=None
    )
    return converted
