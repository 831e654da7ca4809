"""`sb.compile_report()`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import diagnosis, ledger
from .diagnosis import plural, some
from .sightings import Kind, Sighting

_MOST_PRINTED = 30
_LONGEST_CODE = 100


@dataclass(frozen=True)
class CompileRow:
    """The compiles that one line caused of one function, or of all its eager operations.

    - `file`, `line`, `code`: the innermost line outside Python and installed packages.
    - `function`: the compiled function if it is the user's, or else the line's.
    - `kind`: "jit", "pmap", "eager" or "bucketed".
    - `operations`, `library`: JAX's names for what it compiled, and the installed package in which
      that is written, if any.
    - `count`, `from_disk`: the compiles, and how many of them were loaded from the disk cache.
    - `seconds`: to trace, lower and compile; for a bucketed function, to mask, lower and compile.
    - `changed`, `fix`: what differed between calls, and what to do. They may be empty if nothing
      compiled twice.
    """

    function: str
    file: str
    line: int
    code: str
    kind: Kind
    library: str
    operations: tuple[str, ...]
    count: int
    from_disk: int
    seconds: float
    changed: str
    fix: str


@dataclass(frozen=True, repr=False)
class CompileReport:
    """A snapshot of the process's compiles. `print` it for a table."""

    rows: tuple[CompileRow, ...]
    """The costliest comes first."""
    count: int
    """Both `count` and `seconds` include the compiles of rows that were dropped to bound memory."""
    seconds: float

    def __iter__(self) -> Iterator[CompileRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __repr__(self) -> str:
        lines = [f"{plural(self.count, 'compile')} took {self.seconds:.2f} s"]
        shown = self.rows[:_MOST_PRINTED]
        lines += ["seconds  compiles  where"] if shown else []
        for row in shown:
            first, *rest = _described(row)
            lines.append(f"{row.seconds:7.2f}  {row.count:8}  {first}")
            lines += [" " * 21 + line for line in rest]
        if count := self.count - sum(row.count for row in shown):
            seconds = self.seconds - sum(row.seconds for row in shown)
            lines.append(f"{seconds:7.2f}  {count:8}  elsewhere")
        return "\n".join(lines)


def compile_report() -> CompileReport:
    """Every compile since shapebuckets was imported, whether of a bucketed function or not.

    Each row has the user's line, what changed between its calls, and what to do:

        >>> print(sb.compile_report())
        31 compiles took 2.10 s
        seconds  compiles  where
           2.10        31  train.py:40: jit step
                             loss = step(weights, x)
                             changed: x: axis 0 took 31 lengths, from 12 to 480
                             fix: replace the `jit` of step (line 12) with `sb.bucketed()`
    """
    with ledger.reading() as (entries, _):
        rows = sorted(map(row_of, entries), key=lambda row: -row.seconds)
        return CompileReport(
            tuple(rows),
            ledger.dropped.count + sum(row.count for row in rows),
            ledger.dropped.seconds + sum(row.seconds for row in rows),
        )


def row_of(entry: ledger.Entry) -> CompileRow:
    return _row(entry, *diagnosis.over_time(entry))


def describe(sighting: Sighting) -> str:
    """A compile that is about to happen, in the words of its row."""
    entry, news = ledger.foresee(sighting)
    row = _row(entry, *diagnosis.this_time(entry, sighting.operation, news), sighting.operation)
    return "\n  ".join(_described(row))


def _row(entry: ledger.Entry, changed: str, fix: str, *coming: str) -> CompileRow:
    kind, place, _, _ = entry.origin
    return CompileRow(
        function=entry.function,
        file=place.file,
        line=place.line,
        code=entry.code,
        kind=kind,
        library=entry.library,
        operations=(*dict.fromkeys(operation for operation, _ in entry.histories), *coming),
        count=entry.compiles,
        from_disk=entry.from_disk,
        seconds=entry.seconds,
        changed=changed,
        fix=fix,
    )


def what_compiled(row: CompileRow) -> str:
    what = f"{row.kind} {some(row.operations)}" + f", inside {row.library}" * bool(row.library)
    return what + f" ({row.from_disk} from disk)" * bool(row.from_disk)


def file_and_line(file: str, line: int) -> str:
    return f"{shortened(file)}:{line}" if file else "no line of yours"


def _described(row: CompileRow) -> list[str]:
    where = file_and_line(row.file, row.line)
    where += f" in {row.function}" * (row.function not in ("", "<module>", *row.operations))
    lines = [
        f"{where}: {what_compiled(row)}",
        row.code[:_LONGEST_CODE] + "..." * (len(row.code) > _LONGEST_CODE),
        row.changed and f"changed: {row.changed}",
        row.fix and f"fix: {shortened(row.fix)}",
    ]
    return [printable(line) for line in lines if line]


def shortened(text: str) -> str:
    """With each path that is in the working directory made relative to it."""
    try:
        here = re.escape(os.getcwd() + os.sep)  # noqa: PTH109
    except FileNotFoundError:  # the working directory has been deleted
        return text
    return re.sub(rf"(?<![^\s(]){here}", "", text)


def printable(text: str) -> str:
    """A name or a static value must not break a line, or send a command to the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
