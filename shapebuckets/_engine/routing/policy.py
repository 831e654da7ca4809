"""What a function's options allow, unless a supervisor overrules them."""

import contextvars
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..._errors import Fallback, UnsupportedError
from .. import processes
from .supervision import Supervisor, current_supervisor

OnMiss: TypeAlias = Literal["compile", "borrow", "raise"]
OnUnsupported: TypeAlias = Literal["exact", "raise"]

warming: contextvars.ContextVar[Mapping[str, int] | None]
warming = contextvars.ContextVar("the `max_sizes` of a warm-up that is making a call", default=None)


@dataclass(frozen=True)
class Policy:
    """Whether a call may compile, and whether it may fall back."""

    own_on_miss: OnMiss = "compile"
    own_on_unsupported: OnUnsupported = "exact"
    is_supervised: bool = True

    @property
    def supervisor(self) -> Supervisor | None:
        return current_supervisor() if self.is_supervised else None

    @property
    def on_miss(self) -> OnMiss:
        if supervisor := self.supervisor:
            return "raise" if supervisor.forbids_compiles else "compile"
        if self.own_on_miss == "borrow" and processes.are_several():
            return "compile"  # which buckets are warm depends on each process's timing
        return self.own_on_miss if warming.get() is None else "compile"

    @property
    def forbids_fallbacks(self) -> bool:
        supervisor = self.supervisor
        return self.own_on_unsupported == "raise" or bool(
            supervisor and supervisor.forbids_fallbacks
        )

    def check_may_fall_back(self, function: str, fallback: Fallback) -> None:
        if self.forbids_fallbacks:
            raise UnsupportedError(f"{function} cannot be bucketed: {fallback}")
