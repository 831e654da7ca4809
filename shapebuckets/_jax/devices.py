"""Layouts, meshes and the coordinator of several processes."""

import contextlib
import functools
from typing import Any

import jax
from jax._src import mesh
from jaxlib import xla_client

from . import versions

with contextlib.suppress(ImportError):  # then its feature is off
    from jax._src import distributed


def own_layout(array: Any) -> Any:
    """An array's layout, unless it is the default one. Only a committed array has another."""
    if type(array) is not xla_client.ArrayImpl or not array._committed or array.is_deleted():
        return None
    default = _default_layout(array.dtype, array.shape, array.sharding)
    return None if default is None or array._pjrt_layout == default else array.format.layout


@functools.lru_cache(maxsize=4096)
def _default_layout(dtype: Any, shape: tuple[int, ...], sharding: Any) -> Any:
    device = next(iter(sharding.addressable_devices or sharding.device_set))
    try:
        return device.client.get_default_layout(dtype, sharding.shard_shape(shape), device)
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("UNIMPLEMENTED"):  # a backend that has no layouts
            raise
        return None


def current_mesh() -> Any:
    """That of `jax.set_mesh`, or None. `jax.sharding.get_mesh` raises under any trace."""
    found = mesh.get_concrete_mesh()
    return None if found.empty else found


def coordinator() -> Any:
    """The key-value store that `jax.distributed.initialize` connected to, if it was called."""
    versions.PROCESSES.require()
    return distributed.global_state.client
