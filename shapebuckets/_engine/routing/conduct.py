"""Whether a function's Python could be skipped, or run once more, without anyone noticing."""

import gc
from collections.abc import Callable, Container
from dataclasses import replace
from typing import TypeVar

from ..._errors import Fallback
from ..._jax.dispatching import hide_from_tracebacks
from ..._jax.watching import UnknownCode, Watch
from ..._observe import retracing
from ..._program.state.reads import Reads, asks_for_int, reflects_or_sets
from ..._program.state.snapshot import Snapshot
from ..._program.state.walk import snapshot_of

T = TypeVar("T")


class Conduct:
    """What the watched traces of one function have read and written.

    The first such trace shows which code runs. From the second, a snapshot taken before the trace
    shows whether that code changes anything. JAX's own functions need only one trace.
    """

    def __init__(self, roots: object) -> None:
        """`roots` holds the function and whatever static values it is given."""
        self._roots = roots
        self._reads = Reads(includes_writes=True)
        self._snapshot: Snapshot | None = None
        self.noticeable: Fallback | None = None
        """Set once a trace has printed, looked outside, changed something or told ints apart."""
        self.is_quiet = False
        """Whether the latest trace was shown to do none of that."""

    @property
    def is_only_jax(self) -> bool:
        return not self._reads.code

    def has_changed(self) -> bool:
        """Whether anything that the latest watched trace read or wrote has changed since."""
        before = self._snapshot
        if before is None or before.holds():
            return False
        now = snapshot_of(self._roots, self._reads)
        if is_equal := now is not None and now.equals(before):
            self._snapshot = now
        return not is_equal

    def forget_state(self) -> None:
        """Drop the snapshot, which keeps alive whatever the function has read."""
        self._snapshot = None

    def repeat(self, trace: Callable[[], T]) -> T | None:
        """`watch`, for a trace that JAX would not have made. None if it had to be stopped.

        An inner `jit` that JAX had cached during the watched traces may run now. Nothing is known
        of its Python, so it is stopped before its first line.
        """
        was_collecting = gc.isenabled()
        gc.disable()  # or a finalizer could be the code that is stopped
        try:
            return self.watch(trace, only=self._reads.code)
        except UnknownCode:
            return None
        finally:
            if was_collecting:
                gc.enable()

    def watch(self, trace: Callable[[], T], only: Container[int] | None = None) -> T:
        before = self._snapshot
        if not (self.is_only_jax or (before and before.holds())):
            before = snapshot_of(self._roots, self._reads)
        self.is_quiet, watch = False, Watch(reflects_or_sets, only)
        with watch.running():
            result = trace()
        if not watch.has_traced:  # JAX had the trace already
            return result
        is_known = all(id(code) in self._reads.code for code, names in watch.code if names)
        self._reads.add(watch)
        if before:
            self._reads.counters.update(before.forgive_counters())
        has_written = before is not None and not before.holds()
        self._snapshot = None if self.is_only_jax else snapshot_of(self._roots, self._reads)
        is_followed = self.is_only_jax or self._snapshot is not None
        signs = {
            replace(retracing.OUTPUT, source=watch.output_at): watch.has_output,
            replace(retracing.INPUT, source=watch.input_at): not watch.is_complete,
            retracing.WRITES: has_written,
            retracing.MUCH_STATE: not is_followed,
            retracing.TYPE_TEST: any(asks_for_int(code) for code, names in watch.code if names),
        }
        self.noticeable = self.noticeable or next(filter(signs.get, signs), None)
        self.is_quiet = is_known and not self.noticeable
        return result


hide_from_tracebacks(__file__)
