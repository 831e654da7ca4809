"""An epoch over a Python iterator, with batches of any size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import shapebuckets as sb

TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5], np.float32)
optimiser = optax.adam(0.1)


def batches(count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        x = rng.standard_normal((rng.integers(1, 60), 3), np.float32)
        yield x, x @ TRUE_WEIGHTS


def train_step(state, batch):
    (weights, moments), (x, y) = state, batch
    gradient = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    updates, moments = optimiser.update(gradient, moments)
    return optax.apply_updates(weights, updates), moments


if __name__ == "__main__":
    print("sum:", sb.fold(lambda total, item: total + item, 0, iter(range(10))))

    weights = jnp.zeros(3)
    state = weights, optimiser.init(weights)
    for epoch in range(3):
        state = sb.fold(train_step, state, batches(100, seed=epoch), dims=("n, _", "n"))
    print("weights:", np.round(np.asarray(state[0]), 2))
