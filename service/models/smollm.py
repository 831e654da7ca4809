"""SmolLM2-135M-Instruct: a small Llama whose key-value cache grows by concatenation."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb

from .. import BadRequest
from . import hub
from .hub import Weights

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
KV_HEADS = 3
HEAD_SIZE = 64
ROPE_THETA = 100_000.0
MAX_POSITIONS = 8192
TURN_START, TURN_END = 1, 2
SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

Cache = list[tuple[jax.Array, jax.Array]]
"""For each layer, the keys and the values so far: (head, position, feature)."""


def rms_norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None] / ROPE_THETA ** (jnp.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def project(weights: Weights, name: str, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
    """Queries as (head, group, position, feature); keys and values as in the cache."""
    q, k, v = (
        (x @ weights[f"{name}.{part}_proj.weight"].T)
        .reshape(x.shape[0], KV_HEADS, -1, HEAD_SIZE)
        .transpose(1, 2, 0, 3)
        for part in "qkv"
    )
    return [rotate(q, positions), rotate(k[:, 0], positions), v[:, 0]]


def attend(q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    scores = jnp.einsum("hgqd,hkd->hgqk", q, keys) / HEAD_SIZE**0.5
    is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
    mixed = jnp.einsum(
        "hgqk,hkd->qhgd", jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf)), values
    )
    return mixed.reshape(mixed.shape[0], -1)


def feed_forward(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    x = rms_norm(weights[f"{name}.post_attention_layernorm.weight"], x)
    gate, up = (x @ weights[f"{name}.mlp.{part}_proj.weight"].T for part in ("gate", "up"))
    return (jax.nn.silu(gate) * up) @ weights[f"{name}.mlp.down_proj.weight"].T


def likeliest_next(weights: Weights, x: jax.Array) -> jax.Array:
    last = rms_norm(weights["model.norm.weight"], x[-1])
    return (weights["model.embed_tokens.weight"] @ last).argmax(keepdims=True)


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
        normed = rms_norm(weights[f"{name}.input_layernorm.weight"], x)
        q, k, v = project(weights, f"{name}.self_attn", normed, positions)
        keys, values = extend(keys, k), extend(values, v)
        grown.append((keys, values))
        x += attend(q, keys, values, positions) @ weights[f"{name}.self_attn.o_proj.weight"].T
        x += feed_forward(weights, name, x)
    return likeliest_next(weights, x), grown


def forward(weights: Weights, cache: Cache, ids: jax.Array) -> tuple[jax.Array, Cache]:
    """The token that is likeliest to follow `ids`, and the cache with `ids` added."""
    positions = cache[0][0].shape[1] + jnp.arange(ids.shape[0])
    return layers(weights, cache, ids, positions, lambda *both: jnp.concatenate(both, axis=1))


def prefill(weights: Weights, ids: jax.Array) -> tuple[jax.Array, Cache]:
    empty = jnp.zeros((KV_HEADS, 0, HEAD_SIZE))
    return forward(weights, [(empty, empty)] * LAYERS, ids)


class Generator:
    """Greedy replies to a prompt."""

    def __init__(self, max_positions: int = MAX_POSITIONS) -> None:
        self._tokenizer = hub.load_tokenizer(REPOSITORY)
        self.weights = hub.load_weights(REPOSITORY)
        self.max_positions = max_positions
        ladder = sb.PowersOfTwo(min=min(128, max_positions), max=max_positions)
        self.prefill = sb.bucketed(
            {"ids": "n"}, buckets=ladder, returns="padded", name="smollm_prefill"
        )(prefill)
        self.decode = sb.bucketed(
            {"cache": "_, n, _"},
            buckets=ladder,
            returns="padded",
            donate_argnames="cache",
            name="smollm_decode",
        )(forward)

    def tokenize(self, prompt: str) -> np.ndarray:
        """The prompt in the model's chat format."""
        ids: list[int] = []
        for turn in (f"system\n{SYSTEM_PROMPT}", f"user\n{prompt}"):
            ids += [TURN_START, *self._encode(turn), TURN_END, *self._encode("\n")]
        ids += [TURN_START, *self._encode("assistant\n")]
        if len(ids) >= self.max_positions:
            raise BadRequest(
                f"the prompt takes {len(ids)} tokens, but prompt and reply must fit in "
                f"{self.max_positions}; shorten it"
            )
        return np.array(ids, np.int32)

    def tokens(self, ids: np.ndarray, most: int) -> Iterator[int]:
        token, cache = self.prefill(self.weights, ids)  # type: ignore[arg-type]
        for left in reversed(range(min(most, self.max_positions - len(ids)))):
            yield (value := token.item())
            if value == TURN_END or not left:
                return
            token, cache = self.decode(self.weights, cache, token)

    def reply(self, prompt: str, most: int) -> Iterator[str]:
        """The reply, piece by piece. A character may take several tokens."""
        stream = self._tokenizer.decode_stream(skip_special_tokens=True)
        for token in self.tokens(self.tokenize(prompt), most):
            yield stream.step(token) or ""

    def _encode(self, text: str) -> list[int]:
        """A "<|im_end|>" in a prompt is only text."""
        return self._tokenizer.encode(text, encode_special_tokens=True).ids
