"""Indices from a bucketed function, used on a NumPy array."""

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb


@sb.bucketed({"scores": "n"})
def rank(scores):
    return jnp.argsort(scores, descending=True), scores.argmax(), jax.lax.top_k(scores, 2)[1]


if __name__ == "__main__":
    names = np.array(["ash", "birch", "cedar", "elm", "fir"])
    # Every score is below zero, so zero padding would win.
    order, best, top_two = rank(np.array([-3.0, -1.0, -4.0, -2.0, -5.0]))
    print(names[order], names[best], names[top_two])
