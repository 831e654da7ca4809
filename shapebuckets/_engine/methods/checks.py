"""Compares a symbolic trace with a concrete one, unless an earlier process has compared those two.

Both traces are always made afresh. Only running the function's Python shows what it does now, and
`type(n) is int and n > LIMIT` shows a new `LIMIT` in no trace but a concrete one past it.
"""

from collections.abc import Mapping
from typing import Protocol

from ... import _jax
from ..._masking.spelling import Speller, Unspellable
from ..._program.comparison.numbering import first_difference, shared_constants
from ..._program.trace import Trace


class Record(Protocol):
    """Statements that were found to be true."""

    def __contains__(self, statement: str) -> bool: ...
    def add(self, statement: str) -> None: ...


_record: Record | None = None


def keep_in(record: Record) -> None:
    global _record
    _record = record


def difference(concrete: Trace, symbolic: Trace, sizes: Mapping[str, int]) -> str | None:
    """As `first_difference`, which takes ten times as long as spelling the traces does."""
    record = _record
    if record is None or (statement := _agreement(concrete, symbolic, sizes)) is None:
        return first_difference(concrete, symbolic, sizes)
    if statement in record:
        return None
    if (source := first_difference(concrete, symbolic, sizes)) is None:
        record.add(statement)
    return source


def _agreement(concrete: Trace, symbolic: Trace, sizes: Mapping[str, int]) -> str | None:
    """All that the comparison depends on, if text can show that."""
    if concrete.out_tree != symbolic.out_tree or concrete.data_sizes or symbolic.data_sizes:
        return None
    # The comparison does not read a device array that both close over, so any other would do.
    shared = shared_constants(concrete, symbolic)
    speller = Speller([key for key, each in shared.items() if type(each) is _jax.ArrayImpl])
    try:
        return speller((concrete.jaxpr, symbolic.jaxpr, dict(sizes)))
    except Unspellable:
        return None
