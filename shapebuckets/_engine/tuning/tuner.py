"""Adds the rungs and promotes the sizes that the `Learner` proposes, within `Adaptive`'s budget."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._observe.forbidding import compiles_are_forbidden
from .. import processes
from ..compiling.background import Background
from ..compiling.compiler import Compiler
from ..routing.route import Route
from ..routing.router import Router
from .learner import Learner, Proposal


class Tuner:
    def __init__(self, router: Router, compiler: Compiler, background: Background) -> None:
        self._router, self._compiler, self._background = router, compiler, background
        self._tally = router.definition.tally
        self._learner = Learner(self._tally)

    def timed(
        self, run: Callable[..., Any], examples: Sequence[Route], route: Route, *args: Any
    ) -> Any:
        """`run(*args)`, which serves these examples by this route."""
        result = self._learner.timed(run, examples, route, args)
        # Each process has its own timings, and would choose its own rungs and hot sizes.
        is_due = self._learner.review_is_due() and not processes.are_several()
        if is_due and not compiles_are_forbidden():
            self._background.submit("review", "a learned rung or a hot size", self._review)
        return result

    def restore(
        self, sizes: Mapping[str, Mapping[int, int]], learned: Mapping[str, Sequence[int]]
    ) -> None:
        """Carry on from the sizes that an earlier process saw, and the rungs that it learned."""
        for name, histogram in sizes.items():
            for size, calls in histogram.items():
                self._tally.size_counts({name: size})[0].value += calls
        adaptive = filter(self._router.ladders.adapts, learned)
        self._learn([(name, rung) for name in adaptive for rung in learned[name]])
        self.keep_to_budget({})

    def keep_to_budget(self, sizes: Mapping[str, int]) -> None:
        """Drop promoted sizes, and then learned rungs, until the budget has room for `sizes`.

        A size in a new power of two always needs a bucket.
        """
        while self._router.ladders.budget and self._places_left(sizes) < 0:
            if promoted := self._compiled(is_tight=True):
                self._compiler.cache._drop_least_used(route.key for route in promoted)
            elif learned := self._router.ladders.learned:
                self._learn(learned[:-1])
            else:
                return

    def _review(self) -> None:
        """Add a rung or else promote a hot size.

        A rung is preferred, since it also serves batches and smaller sizes, and outlasts a restart.
        """
        held, ladders = self._compiler.cache._occupancy(), self._router.ladders
        free = held.maxsize - held.buckets  # no rung or hot size is worth evicting a warm bucket
        buckets, budget = self._compiled(), ladders.budget - len(self._compiled(is_tight=True))
        if best := self._learner.propose(ladders, buckets, budget, free):
            self._add_rung(best)
        elif min(free, self._places_left({})) > 0:
            hot = filter(self._may_promote, self._learner.hot(ladders, buckets))
            if route := next(hot, None):
                self._promote(route)
        self.keep_to_budget({})

    def _add_rung(self, proposal: Proposal) -> None:
        for route in proposal.routes:  # all compiled first, so that no call waits for the new rung
            self._compiler.compile(route)
            route.signature.capacities.keep(route.variant, route.bucket)
            route.signature.served[route.bucket.rungs].add(route.variant)
        self._learn([*self._router.ladders.learned, (proposal.name, proposal.rung)])

    def _may_promote(self, route: Route) -> bool:
        """Whether a size may get an executable with no padding.

        It may not if the padding is needed: for a `Padded` to grow into, to share an executable, or
        because the function sees it.
        """
        definition, variant, rungs = self._router.definition, route.variant, dict(route.rungs)
        if definition.returns == "padded" or definition.is_derived or not variant.trace:
            return False
        return not (variant.learned or variant.assumptions or route.bucket.capacities) and all(
            size == route.signature.divisible(name, size)
            if self._router.ladders.adapts(name)
            else size == rungs[name]
            for name, size in route.sizes.items()
        )

    def _promote(self, route: Route) -> None:
        """The program is the bucket's own trace, so the function's Python does not run again."""
        self._compiler.compile(route.tightened())
        self._learner.start_again(route)
        self._learn(self._router.ladders.learned)  # so that calls are routed afresh, and find it

    def _learn(self, rungs: Sequence[tuple[str, int]]) -> None:
        self._router.use_ladders(self._router.ladders.with_learned(rungs))

    def _places_left(self, sizes: Mapping[str, int]) -> int:
        ladders, in_use = self._router.ladders, [sizes, *(r.sizes for r in self._compiled())]
        taken = self._learner.bucket_count(ladders, in_use) + len(self._compiled(is_tight=True))
        return ladders.budget - taken

    def _compiled(self, is_tight: bool = False) -> list[Route]:
        every = map(self._compiler.compiled_routes, self._router.signatures)
        routes = (route for routes in every for route, _ in routes if not route.is_exact)
        return [route for route in routes if route.bucket.is_tight == is_tight]
