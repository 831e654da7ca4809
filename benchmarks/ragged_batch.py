"""`f.map` against a loop of calls, over 256 small examples of mixed lengths."""

from collections.abc import Iterator

import jax
import numpy as np

import shapebuckets as sb

from .harness import Comparison, normal, scaled, warm_seconds


def pool(query: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x @ query) @ x


def run() -> Iterator[Comparison]:
    xs = [normal(n, 8) for n in np.random.default_rng(0).integers(1, 65, 256)]
    query = jax.device_put(normal(8))
    for returns, kind in (("numpy", "NumPy"), ("jax", "JAX")):
        f = sb.bucketed({"x": "n, _"}, returns=returns)(pool)
        contest = {
            "f.map": lambda f=f: f.map(query, sb.each(xs)),
            "a loop of calls": lambda f=f: [f(query, x) for x in xs],
        }
        seconds = scaled(warm_seconds(contest, [()], 50), 1e3)
        yield Comparison(f"256 examples, {kind} results", "ms", seconds, {"a loop of calls": 1 / 4})
