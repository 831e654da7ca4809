"""The ways to run a workload at varying sizes. Each takes NumPy arrays, and starts cold."""

import functools
from collections.abc import Callable
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

import shapebuckets as sb

from .workloads import Workload

Rival = Callable[..., Any]


def rung(size: int) -> int:
    return max(8, 1 << (size - 1).bit_length())


def _fresh(function: Rival) -> Rival:
    """JAX caches by function object."""
    return functools.wraps(function)(lambda *args: function(*args))


def ours(work: Workload, **options: Any) -> Rival:
    function = sb.bucketed(work.dims, returns="numpy", on_unsupported="raise", **options)
    return functools.partial(function(_fresh(work.plain)), work.weights)


def plain_jit(work: Workload) -> Rival:
    function = jax.jit(_fresh(work.plain))
    return lambda *arrays: np.asarray(function(work.weights, *arrays))


def exported(work: Workload) -> Rival:
    """It traces once, and still compiles for each shape."""
    scope = jax.export.SymbolicScope()
    structs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(spec, scope=scope, like=x.shape), x.dtype)
        for spec, x in zip(work.dims.values(), work.example(8), strict=True)
    ]
    function = jax.jit(jax.export.export(jax.jit(_fresh(work.plain)))(work.weights, *structs).call)
    return lambda *arrays: np.asarray(function(work.weights, *arrays))


def jnp_pad_wrapper(work: Workload) -> Rival:
    function = jax.jit(_fresh(work.masked))

    def call(*arrays: np.ndarray) -> np.ndarray:
        padded = [
            jnp.pad(x, [(0, rung(len(x)) - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays
        ]
        result = function(work.weights, np.array([*map(len, arrays)], np.int32), *padded)
        return np.asarray(result[: len(arrays[0])] if work.trims else result)

    return call


def by_hand(work: Workload, room: Callable[[int], int] = rung) -> Rival:
    function = jax.jit(_fresh(work.masked))

    def pad(array: np.ndarray) -> np.ndarray:
        padded = np.zeros((room(len(array)), *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        return padded

    def call(*arrays: np.ndarray) -> np.ndarray:
        lengths = np.array([*map(len, arrays)], np.int32)
        result = np.asarray(function(work.weights, lengths, *map(pad, arrays)))
        return result[: len(arrays[0])] if work.trims else result

    return call


def onnx_minilm() -> Rival:
    file = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    # Or its idle threads would spin through the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)

    def call(ids: np.ndarray) -> np.ndarray:
        row = ids[None].astype(np.int64)
        feed = {"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0}
        pooled = session.run(None, feed)[0][0].mean(0)
        return pooled / np.linalg.norm(pooled)

    return call
