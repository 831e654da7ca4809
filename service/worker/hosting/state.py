"""What a model may change after its warm-up, such as its weights, and what a change leads to."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import shapebuckets as sb
from shapebuckets.hosting import Commitments, Inspector, StateChangedError, Supervisor, Tally

from .calls import PendingCall, Sharing


class OwnState:
    """Serves weights that have moved, and finds whose fault it is when a call needs a compile."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._commitments = Commitments()
        self._evictions: dict[Tally, int] = {}
        """For each warm function, how many of its executables had been evicted by then."""

    def note(self, call: PendingCall) -> None:
        """A call of the warm-up."""
        for at, value in call.values.items():
            self._commitments.note((Inspector(call.function).tally, at), value)

    def finish(self, functions: Collection[Tally]) -> None:
        self._evictions = {tally: tally.evictions for tally in functions}

    def delegate(
        self, limits: Supervisor, make: Callable[[PendingCall], Any], has_parameters: bool
    ) -> Callable[..., Any]:
        """For a `Supervisor`. It has `make` make each call, within `limits`."""

        def delegate(*parts: Any) -> Any:
            call = PendingCall.of(*parts)
            tally = Inspector(call.function).tally
            is_warm = tally in self._evictions
            # A framework's decorator writes to the objects that it is given, so they must stay.
            if is_warm and limits.forbids_compiles and type(call.function) is sb.Bucketed:
                call = self._as_in_the_warm_up(call, tally)
            try:
                with limits.watching():
                    return make(call)
            except sb.CompileForbiddenError as error:
                if is_warm and self._is_to_blame(call, has_parameters):
                    raise StateChangedError(str(error)) from error
                raise

        return delegate

    def _as_in_the_warm_up(self, call: PendingCall, tally: Tally) -> PendingCall:
        restore = self._commitments.as_in_the_warm_up
        return replace(call, values={at: restore((tally, at), x) for at, x in call.values.items()})

    def _is_to_blame(self, call: PendingCall, has_parameters: bool) -> bool:
        inspector, weights = Inspector(call.function), self._sharing.weights(call)
        if inspector.tally.evictions > self._evictions[inspector.tally]:
            return True
        return not inspector.could_come_from_a_request(*call.arguments, weights, has_parameters)
