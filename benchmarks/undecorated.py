"""A Flax MiniLM from `transformers` behind real workers, with no decorator and with one."""

import contextlib
import functools
import time
from collections.abc import Iterator
from pathlib import Path

from .harness import Comparison, take_turns
from .serving import ROUNDS, TEXTS_PER_ROUND, send, worker
from .workloads import paragraphs

# Flax models need transformers 4, which only the environment of `make test-libraries` has.
PYTHON = str(Path(__file__).parents[1] / ".venv-libraries/bin/python")
MODELS = {
    "no decorator": "examples.unmodified.flax_embedder:model",
    "decorated": "benchmarks.decorated_flax_model:model",
}


def run() -> Iterator[Comparison]:
    trace = [(paragraphs(TEXTS_PER_ROUND, seed),) for seed in range(ROUNDS)]
    contest, starts = {}, {}
    with contextlib.ExitStack() as stack:
        for name, model in MODELS.items():
            start = time.perf_counter()
            url = stack.enter_context(worker(model, python=PYTHON))
            starts[name] = time.perf_counter() - start
            contest[name] = functools.partial(send, url, [])
        seconds = take_turns(contest, trace)

    rates = {name: ROUNDS * TEXTS_PER_ROUND / sum(spent) for name, spent in seconds.items()}
    yield Comparison("Serving a Flax MiniLM", "texts/s", rates, at_least={"decorated": 0.8})
    yield Comparison("Its worker's start", "s", starts)
