"""all-MiniLM-L6-v2, the built-in embedder: a six-layer BERT that gives 384 numbers a text."""

from . import encoders
from .bert import encode, heads, hidden_states
from .hub import Checkpoint
from .layers import linear

__all__ = ["Embedder", "encode", "heads", "hidden_states", "linear"]

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
WIDTH = 384
MAX_TOKENS = 256  # the limit that the model's authors give, though it has 512 positions


class Embedder(encoders.Embedder):
    def __init__(
        self, buckets: encoders.Ladder | None = None, *, fast_matmul: bool = False
    ) -> None:
        super().__init__(
            Checkpoint(REPOSITORY, REVISION), "minilm", buckets, fast_matmul=fast_matmul
        )
