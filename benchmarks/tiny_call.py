"""The cost of the call itself, against a wrapper written for this one function, and plain `jit`."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shapebuckets as sb
from shapebuckets._engine.compiling import background
from shapebuckets._jax import array_makers

from . import workloads
from .harness import OURS, Comparison, scaled, warm_seconds
from .rivals import rung

REPEATS, LEARNING_SECONDS = 200, 8
BY_HAND, JIT = "by hand", "jit, warm at each size"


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
    maker = functools.cache(array_makers(like, like.dtype, weak_type=False))

    def on_device(weights: Any, x: jax.Array) -> jax.Array:
        result = call(weights, np.asarray(x))
        return maker(result.shape)(result)

    return on_device


def contest(title: str, rivals: dict[str, Any], calls: Any, **at_most: Any) -> Comparison:
    seconds = warm_seconds({name: repeated(f) for name, f in rivals.items()}, calls, 25)
    return Comparison(f"Tiny call, {title}", "µs", scaled(seconds, 1e6 / REPEATS), **at_most)


def gate() -> workloads.Workload:
    """A softmax over the varying axis, with no matrix product."""

    def plain(weights: jax.Array, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x * weights, axis=0)

    def masked(weights: jax.Array, lengths: jax.Array, x: jax.Array) -> jax.Array:
        is_data = jnp.arange(len(x))[:, None] < lengths[0]
        return jax.nn.softmax(x * weights, axis=0, where=is_data)

    weights = jnp.asarray(workloads.normal(8))
    return replace(workloads.small(), name="softmax", plain=plain, masked=masked, weights=weights)


def both_ways(work: workloads.Workload, xs: list[np.ndarray]) -> Iterator[Comparison]:
    by_hand, jitted = wrapper(work.masked), jax.jit(work.plain)
    rivals = {OURS: sb.bucketed(work.dims, returns="numpy")(work.plain), BY_HAND: by_hand}
    calls = [(work.weights, x) for x in xs]
    yield contest(f"NumPy in and out, {work.name}", rivals, calls, at_most={BY_HAND: 1.1})

    rivals = {
        OURS: sb.bucketed(work.dims)(work.plain),
        BY_HAND: with_jax_arrays(by_hand, jax.device_put(xs[0])),
        JIT: jitted,
        # Nothing can be trimmed before it is ready, unless a program is compiled for its shape.
        "jit, waiting for each result": lambda *args: jitted(*args).block_until_ready(),
    }
    calls = [(work.weights, jax.device_put(x)) for x in xs]
    yield contest(f"JAX in and out, {work.name}", rivals, calls, at_most={JIT: 3})

    adaptive = repeated(learner := sb.bucketed(work.dims, buckets=sb.Adaptive())(work.plain))
    end = time.monotonic() + LEARNING_SECONDS
    while time.monotonic() < end:
        jax.block_until_ready([adaptive(*call) for call in calls])
    background.wait()
    rivals = {"with Adaptive": learner, JIT: jitted}
    yield contest(f"JAX in and out, hot sizes, {work.name}", rivals, calls, at_most={JIT: 3})


def run() -> Iterator[Comparison]:
    work = workloads.small()
    xs = [work.example(n)[0] for n in (5, 11, 23, 50)]
    yield from both_ways(work, xs)
    yield from both_ways(gate(), xs)

    def total(tree: Any) -> jax.Array:
        return sum(jax.tree.leaves(tree))

    def summed(weights: Any, x: jax.Array) -> Any:
        return work.plain(total(weights), x)

    tree = {f"layer{i}": {"w": work.weights / 200, "b": work.weights / 200} for i in range(100)}
    rivals = {
        OURS: sb.bucketed(work.dims, returns="numpy")(summed),
        BY_HAND: wrapper(lambda weights, *rest: work.masked(total(weights), *rest)),
    }
    yield contest("200 leaves of weights", rivals, [(tree, x) for x in xs])
