"""A step at a size not seen before, under the process-wide mode, by each way of turning it on.

The rivals are plain JAX at a size that it has compiled, and NumPy. Each is a process of its own.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .harness import Comparison

Step = Callable[[np.ndarray], Any]
PLAIN, NUMPY = "plain JAX, a known size", "NumPy"
WEIGHTS = np.random.default_rng(0).standard_normal((3, 32, 32), np.float32) / 6
# Small and large inputs: the least number of rows. The sizes go up to a quarter more.
SCALES = (700, 20_000)


def analysis(xp: Any) -> Step:
    def step(data: np.ndarray) -> Any:
        x = xp.asarray(data)[:, :8]
        x = x[x[:, 1] < 1]
        scaled = (x - x.min(0)) / (x.max(0) - x.min(0))
        return xp.sort(scaled.sum(1))[-10:].mean() + xp.abs(scaled.T @ scaled).max()

    return step


def loss(weights: Any, x: Any) -> Any:
    for matrix in weights:
        x = jnp.tanh(x @ matrix)
    return jnp.mean((x[1:] - x[:-1]) ** 2)


def gradient(wrap: Callable[..., Any]) -> Step:
    weights, function = jax.device_put([*WEIGHTS]), wrap(jax.grad(loss))
    return lambda data: function(weights, data)


STEPS: dict[str, tuple[Callable[[], Step], float]] = {
    "Eager analysis": (lambda: analysis(jnp), 3),
    "An eager gradient": (lambda: gradient(lambda function: function), 3),
    "A jitted gradient": (lambda: gradient(jax.jit), 1.4),
}


def median_seconds(name: str, least: int, rival: str = "") -> float:
    step = analysis(np) if rival == NUMPY else STEPS[name][0]()
    rng, seconds = np.random.default_rng(least), []
    data = rng.standard_normal((2 * least, 32), np.float32)
    sizes = rng.choice(np.arange(least, least * 5 // 4), 100, replace=False).tolist()
    for n in sorted(sizes)[49:51] * 50 if rival else sizes:
        start = time.perf_counter()
        jax.block_until_ready(step(data[:n]))
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[50:]))


def measured(way: str, name: str, least: int) -> float:
    rival = way if way in (PLAIN, NUMPY) else ""
    call = f"from {__name__} import median_seconds as m; print(m({name!r}, {least}, {rival!r}))"
    command = {
        "the launcher": [
            "-m",
            "shapebuckets",
            "--no-cache",
            "-m",
            __name__,
            json.dumps([name, least]),
        ],
        "sb.install()": ["-c", f"import shapebuckets; shapebuckets.install(); {call}"],
        "IPython": [
            "-m",
            "IPython",
            "--ext=shapebuckets",
            "--HistoryManager.enabled=0",
            "-c",
            call,
        ],
    }.get(way, ["-c", call])
    return float(subprocess.check_output([sys.executable, *command], text=True).split()[-1])


def run() -> Iterator[Comparison]:
    for name, (_, most) in STEPS.items():
        rivals = [PLAIN, NUMPY] if name == "Eager analysis" else [PLAIN]
        for least in SCALES:
            ways = ["the launcher", "sb.install()", "IPython", *rivals]
            times = {way: 1e3 * measured(way, name, least) for way in ways}
            yield Comparison(f"{name}, about {least:,} rows", "ms", times, {PLAIN: most})


if __name__ == "__main__":
    print(median_seconds(*json.loads(sys.argv[1])))
