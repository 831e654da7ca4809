"""BERT and RoBERTa: one vector for a text, or one score for a pair of texts."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import msgspec

from .hub import Checkpoint, Weights
from .layers import column, join, linear

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x / 2**0.5)),  # JAX's own uses erfc, which is slower
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
}
POOLINGS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "mean": lambda x: x.mean(axis=1),
    "cls": lambda x: x[:, 0],
    "max": lambda x: x.max(axis=1),
    "lasttoken": lambda x: x[:, -1],
}
POOLER = "pooler_output"
"""In place of a pooling: the layer that BERT itself puts on its first token."""


class Architecture(msgspec.Struct, frozen=True):
    """What matters in `config.json`. A value that is not listed here is refused."""

    model_type: Literal["bert", "roberta", "xlm-roberta"]
    num_hidden_layers: int
    num_attention_heads: int
    hidden_size: int
    max_position_embeddings: int = 512
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "relu"] = "gelu"
    pad_token_id: int | None = 1

    @property
    def first_position(self) -> int:
        """RoBERTa keeps the positions up to its padding token's id for that token."""
        return 0 if self.model_type == "bert" else (self.pad_token_id or 0) + 1


@jax.tree_util.register_static
class Config(Architecture, frozen=True):
    """With what follows the last layer, which sentence-transformers' files say."""

    pooling: str = "mean"
    normalizes: bool = False
    width: int | None = None
    """How much of the vector is kept."""
    is_scorer: bool = False
    has_sigmoid: bool = False

    @property
    def head(self) -> tuple[str, ...]:
        """The linear layers on the first token."""
        if not self.is_scorer:
            return ("pooler.dense",) if self.pooling == POOLER else ()
        is_bert = self.model_type == "bert"
        return (
            ("pooler.dense", "classifier")
            if is_bert
            else ("classifier.dense", "classifier.out_proj")
        )


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x -= x.mean(axis=0)
    x *= jax.lax.rsqrt((x * x).mean(axis=0) + weights["config"].layer_norm_eps)
    scale, shift = (column(weights, f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
    return x * scale + shift


def heads(weights: Weights, name: str, x: jax.Array) -> list[jax.Array]:
    """The queries, the keys and the values, each as (head, feature, position)."""
    joined = linear(weights, f"{name}.self.qkv", x)
    return [*joined.reshape(3, weights["config"].num_attention_heads, -1, x.shape[1])]


def attention(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    q, k, v = heads(weights, name, x)
    scores = jnp.einsum("hdk,hdq->hkq", k, q / q.shape[1] ** 0.5)
    shares = jnp.exp(scores - scores.max(axis=1, keepdims=True))
    mixed = v @ shares / shares.sum(axis=1, keepdims=True)  # a softmax, divided where it is smaller
    return linear(weights, f"{name}.output.dense", mixed.reshape(x.shape))


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    activation = _ACTIVATIONS[weights["config"].hidden_act]
    hidden = activation(linear(weights, f"{name}.intermediate.dense", x))
    return linear(weights, f"{name}.output.dense", hidden)


def positions(config: Config, ids: jax.Array) -> jax.Array:
    if not config.first_position:
        return jnp.arange(ids.shape[0])
    counts = ids != config.pad_token_id  # a text may spell that token out
    return config.first_position - 1 + jnp.cumsum(counts) * counts


def hidden_states(
    weights: Weights,
    ids: jax.Array,
    attend: Callable[..., jax.Array] = attention,
    types: jax.Array | int = 0,
) -> jax.Array:
    x: jax.Array = weights["embeddings.word_embeddings.weight"][ids]
    x += weights["embeddings.position_embeddings.weight"][positions(weights["config"], ids)]
    x += weights["embeddings.token_type_embeddings.weight"][types]
    x = layer_norm(weights, "embeddings", x.T)
    for layer in range(weights["config"].num_hidden_layers):
        name = f"encoder.layer.{layer}"
        x += attend(weights, f"{name}.attention", x)
        x = layer_norm(weights, f"{name}.attention.output", x)
        x = layer_norm(weights, f"{name}.output", x + feed_forward(weights, name, x))
    return x


def encode(weights: Weights, ids: jax.Array) -> jax.Array:
    """The embedding of one text's tokens."""
    config, states = weights["config"], hidden_states(weights, ids)
    if config.pooling == POOLER:
        pooled = jnp.tanh(linear(weights, config.head[0], states[:, :1]))[:, 0]
    else:
        pooled = POOLINGS[config.pooling](states)
    return (pooled / jnp.linalg.norm(pooled) if config.normalizes else pooled)[: config.width]


def score(weights: Weights, ids: jax.Array, types: jax.Array) -> jax.Array:
    """How well a document answers a query. `types` says which of the two each token is from."""
    config = weights["config"]
    first = hidden_states(weights, ids, types=types)[:, :1]
    logit = linear(weights, config.head[1], jnp.tanh(linear(weights, config.head[0], first)))[0, 0]
    return jax.nn.sigmoid(logit) if config.has_sigmoid else logit


def load_weights(checkpoint: Checkpoint, config: Config) -> Weights:
    arrays = {_plain_name(key): array for key, array in checkpoint.arrays().items()}
    # The heads for other tasks, and two ranges that old versions saved.
    unused = r"(cls|lm_head|pooler|classifier)\..*|embeddings\.(position|token_type)_ids"
    weights = checkpoint.weights(arrays, [*_array_names(config)], unused)
    for layer in range(config.num_hidden_layers):
        name = f"encoder.layer.{layer}.attention.self"
        join(weights, f"{name}.qkv", [f"{name}.{part}" for part in ("query", "key", "value")])
    return weights | {"config": config}


def _array_names(config: Config) -> Iterator[str]:
    yield from (f"embeddings.{of}_embeddings.weight" for of in ("word", "position", "token_type"))
    in_a_layer = (
        *(f"attention.self.{part}" for part in ("query", "key", "value")),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    layers = (f"encoder.layer.{i}.{x}" for i in range(config.num_hidden_layers) for x in in_a_layer)
    for name in ("embeddings.LayerNorm", *layers, *config.head):
        yield from (f"{name}.weight", f"{name}.bias")


def _plain_name(key: str) -> str:
    """A model with a head adds a prefix, and old ones have other words for a norm's weights."""
    return (
        re.sub(r"^(bert|roberta)\.", "", key).replace(".gamma", ".weight").replace(".beta", ".bias")
    )
