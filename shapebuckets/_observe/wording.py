"""Small helpers for the report's sentences."""

from collections.abc import Iterable

_MOST_SHOWN = 3


def some(items: Iterable[str], separator: str = ", ", most: int = _MOST_SHOWN) -> str:
    every = [*items]
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return separator.join(every[:most]) + more


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."
