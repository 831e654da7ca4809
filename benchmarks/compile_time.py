"""The first call of a function: trace, mask, compile and run."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax

from . import rivals, workloads
from .harness import OURS, Comparison, take_turns
from .workloads import Workload


def first_call(make: Callable[[Workload], rivals.Rival], work: Workload) -> rivals.Rival:
    return lambda *arrays: make(work)(*arrays)


def from_nothing(call: Any, count: int) -> Iterator[Any]:
    for _ in range(count):
        jax.clear_caches()
        yield call


def run() -> Iterator[Comparison]:
    for make in workloads.MODELS:
        work = make()
        contest = {
            OURS: first_call(rivals.ours, work),
            "jax.jit": first_call(rivals.plain_jit, work),
        }
        seconds = take_turns(contest, from_nothing(work.example(91), 12))
        medians = {name: 1e3 * statistics.median(spent) for name, spent in seconds.items()}
        yield Comparison(f"First call, {work.name}", "ms", medians, {"jax.jit": 1.4})
