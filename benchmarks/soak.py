"""100,000 calls over 2,000 sizes from 8 threads, with evictions. It reads Linux's `/proc`."""

import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import shapebuckets as sb

from .harness import Comparison

CALLS, SIZES, THREADS = 100_000, 2000, 8


def function(x: jax.Array) -> Any:
    return x.min(), x[::-1] + x.sum()


def footprint() -> tuple[float, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return pages * resource.getpagesize() / 2**20, maps


def footprints(rival: Callable[..., Any]) -> list[tuple[float, int]]:
    """At the start, halfway and at the end."""

    def call(n: int) -> None:
        least, sums = map(np.asarray, rival(np.arange(1, n + 1, dtype=np.int32)))
        assert least == 1
        assert np.array_equal(sums, np.arange(n, 0, -1) + n * (n + 1) // 2)

    found = [footprint()]
    with ThreadPoolExecutor(THREADS) as pool:
        for half in np.random.default_rng(0).integers(1, SIZES + 1, (2, THREADS, CALLS // 16)):
            list(pool.map(lambda sizes: [*map(call, sizes.tolist())], half))
            found.append(footprint())
    return found


def run() -> Iterator[Comparison]:
    jax.block_until_ready(jax.jit(function)(np.ones(3)))  # the backend's own memory is not growth
    f = sb.bucketed({"x": "n"}, cache=sb.Cache(maxsize=8))(function)  # the sizes span 9 buckets
    ours, theirs = footprints(f), footprints(jax.jit(function))
    for i, unit in enumerate(("MiB", "maps")):
        title = f"Soak with {f.stats().evictions} evictions"
        yield Comparison(title, unit, {"end": ours[2][i], "halfway": ours[1][i]}, {"halfway": 1.05})
        growth = {"shapebuckets": ours[2][i] - ours[0][i], "jax.jit": theirs[2][i] - theirs[0][i]}
        yield Comparison("Growth over the soak", unit, growth)
