"""Small helpers for the report's sentences."""

from collections.abc import Iterable

from .._errors import NOTHING_TO_DO

_MOST_SHOWN = 3


def some(items: Iterable[str], separator: str = ", ", most: int = _MOST_SHOWN) -> str:
    every = [*items]
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return separator.join(every[:most]) + more


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def names_an_action(fix: str) -> bool:
    return bool(fix) and not fix.startswith(NOTHING_TO_DO)


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."
