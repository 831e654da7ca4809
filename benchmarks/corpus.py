"""The built-in embedder's `map` over real paragraphs, against ONNX Runtime in sorted batches."""

from collections.abc import Iterator, Sequence

import numpy as np

import shapebuckets as sb
from shapebuckets_service.models import minilm

from . import rivals
from .harness import Comparison, take_turns
from .workloads import paragraphs

ROUNDS, TEXTS = 6, 256


def run() -> Iterator[Comparison]:
    model = minilm.Embedder()
    corpora = [([model.tokenize(text)[0] for text in paragraphs(TEXTS, i)],) for i in range(ROUNDS)]
    example = model.weights, sb.each(corpora[0][0][:1])
    model.encode.warmup(*example, max_sizes={"n": model.max_tokens}, progress=False)

    def mapped(texts: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(model.encode.map(model.weights, sb.each(texts)))

    onnx = "ONNX Runtime, sorted batches of 8"
    contest = {"f.map": mapped, onnx: rivals.onnx_minilm_in_batches(8)}
    take_turns(contest, corpora[:1])
    seconds = {name: sum(spent) / ROUNDS for name, spent in take_turns(contest, corpora).items()}
    yield Comparison(f"{TEXTS} paragraphs, MiniLM", "s", seconds, {onnx: 1.4})
