"""Whether a trace is still true, given that the Python state which it read may have changed.

`jit` traces at each new size, and so sees a changed global there. At a size that it knows, it does
not. We do the same, but check a snapshot of the state instead of tracing. A trace is *trusted*
while the snapshot shows no change.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._jax.source import standing_for
from ..._jax.watching import Watch
from ..._observe.warm_up import is_warming_up
from ..._program.state.reads import Reads, reflects
from ..._program.state.snapshot import Snapshot
from ..._program.state.walk import snapshot_of
from ..._program.symbolic.symbols import is_symbol
from ..._program.trace import FlatFunction
from ..._tables import remember
from ..methods import Instance, Variant

Sizes = Mapping[str, int]

_MOST_SIZES = 2**14

_is_watching = contextvars.ContextVar("whether to watch a trace with no symbols", default=False)


class Freshness:
    """For one signature: a snapshot of the state that its traces read, and the trusted traces."""

    def __init__(self, function: FlatFunction) -> None:
        self._function = function
        self._lock = threading.RLock()
        self._reads = Reads()
        self._snapshot: Snapshot | None = None
        self._trusted: weakref.WeakSet[Variant | Instance] = weakref.WeakSet()
        self._outdated: weakref.WeakSet[Variant | Instance] = weakref.WeakSet()
        """The traces that were trusted until the state was seen to change."""
        self._called: dict[tuple[int, ...], tuple[Variant, ...]] = {}
        """For the sizes of each call so far, the variants that have served them."""
        self._doubts = 0

    def followed(self) -> FlatFunction:
        """The function, wrapped to update the snapshot. Its own writes do not count as changes."""

        def run(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
            # Watching slows a trace, so watch only the traces that will serve later calls too.
            is_watched = _is_watching.get() or any(map(is_symbol, sizes.values()))
            if not (is_watched or self._trusted):
                return self._function(leaves, sizes)
            self._check_snapshot()
            watch = Watch(reflects) if is_watched else None
            try:
                with watch.running() if watch else contextlib.nullcontext():
                    return self._function(leaves, sizes)
            finally:
                self._retake_snapshot(watch)

        return standing_for(self._function, run)

    @contextlib.contextmanager
    def watching(self, is_wanted: bool) -> Iterator[None]:
        token = _is_watching.set(is_wanted)
        try:
            yield
        finally:
            _is_watching.reset(token)

    def trust(self, found: Variant | Instance) -> None:
        """Trust `found`, after a watched trace has made or confirmed it."""
        with self._lock:
            if self._snapshot and not (_traces_as_it_compiles(found) and found in self._outdated):
                self._trusted.add(found)

    def is_stale(self, found: Variant | Instance, sizes: Sizes) -> bool:
        """Whether a new trace is needed to show that `found` is right for these sizes."""
        variant = found.variant if isinstance(found, Instance) else found
        if self.has_served(variant, sizes):
            return False
        if found in self._trusted:
            self._check_snapshot()
        if _traces_as_it_compiles(found):  # retracing would compile, so require a known change
            return found in self._outdated
        if found in self._trusted:
            self._doubts = 0
        return found not in self._trusted

    def has_served(self, variant: Variant, sizes: Sizes) -> bool:
        return variant in self._called.get((*sizes.values(),), ())

    def note_call(self, variant: Variant, sizes: Sizes) -> None:
        before = self._called.get(key := (*sizes.values(),), ())
        # For `jit`, the sizes of a warm-up would still be new.
        if variant not in before and not is_warming_up():
            remember(self._called, key, (*before, variant), _MOST_SIZES)

    def first_variant(self, sizes: Sizes) -> Variant | None:
        """The variant that first served these sizes, if it is not trusted now.

        As under `jit`, sizes that have been seen keep their trace after the state changes.
        """
        variants = self._called.get((*sizes.values(),))
        return variants[0] if variants and variants[0] not in self._trusted else None

    def may_regain_trust(self) -> bool:
        """Whether to try to trust a stale variant again: yes on the 1st, 2nd, 4th... time in a row.

        Each try costs a second trace, which is wasted on state that changes at every call.
        """
        self._doubts += 1
        return self._doubts.bit_count() == 1

    def _check_snapshot(self) -> None:
        with self._lock:
            before = self._snapshot
            if before and not before.holds():
                self._snapshot = now = snapshot_of(self._function, self._reads)
                if not (now and now.equals(before)):
                    self._outdated |= self._trusted
                    self._trusted.clear()

    def _retake_snapshot(self, watch: Watch | None) -> None:
        with self._lock:
            before = self._snapshot
            has_written = before is not None and not before.holds()
            if before and has_written:
                self._reads.counters.update(before.changed_ints())
            if watch and not watch.is_complete:
                self._snapshot = None
            elif watch or has_written:
                if watch:
                    self._reads.add(watch)
                self._snapshot = snapshot_of(self._function, self._reads)
            if not self._snapshot:
                self._trusted.clear()


def _traces_as_it_compiles(found: Variant | Instance) -> bool:
    """Whether `found` runs the Python at each compile, as the exact and manual methods do."""
    return isinstance(found, Variant) and found.trace is None
