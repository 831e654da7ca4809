"""The cost model: what a run, a compile and a copy take, in seconds on a typical machine.

It reads no clock. So its choices depend only on the programs and on the order of their calls, and a
seeded run repeats bit for bit. The rates need only be right to within a few times.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from ..._jax import host_arrays
from ..._program.trace import ArrayType
from ..._program.workload import Amount, Workload
from ..._sizes.bounds import bounds
from ..._sizes.expr import Expr, evaluate
from ..._sizes.region import Bucket

DETOUR = 3e-5
"""For a call to reach us through JAX's Python, and to be given its plan."""
COST_OF_MASKS = 0.1
"""Masks slow a program by about this share, even with no padding."""

_COPIED_BYTE = 1.5e-10
_COPY = 5e-6
_ROUND_TRIP = 1e-4


class _Rates(NamedTuple):
    step: float
    element: float
    multiplication: float
    empty_compile: float
    compiled_equation: float
    compiled_product: float


_CPU = _Rates(1e-8, 2.5e-10, 3e-11, 0.03, 7e-4, 0)
# A GPU's compiler tries several kernels for each product.
_ACCELERATOR = _Rates(2e-6, 2e-12, 2e-14, 0.06, 2e-3, 0.03)

MASKED_COMPILE = 1.5
"""A bucket's compile takes this many times as long as an exact one, since it is masked first."""
RESIZING_COMPILE = _ACCELERATOR.empty_compile


def compile_seconds(workload: Workload, platform: str) -> float:
    rates = _CPU if platform == "cpu" else _ACCELERATOR
    equations = rates.compiled_equation * workload.equations
    return rates.empty_compile + equations + rates.compiled_product * workload.products


def copy_seconds(nbytes: float, is_on_accelerator: bool) -> float:
    """To pad or trim one array on the host."""
    return (_ROUND_TRIP if is_on_accelerator else _COPY) + nbytes * _COPIED_BYTE


class Quote(NamedTuple):
    """What one call takes, at its own lengths or at a bucket's."""

    run: float
    masks: float
    copying: float
    """To pad the arguments and trim the results."""
    memory: float
    copied_bytes: float

    @property
    def seconds(self) -> float:
        return self.run + self.masks + self.copying

    def loss(self, exact_run: float) -> float:
        """The seconds that a call loses in this bucket, against an executable of its own."""
        return DETOUR + self.copying + self.masks + self.run - exact_run


class Prices:
    """The prices of one program. `arrays` are its arguments and its results."""

    def __init__(self, workload: Workload, arrays: Sequence[ArrayType], platform: str) -> None:
        self._workload, rates = workload, _CPU if platform == "cpu" else _ACCELERATOR
        self._is_on_accelerator = platform not in host_arrays.HOST_PLATFORMS
        self._most_for_a_copy = RESIZING_COMPILE if self._is_on_accelerator else math.inf
        self.compile = compile_seconds(workload, platform)
        self.has_a_while = workload.has_a_while
        self._masks, self._run, self._copied = Amount(), Amount(), Amount()
        for amount, rate in (
            (workload.steps, rates.step),
            (workload.elements, rates.element),
            (workload.multiplications, rates.multiplication),
        ):
            for key, count in amount.terms.items():
                self._run.terms[key] += count * rate
        for key, count in workload.elements.terms.items():
            self._masks.terms[key] = bool(key) * count * rates.element * COST_OF_MASKS
        for key, count in workload.masking.terms.items():
            self._masks.terms[key] += count * rates.element
        self._copies: Counter[tuple[Expr, ...]] = Counter()
        for each in filter(lambda array: array.varies, arrays):
            self._copies[self._copied.add(each.shape, each.dtype.itemsize)] += 1
        lengths = (n for each in arrays for n in each.shape)
        self.longest_fixed_axis = max((n for n in lengths if isinstance(n, int)), default=0)

    def exactly(self, sizes: Mapping[str, int]) -> Quote:
        return self._quote(lambda length: abs(evaluate(length, sizes)))

    def exact_run(self, sizes: Mapping[str, int]) -> float:
        """`exactly(sizes).run`, which is all that a cheap call needs."""
        return self._run.at(lambda length: abs(evaluate(length, sizes)))

    def padded(self, bucket: Bucket) -> Quote:
        rungs, pinned = dict(bucket.rungs), {*bucket.pinned}
        # A length such as `n - k` is not greatest when every size is at its rung.
        ranges = {name: (n if name in pinned else min(n, 1), n) for name, n in rungs.items()}
        room = functools.cache(lambda n: _finite(bounds(n, ranges)[1], n, rungs))
        quote = self._quote(room, pinned)
        return quote._replace(memory=quote.memory + self._workload.masking_memory.at(room))

    def _quote(self, value_of: Callable[[Expr], float], pinned: Set[str] = frozenset()) -> Quote:
        nbytes = copying = 0.0
        for key, count in self._copies.items():
            if not (pinned and all(length.variables <= pinned for length in key)):
                nbytes += (each := self._copied.terms[key] * math.prod(map(value_of, key)))
                seconds = copy_seconds(each / count, self._is_on_accelerator)
                # On an accelerator, a large array soon gets a program that resizes it there.
                copying += count * min(seconds, self._most_for_a_copy)
        run, masks = self._run.at(value_of), self._masks.at(value_of)
        return Quote(run, masks, copying, self._workload.memory.at(value_of), nbytes)


def _finite(bound: float, length: Expr, rungs: Mapping[str, int]) -> float:
    return max(bound, 0) if math.isfinite(bound) else abs(evaluate(length, rungs))
