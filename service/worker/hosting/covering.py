"""Warms what a plain function does with JAX outside its bucketed functions.

Nothing says which programs such code needs, so the function is run on made-up requests:

1. Scout. If no other size and no other data needs a compile, its shapes are fixed, and that is all.
2. Sweep each dimension that matters, then all of them together, and then kinds of data.
3. Rehearse random requests as a ready worker would serve them. One that fails is warmed too, and
   the rehearsal goes on until many in a row have passed.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import Need, ServedMode

from ...errors import UserError
from .failures import is_the_models
from .interface import Arguments
from .probes import Data, Dimension, Probe, Probes

_EVERY_SIZE_UP_TO = 256
"""A lone dimension with no greater limit is run at each size."""
_SMALL_SIZES = range(1, 9)
_RUNGS = sb.PowersOfTwo(steps=4)
_MOST_COMBINATIONS = 128
# Unrelated sizes, so that the mode guesses no formula that holds only by chance.
_TYPICAL_SIZES = (13, 22, 37, 19, 46, 29, 11)
# JAX and the mode take small counts apart, so each needs programs of its own.
_SMALL_COUNTS = range(6)
_RANDOM_RUNS = 32
_PASSES_IN_A_ROW = 48
_MOST_RUNS_THAT_COMPILE_EXACTLY = 32
"""For one line. Past this, it would go on compiling for each new size."""

_RANDOM, _SCATTERED = Data("random"), Data("scattered")
_LIMITS = {
    "axis": 'name its inputs\' axes, as in dims={{"x": "n, _"}} where "_" is fixed, and give '
    "max_sizes for {name!r} or whatever you call that axis",
    "text": 'give the most tokens that {name!r} may have, as in max_sizes={{"tokens": 256}}',
}


class Uncovered(UserError):
    """The model would compile while it serves."""


class Coverage:
    """`run` calls the model's function under `mode`. `defined_at` is that function's own line."""

    def __init__(
        self,
        mode: ServedMode,
        probes: Probes,
        run: Callable[[Sequence[Arguments]], None],
        defined_at: str,
    ) -> None:
        self._mode, self._probes, self._run, self._defined_at = mode, probes, run, defined_at
        self._random = np.random.default_rng(0)
        self._limits: dict[Dimension, int] = {}
        """For each dimension that changes JAX's shapes, the greatest size that the model takes."""
        self._unlimited: list[tuple[Dimension, Need]] = []
        self._exact: collections.Counter[tuple[str, str]] = collections.Counter()
        self._ran_exactly: list[Probe] = []
        self.runs = 0

    def scout(self, has_bucketed_functions: bool) -> bool:
        """Whether any shape varies. A text may be a path, so it is not changed without cause."""
        has_met_jax = self._mode.has_met_jax
        for each in self._probes.dimensions:
            is_likely = has_met_jax or bool(each.limit and not has_bucketed_functions)
            sizes = [each.example - 1 if each.example == each.limit else each.example + 1]
            if is_likely:
                sizes += [1, each.limit or 2 * each.example + 1]
            elif each.kind != "axis":
                continue
            kinds = (Data(), _RANDOM, _SCATTERED) if is_likely else (Data(),)
            probes = (Probe({each: n}, data) for n in sizes if n for data in kinds)
            if need := next(filter(None, map(self._need, probes)), None):
                if each.limit:
                    self._limits[each] = each.limit
                else:
                    self._unlimited.append((each, need))
        mixtures = [*self._probes.mixtures((0, 1, 2)), _RANDOM, _SCATTERED] if has_met_jax else []
        other_data = (Probe({}, data) for data in mixtures)
        return bool(self._limits or self._unlimited or any(map(self._need, other_data)))

    def sweep(self) -> None:
        if self._unlimited:
            each, need = self._unlimited[0]
            raise Uncovered(
                f"it compiles for each length at {self._line(need)}, and has no "
                f"largest size to be warmed up to; {_LIMITS[each.kind].format(name=each.name)}"
            )
        for turn in range(len(_TYPICAL_SIZES)):
            self._warm(Probe(self._typical(turn), _RANDOM if turn % 2 else Data()))
        for each in self._limits:
            self._sweep_along(each)
        for sizes in self._combinations():
            if not self._warm(Probe(sizes, _RANDOM)):
                self._warm(Probe(sizes))
        for data in self._probes.mixtures(_SMALL_COUNTS):
            self._warm_at_typical_sizes(data)
        for data in self._probes.mixtures((0,)):
            self._warm(Probe(dict(self._limits), data))
        for data in (_RANDOM, _SCATTERED) * _RANDOM_RUNS if self._probes.has_floats else ():
            self._warm(Probe(self._random_sizes(), data))

    def rehearse(self) -> None:
        """After `mode.settle()`, which is why the runs that compiled exactly are made again."""
        self._exact.clear()
        for probe in [Probe({}), *self._ran_exactly]:
            self._attempt(probe)
        mixtures = [*self._probes.mixtures(_SMALL_COUNTS)] or [_RANDOM]
        passes = 0
        while passes < _PASSES_IN_A_ROW:
            mixture = mixtures[self._random.integers(len(mixtures))]
            data = (Data(), _RANDOM, _SCATTERED, mixture)[self.runs % 4]
            probe = Probe(self._random_sizes(), data, is_ragged=True)
            requests, passes = self._probes.requests(probe), passes + 1
            if need := self._need(probe, requests):
                passes = 0
                self._attempt(probe, requests)
                self._count([*self._mode.needs, need])
                self._warm_at_typical_sizes(probe.data)

    def _sweep_along(self, dimension: Dimension) -> None:
        """The others stay small. If the model rejects the largest sizes, find where that starts."""

        def is_taken(size: int) -> bool:
            probe = Probe(self._typical(size, most=5) | {dimension: size})
            taken = self._warm(probe)
            return (dimension.kind == "text" and self._warm(probe._replace(data=_RANDOM))) or taken

        limit = self._limits[dimension]
        is_short = len(self._limits) == 1 and limit <= _EVERY_SIZE_UP_TO
        sizes = [*range(1, limit + 1)] if is_short else _edges(limit)
        if not (taken := [*filter(is_taken, sizes)]):
            return
        low = taken[-1]
        high = next((size for size in sizes if size > low), low)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_taken(middle) else (low, middle)
        if dimension.kind != "text":  # where a text is too long depends on its words
            self._limits[dimension] = low

    def _combinations(self) -> Iterator[dict[Dimension, int]]:
        """Powers of two in all the dimensions at once. If there are too many, the largest stays."""
        ladders = [_powers_of_two(limit) for limit in self._limits.values()]
        if len(ladders) < 2:
            return
        if math.prod(map(len, ladders)) <= _MOST_COMBINATIONS:
            rows = [*itertools.product(*ladders)]
        else:
            rows = [(*map(self._random.choice, ladders),) for _ in range(_MOST_COMBINATIONS)]
            corners = itertools.product(*((1, limit) for limit in self._limits.values()))
            rows += [*itertools.islice(corners, _MOST_COMBINATIONS), (*self._limits.values(),)]
        yield from (dict(zip(self._limits, map(int, row), strict=True)) for row in rows)

    def _typical(self, turn: int, most: float = math.inf) -> dict[Dimension, int]:
        """Other sizes at each turn. One that is too large is put just under its limit."""
        sizes = {}
        for i, (each, limit) in enumerate(self._limits.items(), turn):
            size, top = _TYPICAL_SIZES[i % len(_TYPICAL_SIZES)], int(min(limit, most))
            sizes[each] = size if size <= top else max(top - size % 4, min(top, 2))
        return sizes

    def _random_sizes(self) -> dict[Dimension, int]:
        """As many in each doubling, since small sizes have the most special cases."""
        return {each: int((n + 1) ** self._random.random()) for each, n in self._limits.items()}

    def _warm_at_typical_sizes(self, data: Data) -> None:
        for turn in range(4 if self._limits else 1):
            self._warm(Probe(self._typical(turn), data))

    def _warm(self, probe: Probe) -> bool:
        is_taken = self._attempt(probe)
        if self._mode.needs:
            self._ran_exactly.append(probe)
        self._count(self._mode.needs)
        return is_taken

    def _count(self, needs: Sequence[Need]) -> None:
        # The first need of a line has the reason, if there is one.
        for place, need in {(x.line, x.name): x for x in reversed(needs)}.items():
            self._exact[place] += 1
            if self._exact[place] > _MOST_RUNS_THAT_COMPILE_EXACTLY:
                raise Uncovered(self._why(need))

    def _why(self, need: Need) -> str:
        start = f"{need.name} compiles for each size at {self._line(need)}"
        if need.fallback:
            return f"{start}, because of {need.fallback}"
        return (
            f"{start}, because each size has another program, as when Python loops over an axis "
            "inside `jit`; use `jax.vmap` or `jax.lax.scan` there, or NumPy"
        )

    def _line(self, need: Need) -> str:
        return need.line if is_the_models(need.line) else self._defined_at

    def _need(self, probe: Probe, requests: Sequence[Arguments] = ()) -> Need | None:
        """What a ready worker would refuse the probe for."""
        with self._mode.rehearsing():
            self._attempt(probe, requests)
        return next(iter(self._mode.needs), None)

    def _attempt(self, probe: Probe, requests: Sequence[Arguments] = ()) -> bool:
        """Whether the model took the probe."""
        requests = requests or self._probes.requests(probe)
        self._mode.needs.clear()
        self.runs += 1
        try:
            with np.errstate(all="ignore"):
                self._run(requests)
        except (Exception, SystemExit):  # a model is free to reject these inputs
            return False
        return True


def _edges(limit: int) -> list[int]:
    """The small sizes, and then the least and the greatest size of each rung."""
    sizes = [*_SMALL_SIZES]
    while sizes[-1] < limit:
        sizes += [sizes[-1] + 1, _RUNGS.rung(sizes[-1] + 1)]
    return sorted({min(size, limit) for size in sizes})


def _powers_of_two(limit: int) -> list[int]:
    return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)})
