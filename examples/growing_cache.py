"""An attention cache that is only concatenated and sliced."""

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb

WIDTH = 16


@sb.bucketed({"cache": "n, _"}, returns="padded", donate_argnames="cache")
def attend(cache, token):
    cache = jnp.concatenate([cache, token[None]])
    return cache, jax.nn.softmax(cache @ token) @ cache


@sb.bucketed({"table": "n, _"})
def append_row(table, row):
    """Write to the first empty row. Returns the table, and the rows so far."""
    first_empty = (table == 0).all(axis=1).argmax()
    table = table.at[first_empty].set(row)
    return table, table[: first_empty + 1]


@sb.bucketed({"x": "n"})
def mean_of_positives(x):
    return x[x > 0].mean()


if __name__ == "__main__":
    tokens = np.random.default_rng(0).standard_normal((100, WIDTH), np.float32)

    cache = sb.Padded(tokens[:1], "n, _")
    for token in tokens[1:]:
        cache, mixed = attend(cache, token)
    print(cache, "after", attend.stats().compiles, "compiles")

    table = np.zeros((10, WIDTH), np.float32)
    for token in tokens[:3]:
        table, so_far = append_row(table, token)
    print("rows so far:", so_far.shape)

    print("mean of positives:", mean_of_positives(np.array([-5.0, 1.0, 2.0, -1.0, 6.0])))
