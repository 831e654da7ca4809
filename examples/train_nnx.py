"""Trains a Flax NNX model, with batch statistics and dropout, on batches of changing size."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import shapebuckets.nnx


class Model(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 16, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        x = rng.standard_normal((rng.integers(9, 33), 3), np.float32)
        yield x, np.sin(x.sum(axis=1, keepdims=True))


@shapebuckets.nnx.bucketed({"x": "n, _", "y": "n, _"})  # in place of nnx.jit
def train_step(model, optimiser, x, y):
    loss, gradient = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimiser.update(model, gradient)
    return loss


def train(step, count):
    model = Model(nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    return [float(step(model, optimiser, x, y)) for x, y in batches(count)]


if __name__ == "__main__":
    losses = train(train_step, 100)
    print(f"the loss fell: {np.mean(losses[-10:]) < np.mean(losses[:10])}")
    print(train_step.stats())
