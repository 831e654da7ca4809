"""Trains a Flax Linen model, with dropout, on batches of changing size."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import shapebuckets as sb


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(16)(x))))


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        x = rng.standard_normal((rng.integers(9, 33), 3), np.float32)
        yield x, np.sin(x.sum(axis=1, keepdims=True))


@sb.bucketed({"x": "n, _", "y": "n, _"})  # in place of jax.jit
def train_step(state, key, x, y):
    def loss_of(params):
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        return jnp.mean((state.apply_fn({"params": params}, x, rngs=rngs) - y) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradient), loss


def train(step, count):
    model, key = Model(), jax.random.key(0)
    params = model.init(key, np.ones((1, 3)))["params"]
    state, losses = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2)), []
    for x, y in batches(count):
        state, loss = step(state, key, x, y)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    losses = train(train_step, 100)
    print(f"the loss fell: {np.mean(losses[-10:]) < np.mean(losses[:10])}")
    print(train_step.stats())
