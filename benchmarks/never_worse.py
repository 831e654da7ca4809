"""Programs that try to make the process-wide mode lose: time, memory and compiles, from cold.

Each runs in two fresh processes, plainly and under the mode. Start-up is not counted, and
nor is memory under 64 MiB.
"""

import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._jax import host_arrays

from .harness import OURS, Comparison, in_a_new_process, normal

PLAIN = "plain JAX"


def spread(low: int, high: int, count: int) -> list[int]:
    """Sizes that are even on a log scale, in no order."""
    return (
        np.random.default_rng(high).permutation(np.geomspace(low, high, count, dtype=int)).tolist()
    )


def long_attention(count: int) -> Any:
    @jax.jit
    def attend(q: jax.Array) -> jax.Array:
        return (jax.nn.softmax(jnp.einsum("hnd,hmd->hnm", q, q) / 32) @ q).max()

    return [attend(normal(3, n, 32)) for n in (50, 90, *range(4200, 4200 + count, 7))]


def many_short_axes(_count: int) -> Any:
    @jax.jit
    def cheapest(costs: jax.Array) -> jax.Array:
        total = costs[0]
        for row in costs[1:]:
            total = total[..., None] + row
        return lax.cummin(total).max()

    return [cheapest(normal(12, choices)) for choices in (2, 3, 4)]


def fixed_layers(count: int) -> Any:
    layers = jax.device_put([normal(n, 2 * n + 5) for n in (12, 150, 40, 90, 25)])
    for _ in range(40 * count):
        layers = [jnp.clip(w * 0.999, -1, 1) - w.mean() for w in layers]
    return layers


def ragged_pieces(count: int) -> Any:
    lengths = np.random.default_rng(0).integers(1, 500, (2 + count // 10, 80))
    return [jnp.split(normal(row.sum(), 2), row.cumsum()[:-1])[40] for row in lengths]


def device_arrays(count: int) -> Any:
    score = jax.jit(lambda x, weights: (x * weights[:, None], jax.nn.softmax(x.sum(1))))
    return [score(*jax.device_put([normal(n, 16), normal(n)])) for n in range(70, 70 + count)]


def summary(n: int) -> Any:
    x = jnp.asarray(normal(n, 5))
    x = x[jnp.abs(x).max(1) < 2.5]
    scaled = (x - x.min(0)) / jnp.ptp(x, 0)
    return jnp.percentile(scaled.sum(1), 90) + jnp.corrcoef(scaled.T).sum()


def eager_analysis(count: int) -> Any:
    return [*map(summary, spread(20, 20_000, count))]


def graphs(count: int) -> Any:
    @jax.jit
    def smoothed(x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        return jnp.zeros_like(x).at[receivers].add(jax.nn.relu(x[senders])).max(0)

    sizes = zip(spread(10, 400, count), spread(40, 4000, count), strict=True)
    edges = np.random.default_rng(0).integers
    return [smoothed(normal(n, 16), *edges(0, n, (2, e), "i4")) for n, e in sizes]


def generation(count: int) -> Any:
    """As `transformers` does it: the prompt is read eagerly, and then a loop adds the tokens."""
    table, mixer = jax.device_put([normal(8000, 128), normal(128, 128) / 11])

    def generate(prompt: np.ndarray) -> jax.Array:
        def add_token(state: Any) -> Any:
            i, tokens, hidden = state
            token = (table @ hidden).argmax()
            return i + 1, tokens.at[i].set(token), jnp.tanh(table[token] @ mixer + hidden)

        hidden = jnp.tanh(table[prompt] @ mixer).mean(0)
        state = len(prompt), jnp.pad(prompt, (0, 4)), hidden
        return lax.while_loop(lambda state: state[0] < len(state[1]), add_token, state)[1]

    return [generate(np.arange(n, dtype="i4")) for n in range(20, 20 + count)]


def seeded_training(count: int) -> Any:
    step = jax.jit(lambda w, x: w - 0.01 * jax.grad(lambda w: jnp.tanh(x @ w).var())(w))
    w, batches = normal(32, 32), [normal(n, 32) for n in (270, 300, 350, 410)]
    for x in batches * (25 * count):
        w = step(w, x)
    return w


class Case(NamedTuple):
    program: Callable[[int], Any]
    most_compiles: float = 1.25


CASES = {
    "Attention at 4,200 tokens": Case(long_attention),
    "A table with 12 short axes": Case(many_short_axes),
    "Eager updates of five fixed layers": Case(fixed_layers),
    "A split into 80 ragged pieces": Case(ragged_pieces),
    "A small jit on device arrays": Case(device_arrays, 0.5),
    "Eager analysis, sizes 20 to 20,000": Case(eager_analysis, 0.09),
    "Graphs whose nodes and edges vary": Case(graphs, 0.12),
    "Generation from prompts of each length": Case(generation, 0.5),
    "Seeded training on four shapes": Case(seeded_training, 1.5),
}


class Measured(NamedTuple):
    results: list[np.ndarray]
    seconds: float
    mebibytes: float
    compiles: int


def peak_mebibytes() -> float:
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return (
        on_device / 2**20
        if on_device
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    )


def counting_compiles() -> Callable[[], int]:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    return lambda: events.count(_jax.COMPILE_EVENT)


def measure(title: str, count: int, is_ours: bool, as_accelerator: bool) -> Measured:
    if as_accelerator:
        host_arrays.HOST_PLATFORMS = frozenset()
    if CASES[title].program is seeded_training:  # a GPU's compiler picks kernels by timing them
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    jax.block_until_ready(jnp.negative(1.0))
    count_compiles, start = counting_compiles(), time.perf_counter()
    with sb.install() if is_ours else contextlib.nullcontext():
        results = [*map(np.asarray, jax.tree.leaves(CASES[title].program(count)))]
    seconds = time.perf_counter() - start
    return Measured(results, seconds, max(peak_mebibytes(), 64), count_compiles())


def run(
    count: int = 60, as_accelerator: bool = False, tolerance: float = 1e-3
) -> Iterator[Comparison]:
    """`count` sets how many sizes each program meets, or how long it runs."""
    for title, case in CASES.items():
        ours, plain = (
            in_a_new_process(measure, title, count, x, as_accelerator) for x in (True, False)
        )
        for got, expected in zip(ours.results, plain.results, strict=True):
            np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=title)
        if case.program is seeded_training:
            again = in_a_new_process(measure, title, count, True, as_accelerator)
            np.testing.assert_array_equal(again.results, ours.results, "two runs gave other bits")
        limits = {"s": 1.25, "MiB": 1.3, "compiles": case.most_compiles}
        for (unit, most), mine, theirs in zip(limits.items(), ours[1:], plain[1:], strict=True):
            yield Comparison(title, unit, {OURS: mine, PLAIN: theirs}, {PLAIN: most})
