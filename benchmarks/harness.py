"""Times rivals in turns, so that a slow spell of the machine hits them all alike."""

import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

OURS = "shapebuckets"


@dataclass(frozen=True)
class Comparison:
    title: str
    unit: str
    values: Mapping[str, float]
    """The first is ours. Each ratio is ours over a rival's."""
    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)


def collect(name: str) -> list[Comparison]:
    return list(importlib.import_module(f"{__package__}.{name}").run())


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def in_a_new_process(function: Callable[..., T], *args: Any) -> T:
    """So that it inherits no caches and no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def require_agreement(results: Mapping[str, Any]) -> None:
    first, *_ = results.values()
    for name, result in results.items():
        for got, expected in zip(jax.tree.leaves(result), jax.tree.leaves(first), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4, err_msg=name)


def take_turns(
    rivals: Mapping[str, Callable[..., Any]], calls: Iterable[Sequence[Any]], seed: int = 0
) -> dict[str, list[float]]:
    """Each rival's seconds for each call. The order is shuffled, and the results must agree."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    names, rng = list(rivals), np.random.default_rng(seed)
    for args in calls:
        results = {}
        for index in rng.permutation(len(names)):
            results[names[index]], spent = timed(rivals[names[index]], *args)
            seconds[names[index]].append(spent)
        require_agreement(results)
    return seconds


def warm_seconds(
    rivals: Mapping[str, Callable[..., Any]], calls: Sequence[Sequence[Any]], rounds: int
) -> dict[str, float]:
    """The mean over the calls of each one's median time, after a round that is not counted."""
    take_turns(rivals, calls)
    return {
        name: statistics.mean(np.median(np.reshape(spent, (rounds, -1)), axis=0))
        for name, spent in take_turns(rivals, [*calls] * rounds).items()
    }


def scaled(values: Mapping[str, float], factor: float) -> dict[str, float]:
    return {name: value * factor for name, value in values.items()}
