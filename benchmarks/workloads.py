"""Each workload twice: as textbook JAX, and masked with care by hand."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shapebuckets_service import texts
from shapebuckets_service.models import minilm

from .harness import normal


@dataclasses.dataclass(frozen=True)
class Workload:
    """Its functions take the weights, then arrays whose first axis varies."""

    name: str
    plain: Callable[..., Any]
    masked: Callable[..., Any]
    """After the weights it takes a vector of each array's true length."""
    dims: Mapping[str, str]
    weights: Any
    example: Callable[[int], tuple[np.ndarray, ...]]
    trims: bool = False
    """Whether the result is as long as the first array."""


def _weights(*shapes: tuple[int, ...]) -> list[jax.Array]:
    return [jax.device_put(normal(*shape) / np.float32(shape[0] ** 0.5)) for shape in shapes]


def _is_data(array: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.arange(array.shape[0]) < length


def small() -> Workload:
    def plain(weights: jax.Array, x: jax.Array) -> jax.Array:
        hidden = jnp.tanh(x @ weights)
        return hidden - hidden.mean(0)

    def masked(weights: jax.Array, lengths: jax.Array, x: jax.Array) -> jax.Array:
        hidden = jnp.tanh(x @ weights)  # zero in the padding, so it needs no mask
        return hidden - hidden.sum(0) / lengths[0]

    (weights,) = _weights((8, 8))
    return Workload("small", plain, masked, {"x": "n, _"}, weights, lambda n: (normal(n, 8),), True)


def mlp() -> Workload:
    def layers(weights: Any, x: jax.Array) -> jax.Array:
        *hidden, (last, last_bias) = weights
        for matrix, bias in hidden:
            x = jax.nn.relu(x @ matrix + bias)
        return x @ last + last_bias

    def plain(weights: Any, x: jax.Array) -> jax.Array:
        return layers(weights, x).mean(0)

    def masked(weights: Any, lengths: jax.Array, x: jax.Array) -> jax.Array:
        is_data = _is_data(x, lengths[0])[:, None]
        return jnp.where(is_data, layers(weights, x), 0).sum(0) / lengths[0]

    weights = [_weights((512, 512), (512,)) for _ in range(3)]
    return Workload("MLP", plain, masked, {"x": "n, _"}, weights, lambda n: (normal(n, 512),))


def embedder() -> Workload:
    def attention(weights: Any, name: str, x: jax.Array, is_data: jax.Array) -> jax.Array:
        q, k, v = minilm.heads(weights, name, x)
        scores = jnp.einsum("hdk,hdq->hkq", k, q / q.shape[1] ** 0.5)
        scores = jnp.where(is_data[:, None], scores, -jnp.inf)
        shares = jnp.exp(scores - scores.max(axis=1, keepdims=True))
        mixed = v @ shares / shares.sum(axis=1, keepdims=True)
        return minilm.linear(weights, f"{name}.output.dense", mixed.reshape(x.shape))

    def masked(weights: Any, lengths: jax.Array, ids: jax.Array) -> jax.Array:
        is_data = _is_data(ids, lengths[0])
        x = minilm.hidden_states(weights, ids, lambda *args: attention(*args, is_data))
        pooled = jnp.where(is_data, x, 0).sum(1) / lengths[0]
        return pooled / jnp.linalg.norm(pooled)

    model = minilm.Embedder()
    ids, _ = model.tokenize(" ".join(texts.python_manual()[:50]))
    return Workload(
        "MiniLM", minilm.encode, masked, {"ids": "n"}, model.weights, lambda n: (ids[:n],)
    )


def paragraphs(count: int, seed: int) -> list[str]:
    """Real traffic: paragraphs drawn from Python's manual."""
    manual = texts.python_manual()
    return [manual[i] for i in np.random.default_rng(seed).integers(len(manual), size=count)]


def passages(count: int, seed: int) -> list[str]:
    """Long texts, as a document is split for search: runs of three paragraphs of the manual."""
    manual = texts.python_manual()
    starts = np.random.default_rng(seed).integers(len(manual), size=count)
    return [" ".join(manual[start : start + 3]) for start in starts]


def summaries(count: int, seed: int) -> list[str]:
    """Short texts, as queries are: the first lines of the docstrings of NumPy's functions."""
    docstrings = (each.__doc__ for _, each in sorted(vars(np).items()) if inspect.isroutine(each))
    lines = [inspect.cleandoc(each).partition("\n")[0] for each in docstrings if each]
    return [lines[i] for i in np.random.default_rng(seed).integers(len(lines), size=count)]


def gaussian_process() -> Workload:
    def kernel(scale: jax.Array, x: jax.Array) -> jax.Array:
        distances = (((x[:, None] - x) * scale) ** 2).sum(-1)
        return jnp.exp(-distances / 2) + 0.5 * jnp.eye(x.shape[0])

    def log_likelihood(covariance: jax.Array, y: jax.Array, n: Any) -> jax.Array:
        lower = jnp.linalg.cholesky(covariance)
        white = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
        return -(white @ white + n * np.log(2 * np.pi)) / 2 - jnp.log(jnp.diag(lower)).sum()

    def plain(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return log_likelihood(kernel(weights, x), y, x.shape[0])

    def masked(weights: jax.Array, lengths: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        is_data = _is_data(x, lengths[0])
        covariance = jnp.where(is_data[:, None] & is_data, kernel(weights, x), jnp.eye(x.shape[0]))
        return log_likelihood(covariance, y, lengths[0])

    dims, (scale,) = {"x": "n, _", "y": "n"}, _weights((4,))
    return Workload("GP", plain, masked, dims, scale, lambda n: (normal(2 * n, 4), normal(2 * n)))


def graph_network() -> Workload:
    def propagate(weights: Any, nodes: jax.Array, senders: Any, receivers: Any) -> jax.Array:
        for message, update in zip(weights[::2], weights[1::2], strict=True):
            sent = jax.nn.relu(nodes[senders] @ message)
            nodes = jnp.tanh(nodes + jax.ops.segment_sum(sent, receivers, nodes.shape[0]) @ update)
        return nodes

    def plain(weights: Any, nodes: jax.Array, edges: jax.Array) -> jax.Array:
        return propagate(weights, nodes, edges[:, 0], edges[:, 1]).mean(0)

    def masked(weights: Any, lengths: jax.Array, nodes: jax.Array, edges: jax.Array) -> jax.Array:
        receivers = jnp.where(_is_data(edges, lengths[1]), edges[:, 1], -1)  # -1 is dropped
        nodes = propagate(weights, nodes, edges[:, 0], receivers)
        return jnp.where(_is_data(nodes, lengths[0])[:, None], nodes, 0).sum(0) / lengths[0]

    def example(n: int) -> tuple[np.ndarray, ...]:
        return normal(2 * n, 64), np.random.default_rng(n).integers(0, 2 * n, (8 * n, 2), np.int32)

    dims = {"nodes": "n, _", "edges": "e, _"}
    return Workload("graph network", plain, masked, dims, _weights(*[(64, 64)] * 6), example)


def lstm() -> Workload:
    def cell(weights: jax.Array, state: Any, x: jax.Array) -> Any:
        i, f, g, o = jnp.split(jnp.concatenate([x, state[0]]) @ weights, 4)
        memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(memory), memory

    def plain(weights: jax.Array, xs: jax.Array) -> jax.Array:
        start = jnp.zeros(128), jnp.zeros(128)
        return lax.scan(lambda state, x: (cell(weights, state, x), None), start, xs)[0][0]

    def masked(weights: jax.Array, lengths: jax.Array, xs: jax.Array) -> jax.Array:
        start = jnp.zeros(128), jnp.zeros(128)
        return lax.fori_loop(0, lengths[0], lambda t, state: cell(weights, state, xs[t]), start)[0]

    (weights,) = _weights((160, 512))
    return Workload("LSTM", plain, masked, {"xs": "n, _"}, weights, lambda n: (normal(n, 32),))


MODELS = (embedder, gaussian_process, graph_network, lstm)
