"""Bucketed calls on threads that a model starts, such as a pool's, get its warm-up and limits too.

Nothing says which model such a thread is working for, so that is told from the function it calls.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from shapebuckets.hosting import Inspector, Supervisor

from ..hosting.calls import PendingCall
from ..hosting.hosted import HostedModel
from .runner import Runner


class OwnThreads:
    """The supervisor of every thread that has no other."""

    def __init__(self, runners: Callable[[], Sequence[Runner]], allow_fallback: bool) -> None:
        self._runners = runners
        self._allow_fallback = allow_fallback
        self.warming: HostedModel | None = None

    def start(self) -> None:
        Supervisor.default = Supervisor(lambda *_: None, sys.maxsize, delegate=self._make)

    def stop(self) -> None:
        Supervisor.default = None

    def _make(self, *parts: Any) -> Any:
        call = PendingCall.of(*parts)
        with self._supervisor_for(call).watching():
            return call.make()

    def _supervisor_for(self, call: PendingCall) -> Supervisor:
        function, warming = Inspector(call.function).tally, self.warming
        callers = [each for each in self._runners() if function in each.model.functions]
        busy = [each for each in callers if each.is_busy]
        if warming and not busy:
            return warming.supervisor_of_own_threads()
        if callers:  # where it could be either of two, the larger limits refuse nothing wrongly
            caller = max(busy or callers, key=lambda each: sum(each.model.max_sizes.values()))
            return caller.model.supervisor_of_own_threads()
        return Supervisor(lambda *_: None, sys.maxsize, forbids_compiles=not self._allow_fallback)
