"""The Flax example with a decorator in place of `jax.jit`, so that its requests share batches."""

import dataclasses

import numpy as np

import shapebuckets as sb
from examples.unmodified import flax_embedder as plain

_encode = sb.bucketed({"ids": "_, tokens"}, returns="numpy")(plain.encode.__wrapped__)


def _embed(text: np.ndarray, truncate: bool = False) -> dict[str, np.ndarray]:
    tokens = sb.each(plain.tokenize(each, truncate) for each in text)
    return {"embedding": np.stack(_encode.map(plain.bert.params, tokens))}


model = dataclasses.replace(plain.model, function=_embed)
