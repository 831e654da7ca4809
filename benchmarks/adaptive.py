"""`Adaptive` after it has learned from real traffic, on texts drawn afresh."""

from collections.abc import Iterator

import shapebuckets as sb
from shapebuckets._runtime import background
from shapebuckets_service.models import minilm

from . import rivals, workloads
from .harness import OURS, Comparison, scaled, warm_seconds

LEARNING_CALLS = 8000


def run() -> Iterator[Comparison]:
    work, tokenize = workloads.embedder(), minilm.Embedder().tokenize
    learner = rivals.ours(work, buckets=sb.Adaptive(budget=24))
    for text in workloads.paragraphs(LEARNING_CALLS, seed=0):
        learner(tokenize(text)[0])
    background.wait()
    contest = {
        OURS: learner,
        "exact shapes, compiled": rivals.plain_jit(work),
        "powers of two": rivals.ours(work),
    }
    calls = [tokenize(text)[:1] for text in workloads.paragraphs(150, seed=1)]
    seconds = scaled(warm_seconds(contest, calls, rounds=3), 1e3)
    title = f"Adaptive, MiniLM, {learner.func.stats().compiles} buckets"
    yield Comparison(title, "ms", seconds, {"exact shapes, compiled": 1.12})
