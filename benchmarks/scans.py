"""Parallel scans in the middle of a bucket, against `jit` at the exact shape."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

import shapebuckets as sb

from .harness import OURS, Comparison, normal, scaled, warm_seconds

RIVAL = "jit at the exact shape"
LENGTH, WIDTH = 1536, 64
ROUNDS = 200

Pair = tuple[jax.Array, jax.Array]


def compose(early: Pair, late: Pair) -> Pair:
    return early[0] * late[0], late[0] * early[1] + late[1]


def layer(weights: jax.Array, x: jax.Array, reverse: bool = False) -> jax.Array:
    return lax.associative_scan(compose, (jax.nn.sigmoid(x * weights), x), reverse)[1]


def transmitted(weights: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.cumprod(1 - jax.nn.sigmoid(x * weights) / 256, axis=0).mean()


PROGRAMS = {
    "a state-space layer": layer,
    "that layer reversed": lambda weights, x: layer(weights, x, reverse=True),
    "that layer's gradient": jax.grad(lambda weights, x: (layer(weights, x) ** 2).mean()),
    "the gradient of cumprod": jax.grad(transmitted),
    "the gradient of prod": jax.grad(lambda weights, x: jnp.prod(1 + x * weights / 256, 0).sum()),
}


def run() -> Iterator[Comparison]:
    call = jax.device_put([normal(WIDTH), normal(LENGTH, WIDTH)])
    for name, program in PROGRAMS.items():
        ours = sb.bucketed({"x": "n, _"}, on_unsupported="raise")(program)
        seconds = warm_seconds({OURS: ours, RIVAL: jax.jit(program)}, [call], ROUNDS)
        yield Comparison(f"Scan, {name}", "µs", scaled(seconds, 1e6), at_most={RIVAL: 2.2})
