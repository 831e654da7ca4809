"""Samplers whose number of draws changes with each minibatch."""

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb


@sb.bucketed({})
def binomial(key, p, n):
    n_max = n.max()
    draws = jax.random.uniform(key, (*n.shape, n_max))
    counted = jnp.arange(n_max) < n[..., None]
    return (counted & (draws < p[..., None])).sum(axis=-1)


@sb.bucketed({})
def multinomial(key, probabilities, n):
    n_max = n.max()
    draws = jax.random.categorical(key, jnp.log(probabilities), shape=(*n.shape, n_max))
    counted = jnp.arange(n_max) < n[..., None]
    return (jax.nn.one_hot(draws, probabilities.size, dtype=int) * counted[..., None]).sum(axis=-2)


if __name__ == "__main__":
    rng, key = np.random.default_rng(0), jax.random.key(0)
    for _ in range(50):
        key, first, second = jax.random.split(key, 3)
        n = rng.integers(0, rng.integers(20, 120), size=4)
        successes = binomial(first, np.full(4, 0.3), n)
        counts = multinomial(second, np.array([0.2, 0.3, 0.5]), n)
    print("trials:", n, "successes:", successes, "counts:", counts.tolist())
    print(binomial.stats())
