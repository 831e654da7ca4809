"""The cost of the call itself, against a wrapper written for this one function, and plain `jit`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets._jax import ShapedArray, array_maker

from . import workloads
from .harness import OURS, Comparison, scaled, warm_seconds
from .rivals import rung

REPEATS = 200


def repeated(function: Callable[..., Any]) -> Callable[..., Any]:
    def calls(weights: Any, x: Any) -> Any:
        for _ in range(REPEATS):
            result = function(weights, x)
        return result

    return calls


def wrapper(masked: Callable[..., Any]) -> Callable[..., np.ndarray]:
    function = jax.jit(masked)

    def call(weights: Any, x: Any) -> np.ndarray:
        n = len(x)
        padded = np.zeros((rung(n), 8), np.float32)
        padded[:n] = x
        return np.asarray(function(weights, np.array([n], np.int32), padded))[:n]

    return call


def with_jax_arrays(call: Callable[..., np.ndarray], like: jax.Array) -> Callable[..., jax.Array]:
    """It makes its result as the library does, which is several times faster than `device_put`."""
    maker = functools.cache(lambda shape: array_maker(ShapedArray(shape, like.dtype), like))

    def on_device(weights: Any, x: jax.Array) -> jax.Array:
        result = call(weights, np.asarray(x))
        return maker(result.shape)(result)

    return on_device


def run() -> Iterator[Comparison]:
    work = workloads.small()
    xs = [work.example(n)[0] for n in (5, 11, 23, 50)]

    def contest(
        title: str, ours: Any, theirs: Any, plain: Any, calls: Any, **targets: Any
    ) -> Comparison:
        rivals = {OURS: ours, "by hand": theirs, "jit, warm at each size": plain}
        seconds = warm_seconds({name: repeated(f) for name, f in rivals.items()}, calls, 25)
        return Comparison(f"Tiny call, {title}", "µs", scaled(seconds, 1e6 / REPEATS), **targets)

    by_hand, jitted = wrapper(work.masked), jax.jit(work.plain)
    yield contest(
        "NumPy in and out",
        sb.bucketed(work.dims, returns="numpy")(work.plain),
        by_hand,
        lambda weights, x: np.asarray(jitted(weights, x)),
        [(work.weights, x) for x in xs],
        at_most={"by hand": 1.3},
    )
    yield contest(
        "JAX in and out",
        sb.bucketed(work.dims)(work.plain),
        with_jax_arrays(by_hand, jax.device_put(xs[0])),
        jitted,
        [(work.weights, jax.device_put(x)) for x in xs],
    )

    def total(tree: Any) -> jax.Array:
        return sum(jax.tree.leaves(tree))

    def summed(weights: Any, x: jax.Array) -> Any:
        return work.plain(total(weights), x)

    jitted_sum = jax.jit(summed)
    tree = {f"layer{i}": {"w": work.weights / 200, "b": work.weights / 200} for i in range(100)}
    yield contest(
        "200 leaves of weights",
        sb.bucketed(work.dims, returns="numpy")(summed),
        wrapper(lambda weights, *rest: work.masked(total(weights), *rest)),
        lambda weights, x: np.asarray(jitted_sum(weights, x)),
        [(tree, x) for x in xs],
    )
