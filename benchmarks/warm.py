"""Warm calls: masking by the library against masking by hand, in the same bucket."""

from collections.abc import Iterator

from . import rivals, workloads
from .harness import OURS, Comparison, scaled, warm_seconds

LENGTHS = (23, 48, 91, 200)


def run() -> Iterator[Comparison]:
    for make in workloads.MODELS:
        work = make()
        contest = {
            OURS: rivals.ours(work),
            "masked by hand": rivals.by_hand(work),
            "exact shapes, compiled": rivals.plain_jit(work),
        }
        rounds = 500
        if work.name == "MiniLM":
            rounds = 25
            contest |= {
                "jax.export": rivals.exported(work),
                "jnp.pad wrapper": rivals.jnp_pad_wrapper(work),
                "padded to the maximum": rivals.by_hand(work, lambda _size: 256),
                "ONNX Runtime": rivals.onnx_minilm(),
            }
        seconds = warm_seconds(contest, [*map(work.example, LENGTHS)], rounds)
        yield Comparison(f"Warm, {work.name}", "ms", scaled(seconds, 1e3), {"masked by hand": 1.05})
