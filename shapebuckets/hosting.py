"""All that a host, such as the inference worker, needs of the library beyond its public names.

The worker is released with the library, and imports nothing else from inside it.
"""

from ._jax.source import raised_at
from ._observe.dashboard.board import Board, Document
from ._observe.dashboard.report import suggest
from ._observe.tally import Tally
from ._runtime.disk import write_atomically
from ._runtime.supervision import Supervisor
from ._sizes.spec import Axes, Spec
from ._tools.inspection import Inspector

__all__ = [
    "Axes",
    "Board",
    "Document",
    "Inspector",
    "Spec",
    "Supervisor",
    "Tally",
    "raised_at",
    "suggest",
    "write_atomically",
]
