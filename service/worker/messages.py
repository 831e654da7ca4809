"""What the parent process and a release's process say to each other, in the order of a reload.

parent -> old   Report            old -> parent   Legacy
parent -> new   Launch            new -> parent   Warm, or the error that stopped it
parent -> old   Retire            old -> parent   Retired
parent -> new   Reloads, Serve
                                  old -> parent   Legacy, once its last request is answered
parent -> new   LateSizes
"""

from collections import Counter
from dataclasses import dataclass, field

from .hosting.loading import Selection
from .settings import Settings

Sizes = Counter[tuple[str, str, int]]
"""Calls, by function, dimension and size."""


@dataclass(frozen=True)
class Observed:
    """What the traffic has shown so far."""

    sizes: Sizes = field(default_factory=Counter)
    rungs: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """The learned ones, by function and dimension."""


@dataclass(frozen=True)
class Legacy:
    """All that passes from one release to the next."""

    observed: Observed
    platform: str


@dataclass(frozen=True)
class Launch:
    """Load these models and warm them."""

    selection: Selection
    settings: Settings
    host: str
    descriptors: tuple[int, ...]
    """Of the listening socket, and of the two ends that open connections are passed through."""
    is_first: bool = True
    """The first release answers probes while it loads. A later one waits for `Serve`."""
    legacy: Legacy | None = None


@dataclass(frozen=True)
class Warm:
    summary: str


@dataclass(frozen=True)
class Reloads:
    """The totals since the parent started."""

    done: int = 0
    failed: int = 0


@dataclass(frozen=True)
class LateSizes:
    """Those that an earlier release saw after it had reported."""

    sizes: Sizes


class Report:
    """Save the observed sizes, and answer with a `Legacy`."""


class Serve:
    """Start to accept connections."""


class Retire:
    """Accept no more, pass each connection on when it is idle, and exit after the last."""


class Retired:
    """It has stopped accepting connections."""


class Stop:
    """Finish the accepted requests within `--max-drain-seconds`, and exit."""
