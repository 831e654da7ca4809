"""MiniLM under plain `jax.jit`, for the worker to serve."""

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets_service import Model
from shapebuckets_service.models import minilm

_model, _encode = minilm.Embedder(), jax.jit(minilm.encode)


def _embed(text: np.ndarray, truncate: bool = True) -> dict[str, np.ndarray]:
    with sb.paused():  # or the worker would bucket it
        vectors = [_encode(_model.weights, _model.tokenize(each)[0]) for each in text]
    return {"embedding": np.stack(vectors)}


embed = Model("embed", _embed, example={"text": ["An example."]}, parameters={"truncate": bool})
