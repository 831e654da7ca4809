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


def use_executable_store(store: Any) -> None:
    """Back JAX's persistent cache with an object that has `get`, `put` and `_path`."""
    compilation_cache.reset_cache()
    compilation_cache._cache = store
    compilation_cache._cache_initialized = True
    jax.config.update("jax_compilation_cache_dir", str(store._path))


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
    """JAX's key for an empty program covers jaxlib, XLA's flags and the kind of device."""
    devices = jax.local_devices(backend=platform)
    module: Any = jax.jit(lambda: None).lower().compiler_ir()
    options = xla_client.CompileOptions()
    return compilation_cache.get_cache_key(module, np.array(devices), options, devices[0].client)


@functools.cache
def ignore_names_in_keys(is_ours: Callable[[], bool]) -> None:
    """JAX's key includes a program's name. Renaming a function should not lose its entries."""

    def get_key(original: Callable[..., str], module: Any, *args: Any, **kwargs: Any) -> str:
        attributes = module.operation.attributes
        name = attributes["sym_name"]
        attributes["sym_name"] = ir.StringAttr.get(_NAME_IN_KEYS, module.context)
        try:
            return original(module, *args, **kwargs)
        finally:
            attributes["sym_name"] = name

    patches.divert("jax._src.compilation_cache:get_cache_key", get_key, lambda *_: is_ours())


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
