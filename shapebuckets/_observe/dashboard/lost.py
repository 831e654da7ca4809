"""The page's *time lost*: the compile report's, less what a warm-up spent on purpose."""

from collections.abc import Iterable
from dataclasses import replace

from .. import ledger
from ..ledger import Entry
from ..losses import Losses


def lost_by(entry: Entry) -> Losses:
    losses = entry.losses
    if entry.lost_seconds >= entry.seconds:
        return losses
    share = entry.lost_seconds / entry.seconds
    # The ledger does not say which traces were a warm-up's. Most come just before a compile.
    traced = 1 if entry.why_traced else share
    return replace(
        losses,
        compile_seconds=losses.compile_seconds * share,
        load_seconds=losses.load_seconds * share,
        trace_seconds=losses.trace_seconds * traced,
    )


def lost_in_all(entries: Iterable[Entry]) -> Losses:
    return Losses.total([ledger.dropped, *map(lost_by, entries)])


def spent_in_all() -> Losses:
    """With the warm-ups."""
    with ledger.reading() as (entries, _):
        return ledger.total(entries)
