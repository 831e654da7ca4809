"""`sb.compile_report()`."""

import html
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import diagnosis, ledger
from .losses import Losses
from .sightings import Kind, Sighting
from .wording import cut, names_an_action, plural, some

_MOST_PRINTED = 30
_LONGEST_CODE = 100
# A row that compiled nothing is printed only if its seconds would not round to zero.
VISIBLE_SECONDS = 0.005
_COLUMNS = {
    "seconds": "seconds",
    "compiles": "compile_seconds",
    "loads": "load_seconds",
    "traces": "trace_seconds",
    "padding": "padding_seconds",
    "transfers": "transfer_seconds",
}
_ESTIMATED = ("padding", "transfers")
_ESTIMATES = "~ marks an estimate from the arrays' shapes."
_NO_FIX = "A row with no fix lost little, or did its work only once, so there is nothing to do."


@dataclass(frozen=True, kw_only=True, repr=False)
class _Costs:
    count: int
    from_disk: int
    traces: int
    seconds: float
    compile_seconds: float
    load_seconds: float
    trace_seconds: float
    padding_seconds: float
    transfer_seconds: float


@dataclass(frozen=True, kw_only=True)
class CompileRow(_Costs):
    """The time that one line lost in one function, or in all its eager operations.

    - `file`, `line`, `code`: the innermost line outside Python and installed packages.
    - `function`: the compiled function if it is the user's, or else the line's.
    - `kind`: "jit", "pmap", "eager" or "bucketed".
    - `operations`, `library`: JAX's names for what it ran, the most compiled first, and the
      installed package in which that is written, if any.
    - `count`, `from_disk`: the executables that it needed, and how many of them were loaded from
      the disk cache. The rest were compiled.
    - `traces`: how often it was traced.
    - `seconds`: all the time lost, which is the sum of the next five.
    - `compile_seconds`, `load_seconds`: to mask and lower, and then to compile or to load.
    - `trace_seconds`: to trace, and to match the traces with programs that are compiled.
    - `padding_seconds`: an estimate of the time spent computing on padding and masks.
    - `transfer_seconds`: an estimate of the time spent copying arrays into and out of buckets.
    - `changed`: what differed between compiles.
    - `traced`: why it is traced at each size, though it needs no compile there.
    - `fix`: what to do. It is empty if the row lost little, or did its work only once.
    - `needs_action`: whether `fix` names an action, and does not say that none is needed.
    """

    function: str
    file: str
    line: int
    code: str
    kind: Kind
    library: str
    operations: tuple[str, ...]
    changed: str
    traced: str
    fix: str

    @property
    def needs_action(self) -> bool:
        return names_an_action(self.fix)


@dataclass(frozen=True, kw_only=True, repr=False)
class CompileReport(_Costs):
    """A snapshot of the time that the process has lost. `print` it, or show it in a notebook.

    It has the counts and the seconds that a row has. They include the rows that were dropped to
    bound memory.
    """

    rows: tuple[CompileRow, ...]
    """The costliest comes first."""

    def __iter__(self) -> Iterator[CompileRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __repr__(self) -> str:
        headings, rows, notes = _table(self)
        lines = ["  ".join(f"{each:>7}" for each in headings) + "  where"] if rows else []
        for figures, (first, *rest) in rows:
            cells = (x.rjust(max(len(of), 7)) for x, of in zip(figures, headings, strict=True))
            lines += ["  ".join([*cells, first]), *(" " * 9 + line for line in rest)]
        return "\n".join([_headline(self), *lines, *notes])

    def _repr_html_(self) -> str:
        headings, rows, notes = _table(self)
        left, top = 'style="text-align: left"', 'style="vertical-align: top"'
        head = "".join(f"<th>{each}</th>" for each in headings)
        lines = [f"<tr>{head}<th {left}>where</th></tr>"]
        for figures, texts in rows:
            first, *rest = map(html.escape, texts)
            cells = "".join(f"<td {top}>{each}</td>" for each in figures)
            text = "<br>".join([f"<b>{first}</b>", *rest])
            lines.append(f"<tr>{cells}<td {left}>{text}</td></tr>")
        table = f"<table>{''.join(lines)}</table>" if rows else ""
        # Without these classes, Jupyter would typeset the text between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{_headline(self)}</p>{table}'
            f"<p>{html.escape(' '.join(notes))}</p></div>"
        )


def compile_report() -> CompileReport:
    """The time that each line has lost to compiles, traces, padding and transfers.

    It covers the whole process since shapebuckets was imported, bucketed or not. Each row has the
    user's line, what changed between its calls, and what to do:

        >>> print(sb.compile_report())
        31 compiles took 1.90 s, and 31 traces 0.20 s
        seconds  compiles   traces  padding  transfers  where
           2.10      1.90     0.20        -          -  train.py:40: jit step (31 compiles)
                 loss = step(weights, x)
                 changed: x: axis 0 took 31 lengths, from 12 to 480
                 fix: replace the `jit` of step (line 12) with `sb.bucketed()`
    """
    with ledger.reading() as (entries, _):
        rows = sorted(map(row_of, entries), key=lambda row: -row.seconds)
        total = ledger.total(entries)
    return CompileReport(rows=tuple(rows), **_costs(total))


def row_of(entry: ledger.Entry) -> CompileRow:
    return _row(entry, diagnosis.over_time(entry))


def describe(sighting: Sighting) -> str:
    """A compile that is about to happen, in the words of its row."""
    entry, course, news = ledger.foresee(sighting)
    return "\n  ".join(_described(_row(entry, diagnosis.this_time(entry, course, sighting, news))))


def _row(entry: ledger.Entry, found: diagnosis.Diagnosis) -> CompileRow:
    kind, place, _, _ = entry.origin
    return CompileRow(
        function=entry.function,
        file=place.file,
        line=place.line,
        code=entry.code,
        kind=kind,
        library=entry.library,
        operations=tuple(name for name, _ in entry.operations.most_common()),
        **found._asdict(),
        **_costs(entry.losses),
    )


def _costs(losses: Losses) -> dict[str, Any]:
    seconds = {name: getattr(losses, name) for name in _COLUMNS.values()}
    count = losses.compiles + losses.loads
    return {"count": count, "from_disk": losses.loads, "traces": losses.traces, **seconds}


def _headline(report: CompileReport) -> str:
    compiles = report.count - report.from_disk
    parts = [
        (plural(compiles, "compile"), "", report.compile_seconds, compiles),
        (
            f"{plural(report.from_disk, 'load')} from disk",
            "",
            report.load_seconds,
            report.from_disk,
        ),
        (plural(report.traces, "trace"), "", report.trace_seconds, report.traces),
        ("padding", "about ", report.padding_seconds, report.padding_seconds >= VISIBLE_SECONDS),
        (
            "transfers",
            "about ",
            report.transfer_seconds,
            report.transfer_seconds >= VISIBLE_SECONDS,
        ),
    ]
    shown = [(what, f"{about}{seconds:.2f} s") for what, about, seconds, is_any in parts if is_any]
    texts = [f"{what} took {time}" for what, time in shown[:1]] + [*map(" ".join, shown[1:])]
    if len(texts) > 1:
        texts[-1] = f"and {texts[-1]}"
    return "; ".join(filter(None, ["nothing compiled" * (not compiles), ", ".join(texts)]))


def _table(report: CompileReport) -> tuple[list[str], list[tuple[list[str], list[str]]], list[str]]:
    """The headings of the figures, the figures and the lines of each row, and the footnotes."""
    headings = [each for each in _COLUMNS if each != "loads" or report.from_disk]
    shown = [row for row in report.rows if row.count or row.seconds >= VISIBLE_SECONDS]
    shown = shown[:_MOST_PRINTED]
    rows = [(vars(row), _described(row, _counts(vars(row)))) for row in shown]
    rest = {
        name: getattr(report, name) - sum(getattr(row, name) for row in shown)
        for name in _costs(Losses())
    }
    if rest["count"] or rest["seconds"] >= VISIBLE_SECONDS:
        rows.append((rest, [f"elsewhere{_counts(rest)}"]))
    table = [([_figure(each, costs) for each in headings], lines) for costs, lines in rows]
    has_estimates = any(each.startswith("~") for figures, _ in table for each in figures)
    notes = [_ESTIMATES] * has_estimates + [_NO_FIX] * any(not row.fix for row in shown)
    return headings, table, notes


def _figure(heading: str, costs: dict[str, Any]) -> str:
    seconds = costs[_COLUMNS[heading]]
    if seconds < VISIBLE_SECONDS and heading != "seconds":
        return "-"
    return "~" * (heading in _ESTIMATED) + f"{seconds:.2f}"


def _counts(costs: dict[str, Any]) -> str:
    compiles, loads, traces = (
        costs["count"] - costs["from_disk"],
        costs["from_disk"],
        costs["traces"],
    )
    parts = [plural(compiles, "compile")] * bool(compiles) + [f"{loads} from disk"] * bool(loads)
    parts += [plural(traces, "trace")] * (traces > costs["count"])
    return f" ({', '.join(parts)})" if parts else ""


def what_compiled(row: CompileRow) -> str:
    return f"{row.kind} {some(row.operations)}" + f", inside {row.library}" * bool(row.library)


def file_and_line(file: str, line: int) -> str:
    return f"{shortened(file)}:{line}" if file else "no line of yours"


def _described(row: CompileRow, counts: str = "") -> list[str]:
    where = file_and_line(row.file, row.line)
    where += f" in {row.function}" * (row.function not in ("", "<module>", *row.operations))
    lines = [
        f"{where}: {what_compiled(row)}{counts}",
        cut(row.code, _LONGEST_CODE),
        row.changed and f"changed: {row.changed}",
        row.traced and f"traced: {shortened(row.traced)}",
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
