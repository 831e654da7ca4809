"""Llama, with a key-value cache that grows by concatenation."""

from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from .generation_config import GENERATION_KEYS
from .hub import MODEL_KEYS, Checkpoint, Weights, harmless
from .layers import column, join, linear

Cache = list[tuple[jax.Array, jax.Array]]
"""For each layer, the keys and the values so far: (head, position, feature)."""


_RopeType = Literal["default", "linear", "llama3"]


class Rope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How positions are stretched to reach past those that the model was first trained on."""

    rope_type: _RopeType | None = None
    type: _RopeType | None = None  # its older name
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int | None = None


@jax.tree_util.register_static
class Config(msgspec.Struct, frozen=True):
    """What matters in `config.json`. A value that is not listed here is refused."""

    num_hidden_layers: int
    num_attention_heads: int
    hidden_size: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # transformers 5 has this for the two above
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def frequencies(self) -> np.ndarray:
        """For each pair of a head's features, the angle that one position turns it by."""
        # As in `transformers`, the older key wins whole, unless it is empty.
        given = self.rope_scaling, self.rope_parameters
        rope = next((each for each in given if each not in (None, Rope())), None) or Rope()
        kind = rope.rope_type or rope.type
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        plain: np.ndarray = (rope.rope_theta or self.rope_theta) ** -exponents
        kept = np.full_like(plain, kind != "linear")
        if kind == "llama3":  # only the slow pairs are stretched
            trained_on = rope.original_max_position_embeddings or self.max_position_embeddings
            turns = plain * trained_on / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)


def read_config(checkpoint: Checkpoint) -> Config:
    checkpoint.require_only()
    ignorable = {
        **GENERATION_KEYS,
        **MODEL_KEYS,
        **harmless("attention_dropout pretraining_tp is_llama_config is_decoder"),
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
    }
    return checkpoint.read("config.json", Config, ignorable)


def load_weights(checkpoint: Checkpoint, config: Config) -> Weights:
    arrays, names = checkpoint.arrays(), [*_array_names(config)]
    table, head = "model.embed_tokens.weight", "lm_head.weight"
    # `transformers` ties the two only if one is missing or they are equal.
    if config.tie_word_embeddings and head in arrays:
        arrays.setdefault(table, arrays[head])
        if np.array_equal(arrays[table], arrays[head]):
            del arrays[head]
    if head in arrays or not config.tie_word_embeddings:
        names.append(head)
    weights = checkpoint.weights(arrays, names, r".*\.rotary_emb\.inv_freq")
    for layer in range(config.num_hidden_layers):
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        join(weights, f"{attention}.qkv_proj", [f"{attention}.{part}_proj" for part in "qkv"])
        join(weights, f"{mlp}.gate_up_proj", [f"{mlp}.gate_proj", f"{mlp}.up_proj"])
    return weights | {"config": config}


def _array_names(config: Config) -> Iterator[str]:
    yield from ("model.embed_tokens.weight", "model.norm.weight")
    has_bias = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], False),
        **{f"self_attn.{part}_proj": config.attention_bias for part in "qkvo"},
        **{f"mlp.{part}_proj": config.mlp_bias for part in ("gate", "up", "down")},
    }
    for layer in range(config.num_hidden_layers):
        for name, is_biased in has_bias.items():
            yield f"model.layers.{layer}.{name}.weight"
            yield from [f"model.layers.{layer}.{name}.bias"] * is_biased


def rms_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    mean_square = (x * x).mean(axis=0) + weights["config"].rms_norm_eps
    return x * jax.lax.rsqrt(mean_square) * column(weights, f"{name}.weight")


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def project(weights: Weights, name: str, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Queries as (head, group, position, feature); keys and values as in the cache."""
    config = weights["config"]
    count, width, kv_heads = x.shape[1], config.head_size, config.kv_heads
    heads = linear(weights, f"{name}.qkv_proj", x).reshape(-1, width, count).mT
    turned = rotate(heads[:-kv_heads], positions[:, None] * config.frequencies)
    queries = turned[:-kv_heads].reshape(kv_heads, -1, count, width)
    return [queries, turned[-kv_heads:], heads[-kv_heads:]]


def attend(q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    """Not with `einsum`, which here orders the operands so that XLA takes a slow kernel."""
    heads, group, count, width = q.shape
    queries = q.reshape(heads, group * count, width) / width**0.5
    scores = (keys @ queries.mT).mT.reshape(heads, group, count, -1)
    is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf))
    mixed = shares.reshape(heads, group * count, -1) @ values
    return mixed.reshape(q.shape).mT.reshape(-1, count)


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = rms_norm(weights, f"{name}.post_attention_layernorm", x)
    gate, up = jnp.split(linear(weights, f"{name}.mlp.gate_up_proj", x), 2)
    return linear(weights, f"{name}.mlp.down_proj", jax.nn.silu(gate) * up)


def next_logits(weights: Weights, x: jax.Array) -> jax.Array:
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return linear(weights, head, rms_norm(weights, "model.norm", x[:, -1:]))[:, 0]


def layers(
    weights: Weights,
    cache: Cache,
    ids: jax.Array,
    positions: jax.Array,
    extend: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, Cache]:
    x = weights["model.embed_tokens.weight"][ids].T
    grown = []
    for layer, (keys, values) in enumerate(cache):
        name = f"model.layers.{layer}"
        normed = rms_norm(weights, f"{name}.input_layernorm", x)
        q, k, v = project(weights, f"{name}.self_attn", normed, positions)
        keys, values = extend(keys, k), extend(values, v)
        grown.append((keys, values))
        x += linear(weights, f"{name}.self_attn.o_proj", attend(q, keys, values, positions))
        x += feed_forward(weights, name, x)
    return next_logits(weights, x), grown


def forward(weights: Weights, cache: Cache, ids: jax.Array) -> tuple[jax.Array, Cache]:
    """The logits of the token that follows `ids`, and the cache with `ids` added."""
    positions = cache[0][0].shape[1] + jnp.arange(ids.shape[0])
    return layers(weights, cache, ids, positions, lambda *both: jnp.concatenate(both, axis=1))


def prefill(weights: Weights, ids: jax.Array) -> tuple[jax.Array, Cache]:
    config = weights["config"]
    empty = jnp.zeros((config.kv_heads, 0, config.head_size))
    return forward(weights, [(empty, empty)] * config.num_hidden_layers, ids)
