"""Llama, with a key-value cache that grows by concatenation."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from .hub import Weights, linear

Cache = list[tuple[jax.Array, jax.Array]]
"""For each layer, the keys and the values so far: (head, position, feature)."""

_RopeType = Literal["default", "linear", "llama3"]


class Rope(msgspec.Struct, frozen=True):
    """How positions are stretched to reach past those that the model was first trained on."""

    rope_type: _RopeType = "default"
    type: _RopeType | None = None  # its older name
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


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
    quantization_config: None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def frequencies(self) -> np.ndarray:
        """For each pair of a head's features, the angle that one position turns it by."""
        rope = self.rope_parameters or self.rope_scaling or Rope()
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        plain: np.ndarray = (rope.rope_theta or self.rope_theta) ** -exponents
        kept = np.full_like(plain, (rope.type or rope.rope_type) != "linear")
        if (rope.type or rope.rope_type) == "llama3":  # only the slow pairs are stretched
            turns = plain * rope.original_max_position_embeddings / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)


def rms_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scale: jax.Array = weights[f"{name}.weight"]
    mean_square = (x * x).mean(-1, keepdims=True) + weights["config"].rms_norm_eps
    return x * jax.lax.rsqrt(mean_square) * scale


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def project(weights: Weights, name: str, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Queries as (head, group, position, feature); keys and values as in the cache."""
    config = weights["config"]
    q, k, v = (
        linear(weights, f"{name}.{part}_proj", x)
        .reshape(x.shape[0], config.kv_heads, -1, config.head_size)
        .transpose(1, 2, 0, 3)
        for part in "qkv"
    )
    angles = positions[:, None] * config.frequencies
    return [rotate(q, angles), rotate(k[:, 0], angles), v[:, 0]]


def attend(q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    scores = jnp.einsum("hgqd,hkd->hgqk", q, keys) / q.shape[-1] ** 0.5
    is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
    mixed = jnp.einsum(
        "hgqk,hkd->qhgd", jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf)), values
    )
    return mixed.reshape(mixed.shape[0], -1)


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = rms_norm(weights, f"{name}.post_attention_layernorm", x)
    gate, up = (linear(weights, f"{name}.mlp.{part}_proj", x) for part in ("gate", "up"))
    return linear(weights, f"{name}.mlp.down_proj", jax.nn.silu(gate) * up)


def next_logits(weights: Weights, x: jax.Array) -> jax.Array:
    head = "model.embed_tokens" if weights["config"].tie_word_embeddings else "lm_head"
    logits: jax.Array = weights[f"{head}.weight"] @ rms_norm(weights, "model.norm", x[-1])
    return logits


def layers(
    weights: Weights,
    cache: Cache,
    ids: jax.Array,
    positions: jax.Array,
    extend: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, Cache]:
    x = weights["model.embed_tokens.weight"][ids]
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
