"""200 distinct lengths, each seen once, from nothing compiled."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from . import rivals, workloads
from .harness import OURS, Comparison, take_turns


def run() -> Iterator[Comparison]:
    lengths = np.random.default_rng(0).permutation(np.arange(3, 257))[:200]
    for work, speedup in ((workloads.small(), 15), (workloads.embedder(), 6)):
        lasting = {
            OURS: rivals.ours(work),
            "masked by hand": rivals.by_hand(work),
            "jnp.pad wrapper": rivals.jnp_pad_wrapper(work),
            "padded to the maximum": rivals.by_hand(work, lambda _size: 256),
        }
        if work.name == "MiniLM":
            lasting["ONNX Runtime"] = rivals.onnx_minilm()
        totals: Counter[str] = Counter()
        for some in np.split(lengths, 8):
            # These keep every shape, and together would run out of memory maps. No length comes
            # twice, so starting them afresh costs them nothing.
            per_shape = {"jax.jit": rivals.plain_jit(work), "jax.export": rivals.exported(work)}
            seconds = take_turns(lasting | per_shape, map(work.example, some))
            totals.update({name: sum(spent) for name, spent in seconds.items()})
        yield Comparison(f"Cold start, {work.name}", "s", totals, {"jax.jit": 1 / speedup})
