"""The library's own time and memory, without XLA's, as the work grows tenfold."""

import gc
import statistics
import tracemalloc
from collections.abc import Callable, Iterator

import jax
import numpy as np

import shapebuckets as sb

from .harness import Comparison, normal, timed

Job = Callable[[], object]


def many_sizes(count: int) -> Job:
    f = sb.bucketed({"x": "n"}, buckets=[2048], returns="numpy")(lambda x: x.mean())
    xs = [np.ones(n, np.float32) for n in range(1, count + 1)]
    f(np.ones(2048, np.float32))
    return lambda: [float(f(x)) for x in xs]


def many_layers(count: int) -> Job:
    def model(weights: list[np.ndarray], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jax.nn.softmax(x @ w @ x.T) @ x + x - x.mean(0)
        return x

    f = sb.bucketed({"x": "n, _"})(model)
    return lambda: f.explain([normal(8, 8)] * count, normal(50, 8))  # it traces and masks


def mean_seconds(make: Callable[[int], Job], count: int, repeats: int) -> float:
    """The small job is repeated, so that both meet as much noise."""
    return statistics.mean(timed(job)[1] for job in [make(count) for _ in range(repeats)])


def peak_kibibytes(job: Job) -> float:
    gc.collect()
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1024


def run() -> Iterator[Comparison]:
    for make, small, noun in ((many_sizes, 200, "sizes"), (many_layers, 10, "layers")):
        counts = {f"{count} {noun}": count for count in (10 * small, small)}
        rounds = [
            {name: mean_seconds(make, n, 10 * small // n) for name, n in counts.items()}
            for _ in range(9)
        ]
        times = {name: 1e3 * statistics.median(each[name] for each in rounds) for name in counts}
        memory = {name: peak_kibibytes(make(count)) for name, count in counts.items()}
        linear = {f"{small} {noun}": 10}
        yield Comparison(f"Own time, ten times the {noun}", "ms", times, linear)
        yield Comparison(f"Own memory, ten times the {noun}", "KiB", memory, linear)
