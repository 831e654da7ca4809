"""`Adaptive` after it has learned from traffic, on sizes drawn afresh."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb
from shapebuckets._engine.compiling import background
from shapebuckets_service.models import minilm

from . import rivals, workloads
from .harness import OURS, Comparison, scaled, warm_seconds

LEARNING_CALLS, LEARNING_SECONDS = 8000, 25
EXACT = "exact shapes, compiled"


def against_fixed_shapes(
    work: workloads.Workload, learner: Any, calls: Sequence[Sequence[Any]], rounds: int, most: float
) -> Comparison:
    background.wait()
    title = f"Adaptive, {work.name}, {learner.func.stats().compiles} buckets"
    rungs = {len(x): learner.func.explain(work.weights, x).bucket for (x,) in calls}
    contest = {
        OURS: learner,
        EXACT: rivals.plain_jit(work),
        "powers of two": rivals.ours(work),
        # A floor: a size that is not hot needs a mask, which stops XLA from fusing the whole model.
        "by hand, in the same buckets": rivals.by_hand(work, lambda size: rungs[size]["n"]),
    }
    return Comparison(title, "ms", scaled(warm_seconds(contest, calls, rounds), 1e3), {EXACT: most})


def real_text() -> Comparison:
    work, tokenize = workloads.embedder(), minilm.Embedder().tokenize
    learner = rivals.ours(work, buckets=sb.Adaptive(budget=24))
    for text in workloads.paragraphs(LEARNING_CALLS, seed=0):
        learner(tokenize(text)[0])
    calls = [tokenize(text)[:1] for text in workloads.paragraphs(150, seed=1)]
    return against_fixed_shapes(work, learner, calls, rounds=3, most=1.12)


def spread(rng: np.random.Generator) -> int:
    return int(rng.integers(130, 1025))


def concentrated(rng: np.random.Generator) -> int:
    """Nine calls in ten have one of four sizes."""
    return int(rng.choice([150, 300, 577, 900])) if rng.random() < 0.9 else spread(rng)


def drawn(work: workloads.Workload, draw: Callable[[np.random.Generator], int]) -> Comparison:
    (rows,), learner = work.example(1024), rivals.ours(work, buckets=sb.Adaptive(budget=24))
    rng, end = np.random.default_rng(0), time.monotonic() + LEARNING_SECONDS
    while time.monotonic() < end:
        learner(rows[: draw(rng)])
    rng = np.random.default_rng(1)
    calls = [(rows[: draw(rng)],) for _ in range(60)]
    work = dataclasses.replace(work, name=f"{work.name}, {draw.__name__} sizes")
    return against_fixed_shapes(work, learner, calls, rounds=9, most=1.1)


def attention_pooling() -> workloads.Workload:
    """Unlike the MLP, it costs the square of its size, and has masks in the middle."""

    def plain(weights: Any, x: jax.Array) -> jax.Array:
        q, k, v = (x @ matrix for matrix in weights)
        return (jax.nn.softmax(q @ k.T / 8) @ v).max(0)

    def masked(weights: Any, lengths: jax.Array, x: jax.Array) -> jax.Array:
        q, k, v = (x @ matrix for matrix in weights)
        is_data = jnp.arange(len(x)) < lengths[0]
        mixed = jax.nn.softmax(jnp.where(is_data, q @ k.T / 8, -jnp.inf)) @ v
        return mixed.max(0, where=is_data[:, None], initial=-jnp.inf)

    weights = [jax.device_put(each / 8) for each in workloads.normal(3, 64, 64)]
    return dataclasses.replace(
        workloads.mlp(),
        name="attention",
        plain=plain,
        masked=masked,
        weights=weights,
        example=lambda n: (workloads.normal(n, 64),),
    )


def run() -> Iterator[Comparison]:
    yield real_text()
    for work in workloads.mlp(), attention_pooling():
        yield drawn(work, spread)
        yield drawn(work, concentrated)
