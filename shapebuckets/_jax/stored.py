"""Loads an executable from JAX's persistent cache without lowering its program first.

JAX keeps only XLA's part there, and rebuilds the Python part from the lowered program. `wrapping`
saves that part. `jax.experimental.serialize_executable` would save both, but on a CPU it cannot
save an executable that was itself loaded: the copy fails when it is run.
"""

import contextlib
import functools
import gc
import io
import pickle
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax._src import sharding_impls, xla_bridge
from jax._src.interpreters import mlir
from jax.extend.mlir import ir
from jaxlib import xla_client

from . import patches, versions

with contextlib.suppress(ImportError):  # then its feature is off
    from jax._src import compilation_cache

UnspecifiedValue = type(sharding_impls.UNSPECIFIED)  # type: ignore[attr-defined]
_OWN_MODULES = ("jax.", "jaxlib.", "builtins.", "_operator.", "functools.", "numpy.")
_DEEPEST_RULE = 4
_NAME_IN_KEYS = "jit_run"  # stored entries depend on it
_WITHHELD = " withheld"
_ARRAY_CONSTANT = re.compile(r'constant dense(?:_resource<|<(?=["\[]))([^>]*)')
_THREEFRYS_ROTATIONS = {"[13, 15, 26, 6]", "[17, 29, 16, 24]"}


def use_executable_store(current: Callable[[], Any], is_ours: Callable[[], bool]) -> None:
    """Back JAX's persistent cache with `current()`, whenever that is not None. Call it once.

    A store has `get`, `put` and `keeps_arrays`. `is_ours()` says whether this thread is compiling
    one of our executables.
    """

    def get_key(original: Callable[..., str], module: Any, *args: Any, **kwargs: Any) -> str:
        with _unnamed(module) if is_ours() else contextlib.nullcontext():
            key = original(module, *args, **kwargs)
        return key if current().keeps_arrays or not _has_arrays(module) else key + _WITHHELD

    def write(original: Callable[..., None], key: str, seconds: float, *args: Any) -> None:
        if not is_withheld(key):  # JAX would skip a quick compile, but a program has hundreds
            least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
            original(key, max(seconds, least), *args)

    patches.divert(versions.STORE, lambda *_: current(), lambda *_: current())
    patches.divert(versions.KEY, get_key, lambda *_: current())
    patches.divert(versions.WRITE, write, lambda *_: current())


def look_for_a_store_again() -> None:
    """JAX remembers whether its persistent cache was on at the first compile."""
    compilation_cache.reset_cache()


def is_withheld(key: str) -> bool:
    """Whether the executable for one of JAX's keys is kept off the disk."""
    return key.endswith(_WITHHELD)


def _has_arrays(module: Any) -> bool:
    """Whether a program has an array built in, other than one number repeated."""
    text = module.operation.get_asm(large_elements_limit=4, enable_debug_info=False)
    return not {*_ARRAY_CONSTANT.findall(text)} <= _THREEFRYS_ROTATIONS


@contextlib.contextmanager
def _unnamed(module: Any) -> Iterator[None]:
    """JAX's key includes a program's name. Renaming a function should not lose its entries."""
    attributes = module.operation.attributes
    name = attributes["sym_name"]
    attributes["sym_name"] = ir.StringAttr.get(_NAME_IN_KEYS, module.context)
    try:
        yield
    finally:
        attributes["sym_name"] = name


def environment() -> str:
    """All that goes into an executable, besides its program and its options."""
    settings = {**jax.config.values, "jax_compilation_cache_dir": None}
    machines = map(_machine, sorted(xla_bridge.backends()))
    return repr([jax.__version__, sorted(settings.items()), *machines])


def lowering_rules() -> str | None:
    """The functions that lower JAX's own primitives. None if other code has replaced one."""
    if not versions.LOWERINGS.is_on():
        return None
    tables = [
        mlir._lowerings,
        *(mlir._platform_specific_lowerings[p] for p in xla_bridge.backends()),
    ]
    primitives = [each for each in vars(jex.primitives).values() if isinstance(each, jex.Primitive)]
    rules = (getattr(table.get(each), "rule", None) for each in primitives for table in tables)
    names = [name for rule in rules for name in _functions_in(rule, _DEEPEST_RULE)]
    return " ".join(names) if all(name.startswith(_OWN_MODULES) for name in names) else None


def _functions_in(rule: Any, depth: int) -> Iterator[str]:
    if not (depth and callable(rule)):
        return
    parts = [getattr(rule, "__wrapped__", None)]
    if isinstance(rule, functools.partial):
        parts = [rule.func, *rule.args, *rule.keywords.values()]
    elif isinstance(rule, types.FunctionType):
        yield f"{rule.__globals__.get('__name__')}.{rule.__code__.co_qualname}"
        parts = gc.get_referents(*rule.__closure__ or ())
    else:
        yield f"{rule.__module__}.{getattr(rule, '__qualname__', '')}"
    for part in parts:
        yield from _functions_in(part, depth - 1)


@functools.cache
def _machine(platform: str) -> str:
    """JAX's key for an empty program covers jaxlib, XLA's flags and the processor's features."""
    devices = jax.local_devices(backend=platform)
    module: Any = jax.jit(lambda: None).lower().compiler_ir()
    options = xla_client.CompileOptions()
    return compilation_cache.get_cache_key(module, np.array(devices), options, devices[0].client)


def wrapping(lowered: jax.stages.Lowered, compiled: Any, key: str) -> bytes | None:
    """For an executable that JAX has stored under `key`. None if it cannot be rebuilt."""
    unloaded = compiled._executable._unloaded_executable
    if len(unloaded.device_list) > 1 or compiled._params.const_args:
        return None
    # Lowering a custom call also loads its kernel, such as LAPACK's. Without that a run crashes.
    if "custom_call" in lowered.as_text():
        return None
    file = io.BytesIO()
    device = unloaded.device_list[0]
    pickle.dump((key, device.platform, device.id), file)
    _Pickler(file).dump((unloaded, compiled.args_info, compiled.out_tree))
    return file.getvalue()


def unwrapped(saved: bytes) -> jax.stages.Compiled | None:
    """None if JAX's entry has gone."""
    file = io.BytesIO(saved)
    key, platform, device_id = pickle.load(file)
    device = next(each for each in jax.devices(platform) if each.id == device_id)
    devices = xla_client.DeviceList((device,))
    executable, _ = compilation_cache.get_executable_and_time(key, None, device.client, devices)
    if executable is None:
        return None
    live = {"executable": executable, "device": device, "client": device.client}
    unloaded, args_info, out_tree = _Unpickler(file, live).load()
    return jax.stages.Compiled(unloaded.load(), [], args_info, out_tree)


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, xla_client.LoadedExecutable):
            return "executable"
        if isinstance(obj, xla_client.Device):
            return "device"
        return "client" if isinstance(obj, xla_client.Client) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, live: dict[str, Any]) -> None:
        super().__init__(file)
        self._live = live

    def persistent_load(self, pid: Any) -> Any:
        return self._live[pid]
