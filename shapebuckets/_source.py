"""Finds the line of the user's code that a message should point at."""

import linecache
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = str(Path(__file__).parent) + "/"
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def user_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """Describe the innermost of (file, line) pairs, preferring code that the user can edit."""
    outside = [(file, line or 0) for file, line in frames if not file.startswith(_PACKAGE)]
    editable = [frame for frame in outside if not frame[0].startswith((*_INSTALLED, "<frozen"))]
    for file, line in editable or [frame for frame in outside if "/jax/_src/" not in frame[0]]:
        code = linecache.getline(file, line).strip()
        return f"{file}:{line} (`{code}`)" if code else f"{file}:{line}"
    return ""
