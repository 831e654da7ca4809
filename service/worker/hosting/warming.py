"""Warms the bucketed functions that a model's example reaches."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import shapebuckets as sb
from shapebuckets.hosting import Inspector, Supervisor, Tally

from ...errors import UserError
from . import mistakes
from .calls import PendingCall


class Warmer:
    """Warms each kind of call once, and notes what the calls show of the model."""

    def __init__(
        self,
        max_sizes: Mapping[str, int],
        max_batch: int,
        on_function: Callable[[Inspector], None],
        progress: Callable[[int, int], None],
    ) -> None:
        self._max_sizes = max_sizes
        self._max_batch = max_batch
        self._on_function = on_function
        self._progress = progress
        self._warmed: set[Hashable] = set()
        self.allows_fallbacks = False
        self.dimensions: set[str] = set()
        self.cache_bytes: dict[Tally, int] = {}
        """For each function that was reached, the most that one request's caches can take."""

    def allow_fallbacks(self) -> None:
        self.allows_fallbacks = True
        self.start_again()

    def start_again(self) -> None:
        self._warmed.clear()

    def supervisor(self, before_call: Callable[[PendingCall], None]) -> Supervisor:
        """For the example. It shows a call before making it, which may donate its arguments."""
        direct = Supervisor(
            lambda *_: None, self._max_batch, forbids_fallbacks=not self.allows_fallbacks
        )

        def delegate(*parts: Any) -> Any:
            with direct.watching():
                before_call(call := PendingCall.of(*parts))
                return call.make()

        return replace(direct, delegate=delegate)

    def watch(
        self, example: Callable[[], object], before_call: Callable[[PendingCall], None]
    ) -> None:
        with self.supervisor(before_call).watching():
            example()

    def warm(self, call: PendingCall) -> None:
        inspector, (args, kwargs) = inspector_of(call.function), call.arguments
        sizes = next(inspector.sizes(args, kwargs), None)
        if sizes is None:
            return
        if (kind := (inspector.kind(args, kwargs), call.mapped, call.max_batch)) in self._warmed:
            return
        self._warmed.add(kind)
        tally = inspector.tally
        mistakes.require_max_sizes(tally.name, sizes, self._max_sizes)
        self.dimensions.update(sizes)
        self._on_function(inspector)
        limits = {name: size for name, size in self._max_sizes.items() if name in sizes}
        options = {"max_batch": call.max_batch or 1, "progress": self._progress}
        with sb.paused():  # what a warm-up does with JAX is not the model's doing
            call.function.warmup(*args, **kwargs, max_sizes=limits, **options)  # type: ignore[arg-type]
        needed = inspector.cache_bytes(args, kwargs, limits)
        self.cache_bytes[tally] = max(needed, self.cache_bytes.get(tally, 0))


def inspector_of(function: Any) -> Inspector:
    inspector = Inspector(function)
    if inspector.infers_its_spec:
        raise UserError(
            f"{inspector.tally.name} infers its spec, so a request could change it; "
            "give it dims, or {} if nothing varies"
        )
    return inspector
