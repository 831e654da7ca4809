"""What `f.stats()` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .ledger import recompiles_around
from .tally import Tally


def waste(useful: int, padded: int) -> float:
    return padded / (useful + padded) if padded else 0.0


@dataclass(frozen=True)
class BucketStats:
    bucket: str
    """Such as `"b=8,n=64"`; `"exact"` for the calls that ran at their own shape."""
    hits: int
    misses: int
    compiles: int
    useful_elements: int
    """Elements of data in the arguments that vary."""
    padded_elements: int
    """Elements of padding that were added to the arguments that vary."""

    @property
    def waste(self) -> float:
        """The share of elements that were padding."""
        return waste(self.useful_elements, self.padded_elements)


@dataclass(frozen=True)
class Stats:
    """A snapshot of one function's counts. `print` it for a table."""

    name: str
    calls: int
    hits: int
    misses: int
    compiles: int
    evictions: int
    fallbacks: int
    """Calls that ran at their exact shape because padding could not be masked."""
    compile_seconds: float
    buckets: tuple[BucketStats, ...]
    sizes: Mapping[str, Mapping[int, int]]
    """For each dimension, the number of calls at each size."""
    traces: int = 0
    """How often the function's Python has run."""
    methods: Mapping[str, int] = field(default_factory=dict)
    """The number of calls by each method that has been used, as `Explanation.method` names it."""
    recompiles_elsewhere: int = field(default=0, compare=False)
    """How often code that is not bucketed has compiled again since this function's first call."""

    @property
    def hit_rate(self) -> float:
        return self.hits / self.calls if self.calls else 0.0

    @property
    def waste(self) -> float:
        """The share of elements that were padding."""
        useful = sum(row.useful_elements for row in self.buckets)
        return waste(useful, sum(row.padded_elements for row in self.buckets))

    def __str__(self) -> str:
        width = max([6, *(len(row.bucket) for row in self.buckets)])
        lines = [
            f"{self.name}: {self.calls} calls, {self.hit_rate:.1%} hits, {self.compiles} compiles, "
            f"{self.evictions} evictions, {self.fallbacks} fallbacks, {self.waste:.1%} padding",
            f"{'bucket':{width}}      hits  misses  compiles  padding",
        ]
        lines += [
            f"{r.bucket:{width}}  {r.hits:8}  {r.misses:6}  {r.compiles:8}  {r.waste:7.1%}"
            for r in self.buckets
        ]
        by_method = "".join(f", {calls} {method} calls" for method, calls in self.methods.items())
        lines.append(f"{self.traces} traces{by_method}")
        if self.recompiles_elsewhere:
            lines.append(
                f"Other code has recompiled {self.recompiles_elsewhere} times since the first "
                "call: print(sb.compile_report()) says where"
            )
        return "\n".join(lines)


def snapshot(tally: Tally) -> Stats:
    rows = sorted(tally.rows.copy().items(), key=lambda item: (len(item[0]), item[0]))
    buckets = tuple(
        BucketStats(label, r.hits, r.misses, r.compiles, r.useful_elements, r.padded_elements)
        for label, r in rows
    )
    hits, misses = sum(row.hits for row in buckets), sum(row.misses for row in buckets)
    return Stats(
        name=tally.name,
        calls=hits + misses,
        hits=hits,
        misses=misses,
        compiles=sum(row.compiles for row in buckets),
        evictions=tally.evictions,
        fallbacks=sum(count.value for _, count in tally.fallbacks.copy().values()),
        compile_seconds=tally.compile_seconds,
        buckets=buckets,
        sizes=tally.histograms(),
        traces=tally.traces,
        methods={method: count.value for method, count in tally.methods.items() if count.value},
        recompiles_elsewhere=recompiles_around(tally),
    )
