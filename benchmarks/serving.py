"""MiniLM behind real workers, with 32 clients on loopback, against the same model in process."""

import contextlib
import functools
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import shapebuckets as sb
from shapebuckets_service import client
from shapebuckets_service.models import minilm
from shapebuckets_service.worker.settings import Settings

from .harness import Comparison, take_turns
from .workloads import paragraphs

CLIENTS, ROUNDS, TEXTS_PER_ROUND = 32, 4, 200
PLAIN_JIT = ["benchmarks.plain_jit_model:embed", "--allow-fallback", "--max-queue-seconds", "600"]


@contextlib.contextmanager
def worker(*options: str, cwd: str | None = None, python: str = sys.executable) -> Iterator[str]:
    command = [python, "-m", "shapebuckets_service", "serve", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            log = ""
            while "INFO ready" not in log:
                log += (line := process.stderr.readline())
                assert line, log
            yield re.search(r"http://[\w.:]+", log)[0]
        finally:
            process.terminate()


def send(url: str, latencies: list[float], texts: Sequence[str]) -> np.ndarray:
    def embed(text: str) -> Any:
        start = time.perf_counter()
        vector = client.embed(url, text)
        latencies.append(time.perf_counter() - start)
        return vector

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.array([*pool.map(embed, texts)])


def in_process() -> dict[str, Callable[[Sequence[str]], np.ndarray]]:
    model, most = minilm.Embedder(), Settings.max_batch
    example = model.weights, sb.each([model.tokenize("")[0]])
    model.encode.warmup(*example, max_sizes={"n": 256}, max_batch=most, progress=False)

    def looped(texts: Sequence[str]) -> np.ndarray:
        return np.array([model.encode(model.weights, model.tokenize(text)[0]) for text in texts])

    def mapped(texts: Sequence[str]) -> np.ndarray:
        tokens = sb.each(model.tokenize(text)[0] for text in texts)
        return np.array(model.encode.map(model.weights, tokens, max_batch=most))

    return {"in process, a loop": looped, "in process, f.map": mapped}


def run() -> Iterator[Comparison]:
    trace = [(paragraphs(TEXTS_PER_ROUND, seed),) for seed in range(ROUNDS)]
    options = {"the worker": [], "batching off": ["--max-batch", "1"], "jax.jit, cold": PLAIN_JIT}
    latencies: dict[str, list[float]] = {name: [] for name in (*options, "jax.jit, compiled")}
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(worker(*each)) for name, each in options.items()}
        urls["jax.jit, compiled"] = urls["jax.jit, cold"]
        contest = {
            name: functools.partial(send, url, latencies[name]) for name, url in urls.items()
        }
        cold = take_turns({"jax.jit, cold": contest.pop("jax.jit, cold")}, trace)
        seconds = take_turns(contest | (local := in_process()), trace) | cold

    rates = {name: ROUNDS * TEXTS_PER_ROUND / sum(spent) for name, spent in seconds.items()}
    yield Comparison("Serving MiniLM", "texts/s", rates, at_least=dict.fromkeys(local, 0.8))
    for percentile in (50, 99):
        waits = {name: 1e3 * np.percentile(each, percentile) for name, each in latencies.items()}
        yield Comparison(f"Serving latency, p{percentile}", "ms", waits)
