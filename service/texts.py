"""The demo's input."""

from pathlib import Path
from pydoc_data.topics import topics

from .errors import UserError


def python_manual() -> list[str]:
    """The paragraphs of the help topics that ship with Python."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return list(dict.fromkeys(filter(None, paragraphs)))


def read_lines(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{file}, line {line}, is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    texts = [line.strip() for line in lines if line.strip()]
    if not texts:
        raise UserError(f"{file} has no text; put one text on each line")
    return texts
