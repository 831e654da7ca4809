"""`jax.grad` around a bucketed function, against `jax.grad` around `jit` at the bucket's size."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb

from .harness import OURS, Comparison, normal, require_agreement, scaled, timed
from .rivals import rung

RIVAL = "jit at the bucket's size"
ROUNDS = 200


def loss(weights: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ weights[0] + weights[1])
    return jnp.mean((hidden @ weights[2] + weights[3] - y) ** 2)


def run() -> Iterator[Comparison]:
    for width, n in [(32, 50), (256, 200), (512, 800)]:
        shapes = [(width, width), (width,), (width, 10), (10,)]
        weights = [jax.device_put(normal(*shape) / np.float32(width**0.5)) for shape in shapes]
        ours = jax.grad(sb.bucketed({"x": "n, _", "y": "n, _"})(loss))
        theirs = jax.grad(jax.jit(loss))
        data, full = (jax.device_put([normal(k, width), normal(k, 10)]) for k in (n, rung(n)))
        require_agreement({OURS: ours(weights, *data), RIVAL: theirs(weights, *data)})
        theirs(weights, *full)
        seconds = [
            [timed(ours, weights, *data)[1], timed(theirs, weights, *full)[1]]
            for _ in range(ROUNDS)
        ]
        medians = dict(zip([OURS, RIVAL], np.median(seconds, axis=0).tolist(), strict=True))
        title = f"Outer grad, two layers of width {width}, {n} rows"
        yield Comparison(title, "µs", scaled(medians, 1e6), at_most={RIVAL: 1.3})
