"""A search over real texts, from start-up to exit: plain, under the mode, and by the rivals.

The plain run takes minutes. `python -m benchmarks.whole_program 20` tries fewer lengths.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub.constants import HF_HOME

from shapebuckets_service.models import minilm

from . import report
from .harness import Comparison, require_agreement, timed
from .workloads import paragraphs, passages

LENGTHS = 200
QUESTION = "How do I check that a condition holds while debugging?"
WITH_JAX, WITH_ONNX, WITH_TORCH = (
    Path(__file__).parent / f"search/with_{name}.py" for name in ("jax", "onnx", "torch")
)
PLAIN, ONNX, TORCH = "python", "ONNX Runtime", "PyTorch, eager"
COMMANDS: dict[str, tuple[list[str | Path], list[str]]] = {
    "python -m shapebuckets": (["-m", "shapebuckets", WITH_JAX], []),
    ONNX: ([WITH_ONNX], []),
    TORCH: ([WITH_TORCH], []),
    "torch.compile(dynamic=True)": ([WITH_TORCH], ["--compile"]),
    PLAIN: ([WITH_JAX], []),
}


def texts_of_distinct_lengths(count: int) -> list[str]:
    """Paragraphs and passages of Python's manual, in random order. None is cut."""
    model, by_length = minilm.Embedder(), {}
    for text in paragraphs(2000, seed=0) + passages(2000, seed=0):
        ids, is_cut = model.tokenize(text)
        if not is_cut:
            by_length.setdefault(len(ids), text)
    lengths = np.random.default_rng(0).choice(sorted(by_length), count, replace=False)
    return [by_length[length] for length in lengths]


def scores(name: str, texts: list[str], cache: str, is_offline: bool = True) -> np.ndarray:
    """Compiled programs are kept in `cache`, and the downloaded models where they always are."""
    command, options = COMMANDS[name]
    environment = os.environ | {"HF_HOME": HF_HOME, "HF_HUB_OFFLINE": str(int(is_offline))}
    environment |= dict.fromkeys(["XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"], cache)
    given, found = Path(cache, "texts.txt"), Path(cache, "scores.npy")
    given.write_text("\n".join([QUESTION, *texts]), "utf-8")
    subprocess.run([sys.executable, *command, given, found, *options], check=True, env=environment)
    return np.load(found)


def run(lengths: int = LENGTHS) -> Iterator[Comparison]:
    texts = texts_of_distinct_lengths(lengths)
    with tempfile.TemporaryDirectory() as cache:
        for name in ONNX, TORCH:
            scores(name, [], cache, is_offline=False)  # so that no download is timed
        results, seconds = {}, {}
        for title, most in ("first", {ONNX: 2.5, TORCH: 1}), ("second", {ONNX: 1.7, TORCH: 0.5}):
            for name in COMMANDS:
                if name != PLAIN or title == "first":  # it keeps nothing, and takes minutes
                    results[name], seconds[name] = timed(scores, name, texts, cache)
            require_agreement(results)
            yield Comparison(
                f"A whole program, {lengths} lengths, {title} run", "s", {**seconds}, most
            )


if __name__ == "__main__":
    print(report.HEADER, *map(report.rows, run(*map(int, sys.argv[1:]))), sep="\n")
