"""BERT, with sentence-transformers' pooling: it embeds a text as one vector."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import tokenizers

import shapebuckets as sb

from .hub import Checkpoint, Weights, linear

Ladder = sb.PowersOfTwo | sb.Adaptive | list[int]

# Two rungs for each doubling halve the padding. Below 16 tokens, the time goes on the weights.
BUCKETS = sb.PowersOfTwo(min=16, steps=2)

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x / 2**0.5)),  # JAX's own uses erfc, which is slower
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
}
_POOLINGS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "mean_tokens": lambda x: x.mean(axis=0),
    "cls_token": lambda x: x[0],
    "max_tokens": lambda x: x.max(axis=0),
    "lasttoken": lambda x: x[-1],
}
_POOLING_NAMES = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}


@jax.tree_util.register_static
class Config(msgspec.Struct, frozen=True):
    """What matters in `config.json`. A value that is not listed here is refused."""

    num_hidden_layers: int
    num_attention_heads: int
    hidden_size: int
    max_position_embeddings: int = 512
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "relu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    # These two come from sentence-transformers' files.
    pooling: str = "mean_tokens"
    normalizes: bool = False


def layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    variance = x.var(-1, keepdims=True) + weights["config"].layer_norm_eps
    x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(variance)
    y: jax.Array = x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]
    return y


def heads(weights: Weights, name: str, x: jax.Array) -> list[jax.Array]:
    parts = (linear(weights, f"{name}.self.{part}", x) for part in ("query", "key", "value"))
    return [part.reshape(x.shape[0], weights["config"].num_attention_heads, -1) for part in parts]


def attention(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    q, k, v = heads(weights, name, x)
    scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape)
    return linear(weights, f"{name}.output.dense", mixed)


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    activation = _ACTIVATIONS[weights["config"].hidden_act]
    hidden = activation(linear(weights, f"{name}.intermediate.dense", x))
    return linear(weights, f"{name}.output.dense", hidden)


def hidden_states(
    weights: Weights, ids: jax.Array, attend: Callable[..., jax.Array] = attention
) -> jax.Array:
    x: jax.Array = weights["embeddings.word_embeddings.weight"][ids]
    x += weights["embeddings.position_embeddings.weight"][jnp.arange(ids.shape[0])]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = layer_norm(weights, "embeddings", x)
    for layer in range(weights["config"].num_hidden_layers):
        name = f"encoder.layer.{layer}"
        x += attend(weights, f"{name}.attention", x)
        x = layer_norm(weights, f"{name}.attention.output", x)
        x = layer_norm(weights, f"{name}.output", x + feed_forward(weights, name, x))
    return x


def encode(weights: Weights, ids: jax.Array) -> jax.Array:
    """The embedding of one text's tokens."""
    pooled = _POOLINGS[weights["config"].pooling](hidden_states(weights, ids))
    return pooled / jnp.linalg.norm(pooled) if weights["config"].normalizes else pooled


class _Module(msgspec.Struct):
    path: str
    type: str


class _TextSettings(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Prompts(msgspec.Struct):
    default_prompt_name: None = None


class Embedder:
    """Text in, vectors out."""

    def __init__(self, checkpoint: Checkpoint, name: str, buckets: Ladder | None = None) -> None:
        config = _with_pooling(checkpoint.read("config.json", Config), checkpoint)
        if config.is_decoder:
            raise checkpoint.refusal("it is a decoder, not an embedder")
        checkpoint.read("config_sentence_transformers.json", _Prompts, _Prompts())
        text = checkpoint.read("sentence_bert_config.json", _TextSettings, _TextSettings())
        positions = config.max_position_embeddings
        self.max_tokens = min(text.max_seq_length or positions, positions)
        self.width = config.hidden_size
        self._lowers_case = text.do_lower_case
        self._tokenizer = checkpoint.tokenizer()
        self.weights: Weights = {
            _plain_name(key): array
            for key, array in checkpoint.arrays().items()
            if re.match(r"(bert\.)?(embeddings|encoder)\.", key)
        } | {"config": config}
        self.encode = sb.bucketed(
            {"ids": "n"}, buckets=buckets or BUCKETS, returns="numpy", name=name
        )(encode)

    def tokenize(self, text: str) -> tuple[np.ndarray, bool]:
        """The tokens, and whether the text had to be cut to `max_tokens`."""
        text, most = text.lower() if self._lowers_case else text, self.max_tokens
        ids = self._tokenizer.encode(text, truncation=tokenizers.Truncation(most + 1)).ids
        if was_cut := len(ids) > most:
            ids = self._tokenizer.encode(text, truncation=tokenizers.Truncation(most)).ids
        return np.array(ids, np.int32), was_cut


def _with_pooling(config: Config, checkpoint: Checkpoint) -> Config:
    """With no `modules.json` it is the plain mean, as in sentence-transformers."""
    pooling, normalizes = "mean_tokens", False
    for module in checkpoint.read("modules.json", list[_Module], []):
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            pooling = _pooling_mode(checkpoint.read(f"{module.path}/config.json", dict[str, Any]))
        elif kind == "Normalize":
            normalizes = True
        elif kind != "Transformer":
            raise checkpoint.refusal(f"its module {kind!r} is not supported")
    if pooling not in _POOLINGS:
        raise checkpoint.refusal(f"its pooling is {pooling!r}, not one of {list(_POOLINGS)}")
    return msgspec.structs.replace(config, pooling=pooling, normalizes=normalizes)


def _pooling_mode(settings: Mapping[str, Any]) -> str:
    """Older files have a flag for each mode, and newer ones name it."""
    if named := str(settings.get("pooling_mode") or ""):
        return _POOLING_NAMES.get(named, named)
    flags = (key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on)
    return "+".join(key.removeprefix("pooling_mode_") for key in flags)


def _plain_name(key: str) -> str:
    """Pre-training adds a prefix, and old checkpoints have other words for a norm's weights."""
    return key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
