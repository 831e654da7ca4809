"""A concatenated cache against a fixed-length one that is updated in place by hand."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets_service.models import llama, smollm

from .harness import OURS, Comparison, normal, take_turns

SEQUENCES = 8
BY_HAND = "by hand"


@dataclass(frozen=True)
class Decoder:
    """Layers of attention, each with a cache of its own."""

    layers: int
    capacity: int
    width: int

    def __str__(self) -> str:
        return f"{self.layers} × {self.capacity} × {self.width}"

    def growing(self, caches: list[jax.Array], row: jax.Array) -> Any:
        grown = []
        for cache in caches:
            grown.append(cache := jnp.concatenate([cache, row[None]]))
            row = jax.nn.softmax(cache @ row / self.width) @ cache
        return grown, row

    def fixed(self, caches: list[jax.Array], n: jax.Array, row: jax.Array) -> Any:
        written, is_data = [], jnp.arange(self.capacity) <= n
        for cache in caches:
            written.append(cache := lax.dynamic_update_slice(cache, row[None], (n, 0)))
            row = jax.nn.softmax(jnp.where(is_data, cache @ row / self.width, -jnp.inf)) @ cache
        return written, n + 1, row

    def batched(self, caches: list[jax.Array], n: jax.Array, rows: jax.Array) -> Any:
        written, is_data = [], jnp.arange(self.capacity) <= n[:, None]
        for cache in caches:
            cache = cache.at[jnp.arange(SEQUENCES), n].set(rows, unique_indices=True)
            scores = jnp.where(
                is_data, jnp.einsum("bnd,bd->bn", cache, rows) / self.width, -jnp.inf
            )
            rows = jnp.einsum("bn,bnd->bd", jax.nn.softmax(scores), cache)
            written.append(cache)
        return written, n + 1, rows

    def separate(self, caches: list[list[jax.Array]], n: jax.Array, rows: jax.Array) -> Any:
        steps = [self.fixed(each, n[i], rows[i]) for i, each in enumerate(caches)]
        return [written for written, _, _ in steps], n + 1, jnp.stack([row for *_, row in steps])

    def bucketed(self) -> Any:
        options: Any = {"returns": "padded", "donate_argnames": "caches"}
        return sb.bucketed({"caches": "n, _"}, **options)(self.growing)


class Rows(tuple[jax.Array, ...]):
    """A result for each example. It is one leaf, to be compared with a stacked result."""

    def block_until_ready(self) -> "Rows":
        for row in self:
            row.block_until_ready()
        return self


def by_hand(
    function: Callable[..., Any], caches: Any, start: np.ndarray
) -> Callable[..., jax.Array]:
    step = jax.jit(function, donate_argnums=0)
    buffers, n = jax.tree.map(jnp.array, (caches, start))

    def call(row: np.ndarray) -> jax.Array:
        nonlocal buffers, n
        buffers, n, mixed = step(buffers, n, row)
        return mixed

    return call


def checked_by_hand(model: Decoder, data: np.ndarray, start: int) -> Callable[..., jax.Array]:
    """A floor: only what any bucketed step must do, written for this one function.

    It checks the arguments' types, JAX's settings and the length, passes that in, wraps each cache
    with its new length, and counts the call.
    """

    def flat(n: jax.Array, row: jax.Array, *caches: jax.Array) -> list[jax.Array]:
        written, _, mixed = model.fixed([*caches], n[0], row)
        return [mixed, *written]

    def kind(caches: list[sb.Padded], row: np.ndarray) -> Any:
        leaves, tree = _jax.flatten(caches)
        arrays = [each._buffer for each in leaves]
        return tree, _jax.jit_key(), *_jax.fingerprints([row, *arrays], type)

    growing, sizes = [sb.Padded(x[:start], "n, _") for x in data], Counter[int]()
    donating = jax.jit(flat, donate_argnums=range(2, 2 + model.layers))
    compiled = donating.lower(np.zeros(1, np.int32), data[0, 0], *data).compile()
    programs = {kind(growing, data[0, 0]): _jax.quick_call(compiled)}

    def call(row: np.ndarray) -> jax.Array:
        nonlocal growing
        run, (n, width) = programs[kind(growing, row)], growing[0]._shape
        assert _jax.outside_any_trace()
        assert n < model.capacity
        mixed, *written = run(np.array([n], np.int32), row, *[each._buffer for each in growing])
        growing = [sb.Padded._of(each, (n + 1, width), (0,)) for each in written]
        sizes[n] += 1
        return mixed

    return call


def contest(title: str, rivals: dict[str, Any], rows: np.ndarray) -> Comparison:
    seconds = take_turns(rivals, zip(rows))
    medians = {name: 1e6 * statistics.median(spent) for name, spent in seconds.items()}
    return Comparison(f"Decode step, {title}", "µs", medians, {BY_HAND: 1.1})


def one_step(model: Decoder) -> Comparison:
    """Each step is at a length that was never seen before, as in a first generation."""
    data, start = normal(model.layers, model.capacity, model.width), model.capacity // 2 + 1
    concatenated, growing = model.bucketed(), [sb.Padded(x[:start], "n, _") for x in data]

    def ours(row: np.ndarray) -> jax.Array:
        nonlocal growing
        growing, mixed = concatenated(growing, row)
        return mixed

    rivals = {
        OURS: ours,
        BY_HAND: by_hand(model.fixed, [*data], np.array(start, np.int32)),
        "by hand, with a call's checks": checked_by_hand(model, data, start),
    }
    return contest(str(model), rivals, data[0, start:])


def batched_step(model: Decoder) -> Comparison:
    """Caches of different lengths through `f.map`, against one stacked array of them."""
    data = normal(model.layers, SEQUENCES, model.capacity, model.width)
    starts = model.capacity // 2 + 1 + model.capacity // 28 * np.arange(SEQUENCES, dtype=np.int32)
    concatenated = model.bucketed()
    growing: Any = [[sb.Padded(x[i, :n], "n, _") for x in data] for i, n in enumerate(starts)]

    def ours(rows: np.ndarray) -> Any:
        nonlocal growing
        growing, mixed = zip(*concatenated.map(sb.each(growing), sb.each(rows)), strict=True)
        return Rows(mixed)

    rivals = {
        "f.map": ours,
        BY_HAND: by_hand(model.batched, [*data], starts),
        # A floor: sequences that come and go by themselves cannot share one array.
        "by hand, with separate caches": by_hand(
            model.separate, [[*each] for each in data.swapaxes(0, 1)], starts
        ),
    }
    return contest(f"{SEQUENCES} caches of {model}", rivals, normal(200, SEQUENCES, model.width))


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

    def next_by_hand() -> int:
        nonlocal token, cache, n
        token, cache, n = step(model.weights, cache, n, token)
        return token.item()

    next(tokens)
    seconds = take_turns({OURS: tokens.__next__, BY_HAND: next_by_hand}, [()] * 79)
    rates = {name: 1 / statistics.median(spent) for name, spent in seconds.items()}
    return Comparison("SmolLM2, greedy", "tokens/s", rates)


def run() -> Iterator[Comparison]:
    models = Decoder(1, 4096, 256), Decoder(4, 1024, 384)
    yield from map(one_step, models)
    yield from map(batched_step, models)
    yield language_model()
