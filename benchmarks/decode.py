"""A concatenated cache against a fixed-length one that is updated in place by hand."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shapebuckets as sb
from shapebuckets_service.models import llama, smollm

from .harness import OURS, Comparison, take_turns
from .workloads import normal

CAPACITY, WIDTH = 4096, 256
SEQUENCES = 8


def attend(cache: jax.Array, row: jax.Array) -> Any:
    cache = jnp.concatenate([cache, row[None]])
    return cache, jax.nn.softmax(cache @ row / WIDTH) @ cache


class Rows(tuple[jax.Array, ...]):
    """A result for each example. It is one leaf, to be compared with a stacked result."""

    def block_until_ready(self) -> "Rows":
        for row in self:
            row.block_until_ready()
        return self


def median_microseconds(seconds: dict[str, list[float]]) -> dict[str, float]:
    return {name: 1e6 * statistics.median(spent) for name, spent in seconds.items()}


def one_step() -> Comparison:
    """Each step is at a length that was never seen before, as in a first generation."""
    concatenated = sb.bucketed({"cache": "n, _"}, returns="padded", donate_argnames="cache")(attend)

    def fixed(cache: jax.Array, n: jax.Array, row: jax.Array) -> Any:
        cache = lax.dynamic_update_slice(cache, row[None], (n, 0))
        scores = jnp.where(jnp.arange(CAPACITY) <= n, cache @ row / WIDTH, -jnp.inf)
        return cache, n + 1, jax.nn.softmax(scores) @ cache

    rows, start, step = normal(CAPACITY, WIDTH), CAPACITY // 2 + 1, jax.jit(fixed, donate_argnums=0)
    growing = sb.Padded(rows[:start], "n, _")
    buffer, n = jnp.zeros_like(rows).at[:start].set(rows[:start]), jnp.int32(start)

    def ours(row: np.ndarray) -> jax.Array:
        nonlocal growing
        growing, mixed = concatenated(growing, row)
        return mixed

    def by_hand(row: np.ndarray) -> jax.Array:
        nonlocal buffer, n
        buffer, n, mixed = step(buffer, n, row)
        return mixed

    seconds = take_turns({OURS: ours, "by hand": by_hand}, zip(rows[start:]))
    medians = median_microseconds(seconds)
    return Comparison(f"Decode step, {CAPACITY} × {WIDTH} cache", "µs", medians, {"by hand": 1.1})


def batched_step() -> Comparison:
    """Caches of different lengths through `f.map`, against one stacked array of them."""
    concatenated = sb.bucketed({"cache": "n, _"}, returns="padded", donate_argnames="cache")(attend)

    def fixed(caches: jax.Array, n: jax.Array, rows: jax.Array) -> Any:
        caches = caches.at[jnp.arange(SEQUENCES), n].set(rows, unique_indices=True)
        scores = jnp.einsum("bnd,bd->bn", caches, rows) / WIDTH
        scores = jnp.where(jnp.arange(CAPACITY) <= n[:, None], scores, -jnp.inf)
        return caches, n + 1, jnp.einsum("bn,bnd->bd", jax.nn.softmax(scores), caches)

    data, step = normal(SEQUENCES, CAPACITY, WIDTH), jax.jit(fixed, donate_argnums=0)
    starts = CAPACITY // 2 + 1 + 150 * np.arange(SEQUENCES, dtype=np.int32)
    growing: Any = [sb.Padded(x[:start], "n, _") for x, start in zip(data, starts, strict=True)]
    buffer, n = jnp.array(data), jnp.array(starts)

    def ours(rows: np.ndarray) -> Any:
        nonlocal growing
        growing, mixed = zip(*concatenated.map(sb.each(growing), sb.each(rows)), strict=True)
        return Rows(mixed)

    def by_hand(rows: np.ndarray) -> Any:
        nonlocal buffer, n
        buffer, n, mixed = step(buffer, n, rows)
        return mixed

    seconds = take_turns({"f.map": ours, "by hand": by_hand}, zip(normal(140, SEQUENCES, WIDTH)))
    title = f"Decode step, {SEQUENCES} caches of {CAPACITY} × {WIDTH}"
    return Comparison(title, "µs", median_microseconds(seconds), {"by hand": 1.2})


def language_model() -> Comparison:
    model = smollm.Generator()
    ids = model.tokenize("Write a long story about a lighthouse.")
    tokens = model.tokens(ids, 80)
    logits, prompt_cache = model.prefill(model.weights, ids)
    token = logits.argmax(keepdims=True)
    spare = (0, 0), (0, 128 - len(ids)), (0, 0)  # the bucket that the generator's cache is in
    cache = jax.tree.map(lambda padded: jnp.pad(padded.unpad(), spare), prompt_cache)
    n = jnp.int32(len(ids))

    def fixed(weights: Any, cache: Any, n: jax.Array, token: jax.Array) -> Any:
        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(old, new, n, axis=1)

        logits, cache = llama.layers(weights, cache, token, n[None], write)
        return logits.argmax(keepdims=True), cache, n + 1

    step = jax.jit(fixed, donate_argnames="cache")

    def by_hand() -> int:
        nonlocal token, cache, n
        token, cache, n = step(model.weights, cache, n, token)
        return token.item()

    next(tokens)
    seconds = take_turns({OURS: tokens.__next__, "by hand": by_hand}, [()] * 79)
    rates = {name: 1 / statistics.median(spent) for name, spent in seconds.items()}
    return Comparison("SmolLM2, greedy", "tokens/s", rates)


def run() -> Iterator[Comparison]:
    yield one_step()
    yield batched_step()
    yield language_model()
