"""What a caller waits for: a miss that borrows, and a warm-up from disk."""

import functools
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax

import shapebuckets as sb
from shapebuckets._engine.compiling import background

from . import rivals, workloads
from .harness import Comparison, require_agreement, timed
from .serving import worker

ROUNDS = 3


def borrowing() -> Comparison:
    work = workloads.embedder()
    contest = {"borrowing": rivals.ours(work, on_miss="borrow"), "compiling": rivals.ours(work)}
    seconds: dict[str, list[float]] = {name: [] for name in contest}
    for n in (200, 100, 50, 25, 12, 6):
        results = {}
        for name, rival in contest.items():
            results[name], spent = timed(rival, *work.example(n))
            seconds[name].append(spent)
            background.wait()
        require_agreement(results)
    # The first call has nothing to borrow.
    waits = {name: 1e3 * statistics.mean(spent[1:]) for name, spent in seconds.items()}
    return Comparison("A miss, MiniLM", "ms", waits, {"compiling": 0.1})


def trace_plainly(work: workloads.Workload, max_sizes: Mapping[str, int]) -> None:
    """Once in each bucket, as `jit` would. Any less could miss a change in the program."""
    ladders = [{*map(rivals.rung, range(1, most + 1))} for most in max_sizes.values()]
    for lengths in itertools.product(*ladders):
        pairs = zip(lengths, work.example(8), strict=True)
        arrays = [jax.ShapeDtypeStruct((n, *x.shape[1:]), x.dtype) for n, x in pairs]
        jax.make_jaxpr(functools.partial(work.plain, work.weights))(*arrays)


def warm_up(
    workload: Callable[[], workloads.Workload], max_sizes: Mapping[str, int], directory: str
) -> list[float]:
    """The seconds of a warm-up, and of its floor: to load and run, beside plain traces."""
    sb.enable_disk_cache(directory)
    work, cache = workload(), sb.Cache()
    f = sb.bucketed(work.dims, cache=cache)(work.plain)
    warm = functools.partial(
        f.warmup, work.weights, *work.example(8), max_sizes=max_sizes, progress=False
    )

    def floor() -> None:
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(warm)
            trace_plainly(work, max_sizes)
            loading.result()

    _, whole = timed(warm)
    cache.clear()  # the function keeps its traces
    return [whole, timed(floor)[1]]


def until_ready(directory: str) -> list[float]:
    start = time.perf_counter()
    with worker("--cache-dir", directory):
        return [time.perf_counter() - start]


def restarting(title: str, start: Callable[[str], list[float]]) -> Comparison:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        rounds = []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as directory:
                first, second = (pool.submit(start, directory).result() for _ in range(2))
                rounds.append([second[0], first[0], *second[1:]])
    medians = map(statistics.median, zip(*rounds, strict=True))
    seconds = dict(
        zip(["from disk", "cold", "loading, beside plain traces"], medians, strict=False)
    )
    return Comparison(title, "s", seconds, {"cold": 0.15})


def run() -> Iterator[Comparison]:
    yield borrowing()
    minilm = functools.partial(warm_up, workloads.embedder, {"n": 256})
    graphs = functools.partial(warm_up, workloads.graph_network, {"n": 64, "e": 256})
    yield restarting("Warm-up, MiniLM", minilm)
    yield restarting("Warm-up, graph network", graphs)
    yield restarting("The worker, until ready", until_ready)
