"""The built-in embedder against ONNX Runtime: one text at a time, and a corpus through `map`."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets_service.models import minilm
from shapebuckets_service.models.layers import options_for_texts

from . import rivals
from .harness import OURS, Comparison, scaled, take_turns, warm_seconds
from .workloads import paragraphs, passages, summaries

Draw = Callable[[int, int], list[str]]
ROUNDS, SINGLE_TEXTS = 5, 60


def tokens(model: minilm.Embedder, texts: Sequence[str]) -> list[np.ndarray]:
    """Tokenizing would cost both rivals the same, so it is not timed."""
    return [model.tokenize(text)[0] for text in texts]


def one_at_a_time(model: minilm.Embedder, draw: Draw) -> Iterator[Comparison]:
    """Ours, then its floor: the same function and options, compiled by `jit` for each length."""
    onnx, calls = "ONNX Runtime", [*zip(tokens(model, draw(SINGLE_TEXTS, 0)))]

    def against_onnx(name: str, encode: Callable[..., jax.Array]) -> dict[str, float]:
        contest = {
            name: lambda ids: np.asarray(encode(model.weights, ids)),
            onnx: rivals.onnx_minilm(),
        }
        return scaled(warm_seconds(contest, calls, ROUNDS), 1e3)

    ours = against_onnx(OURS, model.encode)
    yield Comparison(f"One text, MiniLM, {draw.__name__}", "ms", ours, {onnx: 1.15})
    jitted = jax.jit(minilm.encode, compiler_options=options_for_texts())
    floor = against_onnx("jit, warm at each length", jitted)
    yield Comparison(f"The floor for one text, {draw.__name__}", "ms", floor)


def all_at_once(model: minilm.Embedder, draw: Draw, count: int) -> Comparison:
    def mapped(texts: Sequence[np.ndarray]) -> np.ndarray:
        return np.array(model.encode.map(model.weights, sb.each(texts)))

    onnx = "ONNX Runtime, sorted batches of 8"
    contest = {"f.map": mapped, onnx: rivals.onnx_minilm_in_batches(8)}
    corpora = [(tokens(model, draw(count, seed)),) for seed in range(ROUNDS)]
    take_turns(contest, corpora[:1])
    seconds = {name: sum(spent) / ROUNDS for name, spent in take_turns(contest, corpora).items()}
    return Comparison(f"{count} {draw.__name__}, MiniLM", "s", seconds, {onnx: 1})


def run() -> Iterator[Comparison]:
    model = minilm.Embedder()
    example = model.weights, sb.each(tokens(model, [""]))
    model.encode.warmup(*example, max_sizes={"n": model.max_tokens}, progress=False)
    for draw in (summaries, paragraphs):
        yield from one_at_a_time(model, draw)
    yield all_at_once(model, paragraphs, 256)
    yield all_at_once(model, passages, 96)
