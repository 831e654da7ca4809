"""Examples of different lengths, run together."""

import jax
import numpy as np

import shapebuckets as sb


@sb.bucketed({"x": "n, _"}, returns="numpy")
def pool(query, x):
    return jax.nn.softmax(x @ query) @ x


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    query = rng.standard_normal(8, np.float32)
    examples = [rng.standard_normal((n, 8), np.float32) for n in rng.integers(1, 60, size=200)]
    results = pool.map(query, sb.each(examples))
    print(len(results), "results of shape", results[0].shape)
    print(pool.stats())
