"""The process-wide mode beside plain JAX: steady shapes, whole runs from start-up, and memory."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np

import shapebuckets as sb

from . import programs
from .harness import OURS, Comparison, timed
from .soak import footprint

PLAIN = "plain JAX"
CALLS = 3000
SIZES = 10_000


def steady(step: programs.Step, earlier_sizes: Iterable[int]) -> dict[str, float]:
    """The two take turns on neighbouring sizes, since one size would share its executables."""
    jax.clear_caches()
    seconds: dict[str, list[float]] = {OURS: [], PLAIN: []}
    with sb.install():
        for n in earlier_sizes:
            step(n)
        for _ in range(2 * CALLS):
            for name, n, context in ((OURS, 103, contextlib.nullcontext), (PLAIN, 102, sb.paused)):
                with context():
                    seconds[name].append(timed(step, n)[1])
    return {name: 1e6 * float(np.median(each[CALLS:])) for name, each in seconds.items()}


def whole_run(name: str, *prefix: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *prefix, "-m", programs.__name__, name], check=True)
    return time.perf_counter() - start


def memory() -> dict[str, float]:
    step, found = programs.eager_code(), {}
    with sb.install():
        for count, n in enumerate(np.random.default_rng(0).permutation(SIZES).tolist(), 1):
            jax.block_until_ready(step(n + 8))
            if count in (SIZES // 10, SIZES):
                found = {f"{count:,} sizes": footprint()[0]} | found
    return found


def run() -> Iterator[Comparison]:
    yield Comparison("Memory, eager code", "MiB", memory(), {"1,000 sizes": 1.1})
    for name in ("training step", "eager code"):
        for title, earlier in (("One shape", ()), ("A shape that became hot", range(70, 90))):
            times = steady(programs.PROGRAMS[name](), earlier)
            yield Comparison(f"{title}, {name}", "µs", times, {PLAIN: 1.05})
    for name in programs.PROGRAMS:
        seconds = {
            OURS: whole_run(name, "-m", "shapebuckets", "--no-cache"),
            PLAIN: whole_run(name),
        }
        yield Comparison(f"50 sizes from start-up, {name}", "s", seconds, {PLAIN: 1})
