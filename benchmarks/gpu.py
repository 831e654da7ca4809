"""`python -m benchmarks.gpu`: the headline ratios against exact shapes, on an accelerator.

Its model has random weights, so it downloads nothing. `--on-cpu` takes the same path on a CPU, with
a tiny model: that shows that it works, and its figures mean nothing.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb
from shapebuckets._jax import host_arrays

from . import never_worse, report
from .harness import OURS, Comparison, normal, timed

EXACT = "exact shapes"
DIMS = {"x": "n, _"}
# A GPU multiplies float32 matrices in TF32, with 10 bits, and padding changes the order of sums.
TF32 = 2e-2


class Scale(NamedTuple):
    layers: int
    width: int
    lengths: Sequence[int]
    rounds: int
    sizes: int
    """How many sizes each program of `never_worse.py` meets."""


FULL = Scale(
    4, 512, np.random.default_rng(0).permutation(np.arange(129, 512))[:12].tolist(), 50, 60
)
TINY = Scale(1, 8, [37, 50, 43, 59], 2, 2)


def encoder(weights: Any, x: jax.Array) -> jax.Array:
    for q, k, v, out in weights:
        y = jax.nn.standardize(x)
        x = x + jax.nn.gelu(jax.nn.softmax(y @ q @ (y @ k).T / x.shape[1] ** 0.5) @ y @ v) @ out
    return x


def gradient(weights: Any, x: jax.Array) -> Any:
    return jax.grad(lambda weights: jnp.mean(encoder(weights, x) ** 2))(weights)


def fresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX caches by function object."""
    return functools.wraps(function)(lambda *args: function(*args))


def contest(rivals: Mapping[str, Callable[[int], Any]], lengths: Sequence[int]) -> dict[str, float]:
    """Each rival's seconds in all. They take turns, and their first results must agree."""
    seconds = dict.fromkeys(rivals, 0.0)
    for i, n in enumerate(lengths):
        results = []
        for name, rival in rivals.items():
            result, spent = timed(rival, n)
            seconds[name] += spent
            if lengths.index(n) == i:
                results.append([*map(np.asarray, jax.tree.leaves(result))])
        for result in results[1:]:
            for got, expected in zip(results[0], result, strict=True):
                np.testing.assert_allclose(got, expected, TF32, TF32 * np.abs(expected).max())
    return seconds


def cold_and_warm(
    title: str, ours: Callable[[int], Any], exact: Callable[[int], Any], scale: Scale
) -> Iterator[Comparison]:
    rivals, count = {OURS: ours, EXACT: exact}, len(scale.lengths)
    yield Comparison(f"{title}: {count} new lengths", "s", contest(rivals, scale.lengths))
    warm = contest(rivals, [*scale.lengths] * scale.rounds)
    each = {name: 1e3 * seconds / count / scale.rounds for name, seconds in warm.items()}
    yield Comparison(f"{title}: warm", "ms", each)


def inputs(scale: Scale) -> tuple[Any, dict[int, np.ndarray]]:
    matrix = jax.device_put(normal(scale.width, scale.width) / np.float32(scale.width**0.5))
    weights = [[jnp.roll(matrix, 4 * i + j, 0) for j in range(4)] for i in range(scale.layers)]
    return weights, {n: normal(n, scale.width) for n in scale.lengths}


def run(scale: Scale) -> Iterator[Comparison]:
    weights, on_host = inputs(scale)
    on_device = jax.device_put(on_host)

    def calling(function: Callable[..., Any], xs: Mapping[int, Any]) -> Callable[[int], Any]:
        return lambda n: function(weights, xs[n])

    def paused(function: Callable[..., Any]) -> Callable[..., Any]:
        return sb.paused()(jax.jit(fresh(function)))

    for title, function, xs in [
        ("Encoder, device arrays", encoder, on_device),
        ("Gradient, NumPy batches", gradient, on_host),
    ]:
        ours, exact = sb.bucketed(DIMS)(function), jax.jit(fresh(function))
        yield from cold_and_warm(title, calling(ours, xs), calling(exact, xs), scale)
    # Another width, since a GPU remembers the kernels that it has tuned for each shape.
    weights, on_host = inputs(scale._replace(width=scale.width * 3 // 4))
    with sb.install():
        ours, exact = calling(jax.jit(fresh(gradient)), on_host), calling(paused(gradient), on_host)
        yield from cold_and_warm("Gradient, process-wide mode", ours, exact, scale)
    yield from never_worse.run(scale.sizes, as_accelerator=True, tolerance=TF32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on-cpu", action="store_true")
    if on_cpu := parser.parse_args().on_cpu:
        host_arrays.HOST_PLATFORMS = frozenset()
    elif jax.default_backend() != "gpu":
        sys.exit(
            "JAX sees no GPU; install its CUDA or ROCm plugin, or run `make bench-gpu ON_CPU=1`"
        )
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}\n\n{report.HEADER}")
    for comparison in run(TINY if on_cpu else FULL):
        print(report.rows(comparison), flush=True)


if __name__ == "__main__":
    main()
