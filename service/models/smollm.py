"""SmolLM2-135M-Instruct, the built-in chat model: a small Llama."""

from . import generation
from .hub import Checkpoint

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
MAX_POSITIONS = 8192


class Generator(generation.Generator):
    def __init__(self, max_positions: int = MAX_POSITIONS, *, fast_matmul: bool = False) -> None:
        super().__init__(
            Checkpoint(REPOSITORY, REVISION), "smollm", max_positions, fast_matmul=fast_matmul
        )
