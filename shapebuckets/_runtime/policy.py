"""What a function's options allow, unless a supervisor overrules them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from .._errors import CompileForbiddenError, Fallback, UnsupportedError
from .supervision import Supervisor, current_supervisor

OnMiss: TypeAlias = Literal["compile", "borrow", "raise"]
OnUnsupported: TypeAlias = Literal["exact", "raise"]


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
        return self.own_on_miss

    @property
    def forbids_fallbacks(self) -> bool:
        supervisor = self.supervisor
        return self.own_on_unsupported == "raise" or bool(
            supervisor and supervisor.forbids_fallbacks
        )

    def allow_compile(self, function: str, sizes: Mapping[str, int]) -> None:
        if self.on_miss == "raise":
            raise CompileForbiddenError(
                f"{function} has no executable for the sizes {dict(sizes)}, and on_miss is "
                '"raise"; call .warmup() with larger max_sizes, and with the same dtypes, fixed '
                "axes and static arguments as this call"
            )

    def allow_fallback(self, function: str, fallback: Fallback) -> None:
        if self.forbids_fallbacks:
            raise UnsupportedError(f"{function} cannot be bucketed: {fallback}")
