"""What the library raises and warns."""

import re
from dataclasses import KW_ONLY, dataclass

INSIDE_LIBRARY = ", inside the library {} at "
"""In a `source`, what stands between the user's line and the library's."""
NOTHING_TO_DO = "none is needed"
"""How a fix begins when there is no action to take."""


class SizeError(ValueError):
    """A call's sizes do not fit its spec or its ladder."""


class UnsupportedError(Exception):
    """Padding cannot be masked for this function, and `on_unsupported="raise"`."""


class CompileForbiddenError(RuntimeError):
    """A call needs a compile, and `on_miss="raise"` or it is inside `no_compiles()`."""


class StateChangedError(CompileForbiddenError):
    """The call needs a compile because of state that the function reads, and not its arguments."""


class StrayCompileError(CompileForbiddenError):
    """In a server, plain JAX needs a compile at a line that the warm-up never reached."""


class FallbackWarning(UserWarning):
    """A function runs at its exact shape, so it compiles once per size."""


class CacheWarning(UserWarning):
    """A function keeps compiling although it is bucketed."""


class LostUpdateWarning(UserWarning):
    """A function changes an argument in place, and the caller will not see the change."""


class PaddingWarning(UserWarning):
    """Padding makes a large call many times larger."""


@dataclass(frozen=True)
class Fallback:
    """Why a function cannot share one executable between sizes."""

    reason: str
    """A primitive or idiom. It is a metric label, so it never holds a size."""
    detail: str
    """What happened, and the way out."""
    source: str = ""
    """The user's file, line and code; then the library's, if the cause is in one."""
    _: KW_ONLY
    needs_action: bool = True
    """If not, `detail` names no way out, and says why none is needed."""
    way_out_is_numpy: bool = False
    """If so, an eager line that takes the way out leaves JAX, and has nothing left to compile."""

    @property
    def library(self) -> str:
        """The installed package in which the cause lies, if it is not in the user's own code."""
        found = re.search(INSIDE_LIBRARY.format(r"(\S+)"), self.source)
        return found[1] if found else ""

    @property
    def fix(self) -> str:
        return self.detail if self.needs_action else f"{NOTHING_TO_DO}: {self.detail}"

    def __str__(self) -> str:
        where = f" at {self.source}" if self.source else ""
        if not self.needs_action:
            return f"{self.reason}{where}: {self.detail}, so there is nothing to fix"
        if not self.library:
            return f"{self.reason}{where}: {self.detail}"
        return (
            f"{self.reason}{where}: give {self.library} arrays of a fixed size there, or move that "
            "call out of the bucketed function so that the rest is bucketed; if it takes a mask or "
            f"weights, pad for it with `sb.pad_to_bucket`. For its maintainers: {self.detail}"
        )


OUT_OF_MEMORY = Fallback(
    "out of memory",
    "the padded arrays do not fit in memory; give finer `buckets`, such as "
    "`sb.PowersOfTwo(min=1, steps=4)`, or more steps",
)
EMPTY_ARRAY = Fallback(
    "empty array",
    "JAX has another program for an array with no elements; skip the call when one is empty",
)


class CannotMask(Exception):
    """Carries a `Fallback` out of tracing or masking. It never reaches the user."""

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(str(fallback))
        self.fallback = fallback
