"""One training step in three ways: under `jit`, under the process-wide mode, and decorated."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import shapebuckets as sb

from .harness import Comparison, in_a_new_process, normal, require_agreement, timed
from .never_worse import counting_compiles, peak_mebibytes
from .new_sizes import loss

MODE, DECORATOR, PLAIN = "the mode", "the decorator", "plain jit"
WIDTH, LENGTHS, REPEATS = 128, 200, 4000


class Figures(NamedTuple):
    cold_seconds: float
    compiles: int
    mebibytes: float
    new_milliseconds: float
    hot_milliseconds: float


TITLES = {
    f"{LENGTHS} new lengths, from cold": "s",
    "Its compiles": "compiles",
    "Its growth in memory": "MiB",
    "A new length, after the first hundred": "ms",
    "One length that keeps coming": "ms",
}


def measure(way: str) -> tuple[Any, Figures]:
    weights, data = jax.device_put([*normal(3, WIDTH, WIDTH) / 11]), normal(1024, WIDTH)
    step = (sb.bucketed({"x": "n, _"}) if way == DECORATOR else jax.jit)(jax.grad(loss))
    lengths = np.random.default_rng(0).permutation(np.arange(32, 1024))[:LENGTHS]
    jax.block_until_ready(jax.jit(lambda x: x + 1)(1))  # XLA's own start-up is left out
    count_compiles, before = counting_compiles(), peak_mebibytes()
    with sb.install() if way == MODE else contextlib.nullcontext():
        cold = [timed(step, weights, data[:n])[1] for n in lengths]
        compiles, growth = count_compiles(), peak_mebibytes() - before
        repeated = [timed(step, weights, data[:300])[1] for _ in range(REPEATS)]
        result = jax.device_get(step(weights, data[:301]))
    medians = (1e3 * statistics.median(each[len(each) // 2 :]) for each in (cold, repeated))
    return result, Figures(sum(cold), compiles, growth, *medians)


def run() -> Iterator[Comparison]:
    found = {way: in_a_new_process(measure, way) for way in (MODE, DECORATOR, PLAIN)}
    require_agreement({way: result for way, (result, _) in found.items()})
    for i, (title, unit) in enumerate(TITLES.items()):
        yield Comparison(title, unit, {way: figures[i] for way, (_, figures) in found.items()})
