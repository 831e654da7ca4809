"""Makes up requests like a model's example, at other sizes and with other data."""

import itertools
import string
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...model import Model
from .interface import Arguments, Input
from .mistakes import resized

# A float that is this many times the example's largest is likely to be past any threshold.
_FAR = 1000
_MOST_VALUES_OF_THE_EXAMPLE = 3


class Dimension(NamedTuple):
    """Something that a request may make larger."""

    kind: Literal["axis", "text", "value", "requests"]
    """A text's size is its characters. A value is an integer input or parameter."""
    name: str
    example: int
    limit: int | None


class Data(NamedTuple):
    """What a request's arrays hold: the example's values, random ones, or two values.

    Random floats are on the example's scale, and scattered ones on every scale around that.
    """

    kind: Literal["example", "random", "scattered", "two values"] = "example"
    values: tuple[int, int] = (0, 0)
    """The positions of the two in each input's `_telling_values`."""
    times: int = 0
    """How often the first comes along a varying axis. The second fills the rest."""


class Probe(NamedTuple):
    sizes: Mapping[Dimension, int]
    """Any other dimension is as in the example."""
    data: Data = Data()
    is_ragged: bool = False
    """Whether only the first text, or the first request of a batch, has the full size."""


class Probes:
    """The dimensions of one model, and the requests for any sizes of them."""

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, Input],
        bucketed_dimensions: Collection[str],
        max_batch: int,
    ) -> None:
        self._inputs = inputs
        self._parameters = {**model.defaults, **model.example_parameters}
        self._random = np.random.default_rng(0)
        limits = {name: int(size) for name, size in model.max_sizes.items()}
        axes = {
            name: length
            for each in inputs.values()
            for name, length in zip(each.axes, each.example.shape, strict=True)
            if name and each.example.size
        }
        integers = {name for name, each in inputs.items() if each.example.dtype.kind in "iu"}
        self.values = {*integers, *model.parameters} & limits.keys() - {*axes, *bucketed_dimensions}
        """The integer inputs and parameters that `max_sizes` limits."""
        # A name that means nothing else is for the lengths that a request does not show.
        hidden = [limits[name] for name in limits.keys() - axes.keys() - self.values]
        longest = max(hidden, default=None)
        self.dimensions = [
            *(Dimension("axis", name, n, limits.get(name, longest)) for name, n in axes.items()),
            *(Dimension("value", name, 1, limits[name]) for name in sorted(self.values)),
            # Each letter and each space may be a token, or only each letter.
            *(
                Dimension("text", name, len(each.example.flat[0]), longest and 2 * longest)
                for name, each in inputs.items()
                if each.example.dtype == object and each.example.size
            ),
            *([Dimension("requests", "requests", 1, max_batch)] if model.batched else ()),
        ]

    @property
    def has_floats(self) -> bool:
        return any(jnp.issubdtype(x.example.dtype, jnp.floating) for x in self._inputs.values())

    def mixtures(self, counts: Collection[int]) -> Iterator[Data]:
        """Data in which a condition such as `x > 0` or `isnan(x)` holds for so many elements."""
        numbers = [each.example for each in self._inputs.values() if each.example.dtype != object]
        most = max((len(_telling_values(each)) for each in numbers), default=0)
        pairs = [(0, 1), (1, 0), (0, 2), *((i, 0) for i in range(3, most))] if most else []
        return (Data("two values", pair, count) for pair in pairs for count in counts)

    def requests(self, probe: Probe) -> list[Arguments]:
        count = next((n for of, n in probe.sizes.items() if of.kind == "requests"), 1)
        return [self._request(probe, probe.is_ragged and i > 0) for i in range(count)]

    def _request(self, probe: Probe, is_shorter: bool) -> Arguments:
        arrays = {name: each.example for name, each in self._inputs.items()}
        parameters = dict(self._parameters)
        sizes = {of: self._up_to(n) if is_shorter else n for of, n in probe.sizes.items()}
        lengths = {of.name: n for of, n in sizes.items() if of.kind == "axis"}
        for name, each in self._inputs.items():
            arrays[name] = self._filled(each, resized(each, lengths), probe.data)
        for of, size in sizes.items():
            if of.kind == "text":
                arrays[of.name] = self._texts(arrays[of.name], size, probe)
            elif of.kind == "value" and of.name in arrays:
                arrays[of.name] = np.full_like(arrays[of.name], size)
            elif of.kind == "value":
                parameters[of.name] = size
        return Arguments(arrays, parameters)

    def _up_to(self, size: int) -> int:
        return int(self._random.integers(min(size, 1), size, endpoint=True))

    def _filled(self, given: Input, array: np.ndarray, data: Data) -> np.ndarray:
        if data.kind == "example" or array.dtype == object or not array.size:
            return array
        values = _telling_values(given.example)
        if data.kind == "two values":
            first, second = (values[i % len(values)] for i in data.values)
            filled = np.full_like(array, second)
            axis = next((axis for axis, name in enumerate(given.axes) if name), 0)
            np.atleast_1d(filled).swapaxes(0, axis)[: data.times] = first
            return filled
        if jnp.issubdtype(array.dtype, jnp.floating):
            powers = self._random.uniform(-2, 0, array.shape) if data.kind == "scattered" else -1
            floats = self._random.normal(size=array.shape) * values[0] * float(_FAR) ** powers
            return np.asarray(floats.clip(values[1], values[0]), array.dtype)
        high, low = int(values[0]), int(values[1])
        return self._random.integers(low, high, array.shape, array.dtype, endpoint=True)

    def _texts(self, examples: np.ndarray, length: int, probe: Probe) -> np.ndarray:
        texts = examples.copy()
        for i, example in enumerate(examples.flat):
            text = example if isinstance(example, str) else example.decode("latin-1")
            if probe.data.kind != "example":
                text = " ".join(string.ascii_lowercase)
            wanted = self._up_to(length) if probe.is_ragged and i else length
            text = "".join(itertools.islice(itertools.cycle(text + " "), wanted))
            texts.flat[i] = text if isinstance(example, str) else text.encode("latin-1")
        return texts


def _telling_values(example: np.ndarray) -> list[Any]:
    """A high value, a low one, zero, and a few of the example's.

    Integers stay between the example's and 0 or 1, since they may be indices or counts.
    """
    own = np.unique(example.astype(float) if example.dtype.kind == "V" else example)
    if jnp.issubdtype(example.dtype, jnp.floating):
        largest = float(np.abs(own[np.isfinite(own)]).max(initial=1))
        high = min(_FAR * largest, float(jnp.finfo(example.dtype).max))
        extremes = [high, -high]
    else:
        extremes = [own.max(initial=1), own.min(initial=0)]
    return [*extremes, 0, *own[-_MOST_VALUES_OF_THE_EXAMPLE:]]  # NaN comes last
