"""The default worker against that of the first release, which is taken from git's history."""

import contextlib
import functools
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shapebuckets_service.client import request_json

from .harness import Comparison, take_turns
from .serving import CLIENTS, worker
from .workloads import paragraphs

COMMIT = "22c5caa"
STARTS, ROUNDS, TEXTS_PER_ROUND = 2, 2, 400
TEXTS_PER_REQUEST = 1, 8


def check_out(folder: Path) -> None:
    """Python finds the packages in its working directory before the installed ones."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "shapebuckets", "service"])
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    (folder / "service").rename(folder / "shapebuckets_service")


def send(url: str, texts: Sequence[str], per_request: int) -> np.ndarray:
    def embed(start: int) -> list[float]:
        data = texts[start : start + per_request]
        inputs = [{"name": "text", "datatype": "BYTES", "shape": [len(data)], "data": data}]
        return request_json(f"{url}/v2/models/embed/infer", {"inputs": inputs})["outputs"][0][
            "data"
        ]

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate([*pool.map(embed, range(0, len(texts), per_request))])


def run() -> Iterator[Comparison]:
    trace = [paragraphs(TEXTS_PER_ROUND, seed) for seed in range(ROUNDS)]
    with tempfile.TemporaryDirectory() as folder:
        check_out(Path(folder))
        folders = {"the worker": None, COMMIT: folder}
        starts: dict[str, list[float]] = {name: [] for name in folders}
        seconds = {size: Counter() for size in TEXTS_PER_REQUEST}
        for _ in range(STARTS):
            with contextlib.ExitStack() as stack:
                contest = {}
                for name, cwd in folders.items():
                    start = time.perf_counter()
                    url = stack.enter_context(worker(cwd=cwd))
                    starts[name].append(time.perf_counter() - start)
                    contest[name] = functools.partial(send, url)
                for size, total in seconds.items():
                    spent = take_turns(contest, [(texts, size) for texts in trace])
                    total.update({name: sum(each) for name, each in spent.items()})
    for size, total in seconds.items():
        rates = {name: STARTS * ROUNDS * TEXTS_PER_ROUND / spent for name, spent in total.items()}
        title = f"The default worker, requests of {size}"
        yield Comparison(title, "texts/s", rates, at_least={COMMIT: 1.4})
    medians = {name: statistics.median(each) for name, each in starts.items()}
    yield Comparison("The default worker, until ready", "s", medians, {COMMIT: 1.0})
