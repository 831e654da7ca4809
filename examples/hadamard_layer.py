"""A Flax layer that builds its matrix in a Python loop, and so needs a concrete size."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb


@sb.pad_to_bucket({"x": "..., n"}, out="..., n", buckets=sb.PowersOfTwo(min=1))
def hadamard(x):
    matrix = jnp.ones((1, 1))
    for _ in range(int(math.log2(x.shape[-1]))):  # `jnp.log2` would give a tracer
        matrix = jnp.block([[matrix, matrix], [matrix, -matrix]])
    return x @ matrix / jnp.sqrt(sb.size("n"))


class Hadamard(nn.Module):
    @nn.compact
    def __call__(self, x):
        return self.param("gain", nn.initializers.ones, ()) * hadamard(x)


if __name__ == "__main__":
    layer = Hadamard()
    parameters = layer.init(jax.random.key(0), np.ones((2, 5)))
    for width in (5, 6, 7, 8, 12):
        print(width, "->", layer.apply(parameters, np.ones((2, width))).shape)
    print(hadamard.stats())
