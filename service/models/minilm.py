"""all-MiniLM-L6-v2: a six-layer BERT, with mean pooling, that embeds a text in 384 numbers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import shapebuckets as sb

from . import hub
from .hub import Weights

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = 6
HEADS = 12
WIDTH = 384
MAX_TOKENS = 256  # the limit that the model's authors give, though it has 512 positions


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-12)
    return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]


def heads(weights: Weights, name: str, x: jax.Array) -> list[jax.Array]:
    parts = (linear(weights, f"{name}.self.{part}", x) for part in ("query", "key", "value"))
    return [part.reshape(x.shape[0], HEADS, -1) for part in parts]


def attention(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    q, k, v = heads(weights, name, x)
    scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape)
    return linear(weights, f"{name}.output.dense", mixed)


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    hidden = jax.nn.gelu(linear(weights, f"{name}.intermediate.dense", x), approximate=False)
    return linear(weights, f"{name}.output.dense", hidden)


def hidden_states(
    weights: Weights, ids: jax.Array, attend: Callable[..., jax.Array] = attention
) -> jax.Array:
    x = weights["embeddings.word_embeddings.weight"][ids]
    x += weights["embeddings.position_embeddings.weight"][jnp.arange(ids.shape[0])]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = layer_norm(weights, "embeddings", x)
    for layer in range(LAYERS):
        name = f"encoder.layer.{layer}"
        x += attend(weights, f"{name}.attention", x)
        x = layer_norm(weights, f"{name}.attention.output", x)
        x = layer_norm(weights, f"{name}.output", x + feed_forward(weights, name, x))
    return x


def encode(weights: Weights, ids: jax.Array) -> jax.Array:
    """The unit-length embedding of one text's tokens."""
    pooled = hidden_states(weights, ids).mean(axis=0)
    unit: jax.Array = pooled / jnp.linalg.norm(pooled)
    return unit


class Embedder:
    """Text in, vectors out."""

    def __init__(self, buckets: sb.PowersOfTwo | sb.Adaptive | list[int] | None = None) -> None:
        self._tokenizer = hub.load_tokenizer(REPOSITORY)
        self.weights = hub.load_weights(REPOSITORY)
        self.encode = sb.bucketed(
            {"ids": "n"}, buckets=buckets or sb.PowersOfTwo(), returns="numpy", name="minilm"
        )(encode)

    def tokenize(self, text: str) -> tuple[np.ndarray, bool]:
        """The tokens, and whether the text had to be cut to `MAX_TOKENS`."""
        ids = self._tokenizer.encode(text, truncation=tokenizers.Truncation(MAX_TOKENS + 1)).ids
        if was_cut := len(ids) > MAX_TOKENS:
            ids = self._tokenizer.encode(text, truncation=tokenizers.Truncation(MAX_TOKENS)).ids
        return np.array(ids, np.int32), was_cut
