"""A concatenated cache against a fixed-length one that is updated in place by hand."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shapebuckets as sb
from shapebuckets_service.models import smollm

from .harness import OURS, Comparison, take_turns
from .workloads import normal

CAPACITY, WIDTH = 4096, 256


def one_step() -> Comparison:
    """Each step is at a length that was never seen before, as in a first generation."""

    @sb.bucketed({"cache": "n, _"}, returns="padded", donate_argnames="cache")
    def concatenated(cache: jax.Array, row: jax.Array) -> Any:
        cache = jnp.concatenate([cache, row[None]])
        return cache, jax.nn.softmax(cache @ row / WIDTH) @ cache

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
    medians = {name: 1e6 * statistics.median(spent) for name, spent in seconds.items()}
    return Comparison(f"Decode step, {CAPACITY} × {WIDTH} cache", "µs", medians, {"by hand": 1.2})


def language_model() -> Comparison:
    model = smollm.Generator()
    ids = model.tokenize("Write a long story about a lighthouse.")
    tokens = model.tokens(ids, 80)
    token, prompt_cache = model.prefill(model.weights, ids)
    cache = jax.tree.map(lambda padded: padded._buffer, prompt_cache)  # zero-padded to 128
    n = jnp.int32(len(ids))

    def fixed(weights: Any, cache: Any, n: jax.Array, token: jax.Array) -> Any:
        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(old, new, n, axis=1)

        return *smollm.layers(weights, cache, token, n[None], write), n + 1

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
    yield language_model()
