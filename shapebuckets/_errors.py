"""What the library raises and warns."""

from dataclasses import dataclass


class SizeError(ValueError):
    """A call's sizes do not fit its spec or its ladder."""


class UnsupportedError(Exception):
    """Padding cannot be masked for this function, and `on_unsupported="raise"`."""


class CompileForbiddenError(RuntimeError):
    """A call needs a compile, and `on_miss="raise"`."""


class FallbackWarning(UserWarning):
    """A function runs at its exact shape, so it compiles once per size."""


class CacheWarning(UserWarning):
    """A function keeps compiling although it is bucketed."""


@dataclass(frozen=True)
class Fallback:
    """Why a function cannot share one executable between sizes."""

    reason: str
    """A primitive or idiom. It is a metric label, so it never holds a size."""
    detail: str
    """What happened, and the way out."""
    source: str = ""
    """The user's file, line and code, where they are known."""

    def __str__(self) -> str:
        where = f" at {self.source}" if self.source else ""
        return f"{self.reason}{where}: {self.detail}"


class CannotMask(Exception):
    """Carries a `Fallback` out of tracing or masking. It never reaches the user."""

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(str(fallback))
        self.fallback = fallback
