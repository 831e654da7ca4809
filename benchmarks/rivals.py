"""The ways to run a workload at varying sizes. Each takes NumPy arrays, and starts cold."""

import functools
from collections.abc import Callable, Sequence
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


def _onnx_session() -> onnxruntime.InferenceSession:
    file = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    # Or its idle threads would spin through the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(file, options)


def onnx_minilm() -> Rival:
    session = _onnx_session()

    def call(ids: np.ndarray) -> np.ndarray:
        row = ids[None].astype(np.int64)
        feed = {"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0}
        pooled = session.run(None, feed)[0][0].mean(0)
        return pooled / np.linalg.norm(pooled)

    return call


def onnx_minilm_in_batches(size: int) -> Rival:
    """It sorts the texts by length, so that each batch needs little padding."""
    session = _onnx_session()

    def call(texts: Sequence[np.ndarray]) -> np.ndarray:
        order = np.argsort([*map(len, texts)])
        pooled = []
        for start in range(0, len(texts), size):
            batch = [texts[i] for i in order[start : start + size]]
            mask = np.int64(np.arange(len(batch[-1])) < [[len(ids)] for ids in batch])
            rows = np.zeros_like(mask)
            rows[mask == 1] = np.concatenate(batch)
            feed = {"input_ids": rows, "attention_mask": mask, "token_type_ids": rows * 0}
            pooled += [np.einsum("bnd,bn->bd", session.run(None, feed)[0], np.float32(mask))]
        sums = np.concatenate(pooled)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return call
