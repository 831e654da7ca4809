"""The worker's limits and options."""

import enum
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UserError

TOKEN_VARIABLE = "SHAPEBUCKETS_TOKEN"
MAX_CONTEXT = 512


class LogFormat(enum.Enum):
    TEXT = "text"
    JSON = "json"


def read_token() -> str:
    """Empty for no token. A blank one is more likely a secret that failed to arrive."""
    given = os.environ.get(TOKEN_VARIABLE, "")
    if given and len(given.strip().splitlines()) != 1:
        problem = "has several lines" if given.strip() else "is only white space"
        raise UserError(
            f"{TOKEN_VARIABLE} {problem}; set it to a token, or leave it empty for none"
        )
    return given.strip()


@dataclass(frozen=True)
class Settings:
    """Each field but the token is a flag of `shapebuckets serve`, which describes it."""

    max_batch: int = 16
    max_wait_ms: float = 2.0
    max_queue: int = 256
    max_queue_bytes: int = 256 * 2**20
    max_queue_seconds: float = 30.0
    max_run_seconds: float = 120.0
    max_cache_bytes: int = 2**31
    max_drain_seconds: float = 30.0
    max_connections: int = 900
    max_header_bytes: int = 2**16
    max_header_seconds: float = 10.0
    max_body_bytes: int = 16 * 2**20
    max_elements: int = 2**22
    max_nesting: int = 16
    access_log: bool = False
    log_format: LogFormat = LogFormat.TEXT
    allow_fallback: bool = False
    fast_matmul: bool = False
    cache_dir: Path | None = None
    token: str = field(default_factory=read_token, repr=False)

    @property
    def seconds_to_stop(self) -> float:
        """To drain, and then to save the observed sizes."""
        return self.max_drain_seconds + 15
