"""`Adaptive`: adds rungs where the traffic has wasted more time than a compile takes."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._observe.tally import Tally
from .._sizes.ladders import Adaptive
from .._sizes.region import Bucket, grid, passing
from .background import Background
from .builder import Builder
from .executable import Batch
from .plan import Plan
from .router import Route, Router

# Timing a call means waiting for it, so most go untimed.
_CALLS_PER_TIMING = 8


@dataclasses.dataclass(frozen=True)
class _Proposal:
    gain: float
    """Seconds that the rung would have saved so far, less those that compiling it will take."""
    name: str
    rung: int
    routes: list[Route]


class Learner:
    def __init__(
        self, router: Router, builder: Builder, tally: Tally, background: Background
    ) -> None:
        self._router = router
        self._ladders = router.ladders
        self._builder = builder
        self._tally = tally
        self._background = background
        self._seconds: dict[tuple[str, int], float] = {}
        """The quickest call seen at each rung of each dimension."""
        self._unreviewed = 0.0
        self._order: list[tuple[str, int]] = []
        self.calls = 0
        self.is_on = bool(self._ladders.budget)
        self.on_change: Callable[[], None] = lambda: None

    def observe(self, route: Route, seconds: float, calls: int) -> None:
        for key in route.bucket.rungs if route.bucket else ():
            self._seconds[key] = min(self._seconds.get(key, seconds), seconds)
        # Waste is less than running time, so until that reaches a compile there is none to weigh.
        self._unreviewed += seconds * calls
        if self._unreviewed >= self._compile_seconds():
            self._unreviewed = 0.0
            self._background.submit("review", "a learned rung", self._review)

    def restore(self, learned: Mapping[str, Any]) -> None:
        """Start from the rungs that an earlier process learned."""
        adaptive = filter(self._adapts, learned)
        self._publish([(name, rung) for name in adaptive for rung in learned[name]])
        self.keep_to_budget({})

    def keep_to_budget(self, sizes: Mapping[str, int]) -> None:
        """A size in a new power of two needs a bucket, so a learned rung may have to go."""
        while self._order and self._bucket_count(sizes) > self._ladders.budget:
            self._publish(self._order[:-1])

    def _adapts(self, name: str) -> bool:
        return isinstance(self._ladders[name], Adaptive)

    def _compile_seconds(self) -> float:
        return self._tally.compile_seconds / max(self._tally.compiles_by_duration.total(), 1)

    def _live(self) -> Iterator[Route]:
        for signature in list(self._router.signatures.values()):
            variants = {variant.serial: variant for variant in signature.variants()}
            for key in signature.live():
                match key:
                    case (int(serial), Bucket(rungs) as bucket, Batch() | None as batch):
                        yield Route(signature, dict(rungs), variants[serial], bucket, batch=batch)

    def _bucket_count(self, sizes: Mapping[str, int], more: str | None = None) -> int:
        seen = {name: set(counts) for name, counts in self._tally.histograms().items()}
        for each in (sizes, *(route.sizes for route in self._live())):
            for name, size in each.items():
                seen.setdefault(name, set()).add(size)
        return math.prod(
            len({self._ladders.rung(name, size) for size in each}) + (name == more)
            for name, each in seen.items()
        )

    def _review(self) -> None:
        held = self._router.cache._occupancy()
        # A learned rung is not worth pushing a warm bucket out.
        fitting = (p for p in self._proposals() if held.buckets + len(p.routes) <= held.maxsize)
        best = max(fitting, key=lambda proposal: proposal.gain, default=None)
        if best and best.gain > 0:
            for route in best.routes:  # all compiled first, so that no call waits for the new rung
                self._builder.fetch(route)
            self._publish([*self._order, (best.name, best.rung)])
            self.keep_to_budget({})

    def _proposals(self) -> Iterator[_Proposal]:
        live = list(self._live())
        growing = {n for r in live if r.bucket for g in r.bucket.growth for n in g.expr.variables}
        for name, counts in self._tally.histograms().items():
            affordable = self._bucket_count({}, more=name) <= self._ladders.budget
            if not self._adapts(name) or name in growing or not affordable:
                continue
            sizes, calls = np.array(list(counts)), np.array(list(counts.values()))
            rungs = np.array([self._ladders.rung(name, size) for size in counts])
            for old in set(rungs.tolist()) - {0}:
                below = sizes[rungs == old]
                share = np.cumsum(calls[rungs == old]) * (1 - below / old)
                saved = float(share.max()) * self._seconds.get((name, old), 0.0)
                if saved > self._compile_seconds():
                    new = int(below[share.argmax()])
                    routes = [*self._lowered(live, name, old, new)]
                    yield _Proposal(
                        saved - self._compile_seconds() * len(routes), name, new, routes
                    )

    def _lowered(self, live: list[Route], name: str, old: int, new: int) -> Iterator[Route]:
        """For each executable at the rung `old`, the one that would serve its calls at `new`."""
        for route in live:
            if route.variant and route.bucket and route.sizes.get(name) == old:
                rungs = {**route.sizes, name: self._router.fitted(route.signature, name, new)}
                guards = [g for g in route.variant.guards if g.expr.variables == {name}]
                if passing(guards, grid({name: np.arange(1, new + 1)}), {name: (1, new)}).any():
                    bucket = Bucket(tuple(rungs.items()), route.bucket.growth)
                    yield dataclasses.replace(route, sizes=rungs, bucket=bucket)

    def _publish(self, order: list[tuple[str, int]]) -> None:
        self._order = order
        names = {name for name, _ in order}
        self._ladders.learned = {n: tuple(sorted(r for m, r in order if m == n)) for n in names}
        self.on_change()


class TimedPlan(Plan):
    def __init__(self, learner: Learner, *parts: Any) -> None:
        super().__init__(*parts)
        self._learner = learner

    def run(self, compiled: Callable[..., list[Any]], constants: Any, leaves: list[Any]) -> Any:
        self._learner.calls += 1
        if self._learner.calls % _CALLS_PER_TIMING:
            return super().run(compiled, constants, leaves)
        start = time.perf_counter()
        result = jax.block_until_ready(super().run(compiled, constants, leaves))
        self._learner.observe(self.route, time.perf_counter() - start, _CALLS_PER_TIMING)
        return result
