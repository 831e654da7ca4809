"""Compares a symbolic trace with a concrete one, unless an earlier process has compared those two.

Only the comparison is saved: both traces are always made afresh, since only running the function's
Python shows what it does now. For example, if `LIMIT` changes in `type(n) is int and n > LIMIT`,
only a concrete trace at a size past `LIMIT` shows the change.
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


def use_record(record: Record) -> None:
    global _record
    _record = record


def difference(concrete: Trace, symbolic: Trace, sizes: Mapping[str, int]) -> str | None:
    """`first_difference`, skipped if the record has these traces. Writing them as text is cheap.

    The comparison takes ten times as long as making that text.
    """
    record = _record
    if record is None or (statement := _agreement(concrete, symbolic, sizes)) is None:
        return first_difference(concrete, symbolic, sizes)
    if statement in record:
        return None
    if (source := first_difference(concrete, symbolic, sizes)) is None:
        record.add(statement)
    return source


def _agreement(concrete: Trace, symbolic: Trace, sizes: Mapping[str, int]) -> str | None:
    """Text that holds all that the comparison depends on, or None if text cannot hold it."""
    if concrete.out_tree != symbolic.out_tree or concrete.data_sizes or symbolic.data_sizes:
        return None
    # The comparison never reads a device array that both traces close over, so the text leaves out
    # its contents.
    shared = shared_constants(concrete, symbolic)
    speller = Speller([key for key, each in shared.items() if type(each) is _jax.ArrayImpl])
    try:
        return speller((concrete.jaxpr, symbolic.jaxpr, dict(sizes)))
    except Unspellable:
        return None
