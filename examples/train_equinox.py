"""Trains an Equinox model on batches of changing size."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import shapebuckets as sb

optimiser = optax.adam(1e-2)


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        x = rng.standard_normal((rng.integers(9, 33), 3), np.float32)
        yield x, np.sin(x.sum(axis=1, keepdims=True))


@sb.filter_bucketed({"x": "n, _", "y": "n, _"})  # in place of eqx.filter_jit
def train_step(model, moments, x, y):
    def loss_of(model):
        return jnp.mean((jax.vmap(model)(x) - y) ** 2)

    loss, gradient = eqx.filter_value_and_grad(loss_of)(model)
    updates, moments = optimiser.update(gradient, moments)
    return eqx.apply_updates(model, updates), moments, loss


def train(step, count):
    model = eqx.nn.MLP(3, 1, width_size=16, depth=1, key=jax.random.key(0))
    moments, losses = optimiser.init(eqx.filter(model, eqx.is_array)), []
    for x, y in batches(count):
        model, moments, loss = step(model, moments, x, y)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    losses = train(train_step, 100)
    print(f"the loss fell: {np.mean(losses[-10:]) < np.mean(losses[:10])}")
    print(train_step.stats())
