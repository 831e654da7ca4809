"""A call that compiles: a function's first, which also traces, and its first in a later bucket."""

import statistics
from collections.abc import Iterator

import jax

from . import rivals, workloads
from .harness import OURS, Comparison, take_turns

ROUNDS = 12


def run() -> Iterator[Comparison]:
    for make in workloads.MODELS:
        work, rounds = make(), []
        for seed in range(ROUNDS):
            jax.clear_caches()
            contest = {OURS: rivals.ours(work), "jax.jit": rivals.plain_jit(work)}
            rounds.append(take_turns(contest, map(work.example, (91, 48)), seed))
        for i, which in enumerate(("First", "Second")):
            medians = {
                name: 1e3 * statistics.median(r[name][i] for r in rounds) for name in contest
            }
            yield Comparison(f"{which} bucket, {work.name}", "ms", medians, {"jax.jit": 1.4})
