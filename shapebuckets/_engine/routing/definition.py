"""What a decorator was given."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from ..._errors import Fallback
from ..._jax.source import BELOW, definition_of, owner_of, standing_for
from ..._observe import ledger
from ..._observe.advice import Advisor
from ..._observe.events import Event, record
from ..._observe.tally import Tally
from ..._program.trace import FlatFunction
from ..._sizes.ladders import Ladders
from ..arguments.call import Call, Parameters
from ..arguments.layout import Dims
from ..methods import Method
from .policy import Policy

Returns: TypeAlias = Literal["jax", "numpy", "padded"]


@dataclass(frozen=True, eq=False)
class Definition:
    """A function with its options, and where its counts and its warnings go."""

    function: Callable[..., Any]
    name: str
    parameters: Parameters
    dims: Dims
    ladders: Ladders
    methods: Sequence[Method]
    returns: Returns
    policy: Policy
    tally: Tally
    advisor: Advisor
    compiler_options: Mapping[str, Any] | None = None
    state_in: Callable[[Any], Collection[int]] = lambda _tree: ()
    """As in `Convention`."""
    eagerly: Callable[[], AbstractContextManager[None]] = nullcontext
    """The context to enter around a call that runs operation by operation."""
    is_derived: bool = False
    """Whether it is a transformation of the user's function, such as `grad`, sharing its counts."""

    def __post_init__(self) -> None:
        if not self.is_derived:
            ledger.note_definition(self.tally, definition_of(self.function))

    def flat_function(self, call: Call) -> FlatFunction:
        function = call.flat_function(self.function, self.advisor.note_lost_update)
        event = Event("trace", self.tally)

        def counted(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
            record(event)
            return function(leaves, sizes)

        return function if self.is_derived else standing_for(function, counted)

    def with_line(self, fallback: Fallback) -> Fallback:
        """Give a fallback that has no source line the line of the function's definition."""
        file, line, _ = definition_of(self.function)
        if fallback.source or not file or owner_of(file) == BELOW:
            return fallback
        return replace(fallback, source=f"{file}:{line}")

    def accept(self, fallback: Fallback) -> None:
        """Warn that the function falls back, or raise if it must not."""
        self.policy.check_may_fall_back(self.tally.name, fallback)
        self.advisor.fell_back(fallback)
