"""Sizes that depend on data, against eager JAX and a version with a fixed capacity.

Every call has fresh data, so eager JAX mostly meets shapes that it has not compiled for.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb

from .harness import OURS, Comparison, take_turns

WARM_CALLS, CALLS = 12, 40
MOST_TRIALS, POINTS, ATOMS, MOST_PAIRS = 1024, 4096, 512, 16384
CUTOFF = 0.21


def binomial(key: jax.Array, trials: jax.Array) -> jax.Array:
    most = trials.max()
    hits = jax.random.uniform(key, (most, trials.size)) < 0.4
    return (hits & (jnp.arange(most)[:, None] < trials)).sum(0)


def binomial_by_hand(key: jax.Array, trials: jax.Array) -> jax.Array:
    hits = jax.random.uniform(key, (MOST_TRIALS, trials.size)) < 0.4
    return (hits & (jnp.arange(MOST_TRIALS)[:, None] < trials)).sum(0)


def fit(x: jax.Array, y: jax.Array, limit: jax.Array) -> jax.Array:
    usable = abs(y) < limit
    x, y = x[usable], y[usable]
    return jnp.linalg.solve(x.T @ x, x.T @ y)


def fit_by_hand(x: jax.Array, y: jax.Array, limit: jax.Array) -> jax.Array:
    usable = abs(y) < limit
    (rows,) = jnp.nonzero(usable, size=POINTS, fill_value=POINTS)
    x, y = (each.at[rows].get(mode="fill", fill_value=0) for each in (x, y))
    return jnp.linalg.solve(x.T @ x, x.T @ y)


def close_pairs(positions: jax.Array) -> jax.Array:
    squared = ((positions[:, None] - positions) ** 2).sum(-1)
    return (squared < CUTOFF**2) & (squared > 0)


def pair_energy(positions: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    distance = jnp.linalg.norm(positions[i] - positions[j], axis=-1)
    return jnp.exp(-((distance[:, None] - jnp.linspace(0, CUTOFF, 16)) ** 2)).sum(1)


def energy(positions: jax.Array) -> jax.Array:
    return pair_energy(positions, *jnp.nonzero(close_pairs(positions))).sum()


def energy_by_hand(positions: jax.Array) -> jax.Array:
    close = close_pairs(positions)
    energies = pair_energy(positions, *jnp.nonzero(close, size=MOST_PAIRS))
    return jnp.where(jnp.arange(MOST_PAIRS) < close.sum(), energies, 0).sum()


def contest(title: str, natural: Any, by_hand: Any, draw: Callable[[], Any]) -> Comparison:
    rivals = {OURS: sb.bucketed({})(natural), "by hand": jax.jit(by_hand)}

    def calls(count: int) -> list[Any]:
        return [jax.device_put(draw()) for _ in range(count)]

    take_turns(rivals, calls(WARM_CALLS))
    # Eager JAX has a round of its own, since its compiles would slow whichever rival came next.
    slow = take_turns({OURS: rivals[OURS], "eager JAX": natural}, calls(CALLS))["eager JAX"]
    seconds = take_turns(rivals, calls(10 * CALLS))
    values = {name: 1e3 * float(np.median(spent)) for name, spent in seconds.items()}
    values["eager JAX"] = 1e3 * float(np.mean(slow[1:]))
    return Comparison(title, "ms", values, at_most={"by hand": 1.5, "eager JAX": 1 / 20})


def run() -> Iterator[Comparison]:
    rng = np.random.default_rng(0)

    def trials() -> Any:
        return jax.random.key(0), rng.integers(1, rng.integers(560, MOST_TRIALS), 256)

    def points() -> Any:
        x = rng.standard_normal((POINTS, 8))
        return x, x.sum(1) + rng.standard_normal(POINTS), rng.uniform(1, 4)

    yield contest("Binomial sampler", binomial, binomial_by_hand, trials)
    yield contest("Filter, then fit", fit, fit_by_hand, points)
    yield contest("Neighbour-list energy", energy, energy_by_hand, lambda: [rng.random((ATOMS, 3))])
