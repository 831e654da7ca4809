"""The cost of the call itself, against a wrapper written for this one function."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import shapebuckets as sb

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


def run() -> Iterator[Comparison]:
    work = workloads.small()
    xs = [work.example(n)[0] for n in (5, 11, 23, 50)]

    def contest(title: str, ours: Any, theirs: Any, calls: Any, **targets: Any) -> Comparison:
        seconds = warm_seconds({OURS: repeated(ours), "by hand": repeated(theirs)}, calls, 25)
        return Comparison(f"Tiny call, {title}", "µs", scaled(seconds, 1e6 / REPEATS), **targets)

    by_hand = wrapper(work.masked)
    yield contest(
        "NumPy in and out",
        sb.bucketed(work.dims, returns="numpy")(work.plain),
        by_hand,
        [(work.weights, x) for x in xs],
        at_most={"by hand": 1.3},
    )
    yield contest(
        "JAX in and out",
        sb.bucketed(work.dims)(work.plain),
        lambda weights, x: jax.device_put(by_hand(weights, np.asarray(x))),
        [(work.weights, jax.device_put(x)) for x in xs],
    )

    def total(tree: Any) -> jax.Array:
        return sum(jax.tree.leaves(tree))

    tree = {f"layer{i}": {"w": work.weights / 200, "b": work.weights / 200} for i in range(100)}
    yield contest(
        "200 leaves of weights",
        sb.bucketed(work.dims, returns="numpy")(lambda weights, x: work.plain(total(weights), x)),
        wrapper(lambda weights, *rest: work.masked(total(weights), *rest)),
        [(tree, x) for x in xs],
    )
