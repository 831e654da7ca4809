"""The worker's limits and options."""

from dataclasses import dataclass
from pathlib import Path

TOKEN_VARIABLE = "SHAPEBUCKETS_TOKEN"


@dataclass(frozen=True)
class Settings:
    max_batch: int = 16
    max_wait_ms: float = 2.0
    max_queue: int = 256
    max_queue_bytes: int = 256 * 2**20
    max_queue_seconds: float = 30.0
    max_body_bytes: int = 16 * 2**20
    max_elements: int = 2**22
    max_nesting: int = 16
    strict_json: bool = False
    allow_fallback: bool = False
    cache_dir: Path | None = None
