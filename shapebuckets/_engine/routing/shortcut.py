"""`Shortcut`: serves a jitted function at a new size with no trace, under the process-wide mode.

    jnp.std(x)   at 40 and 43   JAX traces it and compiles it. The second trace is watched
                 at 50          JAX traces it, and again nothing outside the trace is touched. So it
                                is traced once more, with a symbol for the length that has varied.
                                That program agrees with all three real ones, and is compiled
                 at 57          the symbolic program's guards hold, so nothing is traced
                 at 100         a real trace checks the program once in each power of two

A function that cannot take this way stays on its family's templates, which trace at each size.
"""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ... import _jax
from ..._errors import Fallback
from ..._jax.dispatching import hide_from_tracebacks
from ..._masking.closures import without_closures
from ..._masking.table import has_foreign_primitives, prepare
from ..._observe import retracing
from ..._program import idioms
from ..._program.comparison.patterns import Patterns
from ..._program.symbolic.general import symbolic_trace
from ..._program.templates.skeleton import are_identical
from ..._program.trace import ArrayType, Refusal, Subject, Trace
from ..._sizes.expr import Term, evaluate
from ..._sizes.formulas import Fit, Formulas, count_varying
from ..._sizes.region import Checklist
from ..methods.checks import difference
from ..methods.symbolic import Symbolic
from .conduct import Conduct
from .family import MOST_LENGTHS, Branch, Family, Member, Options, real_trace

T = TypeVar("T")
Numbers = tuple[int, ...]
"""A call's lengths, leaf by leaf, and then the ints among its static values."""
Sizes = Mapping[str, int]

_METHOD = Symbolic()
_CHANGED_STATE = idioms.fallback(idioms.CHANGED_STATE, "")
_MOST_PATHS = 8
_MOST_WATCHED_TRACES = 24
# If a template already serves a function, a shortcut costs a compile, or about this many traces.
_TRACES_PER_COMPILE = 16

_has_lost_an_array, _is_current = map(operator.attrgetter, ["has_lost_an_array", "is_current"])


@dataclass(eq=False)
class _Path:
    """One symbolic trace of the function, and the calls that it is true for."""

    fit: Fit
    trace: Trace
    branch: Branch
    guards: Checklist
    patterns: Patterns
    checked: set[Hashable] = field(default_factory=set)
    """The powers of two, and the patterns of equal lengths, in which a real trace has agreed."""
    is_current: bool = True
    """False once the state that it read has changed."""

    @functools.cached_property
    def _arrays(self) -> list[Any]:
        return [each for each in self.trace.constants.values() if type(each) is _jax.ArrayImpl]

    @property
    def has_lost_an_array(self) -> bool:
        """Whether an array that the function closes over has been deleted since."""
        return any(map(_jax.ArrayImpl.is_deleted, self._arrays))

    def sizes_of(self, numbers: Numbers) -> Sizes | None:
        sizes = self.fit.free_sizes(numbers)
        return sizes if self.fit.gives(numbers, sizes) and self.guards.passes(sizes) else None

    def checks_for(self, sizes: Sizes) -> list[Hashable]:
        octaves = [(name, (size - 1).bit_length()) for name, size in sizes.items()]
        return [*octaves, self.patterns.at(sizes)]


class Shortcut:
    """For the calls of one function that differ only in their `Numbers`."""

    def __init__(
        self, function: Callable[[Sequence[Any], Sequence[Any]], Any], avals: Sequence[_jax.Aval]
    ) -> None:
        """`function` takes the leaves and the static ints. `avals` are the leaves of one call."""
        self._function, self._avals = function, avals
        self._conduct = Conduct(function)
        self._lock = threading.RLock()
        self._paths: list[_Path] = []
        self._rows: list[Numbers] = []
        """The numbers that the next formulas must fit."""
        self._real: list[tuple[Numbers, _jax.Jaxpr, Any]] = []
        """The real traces that no symbolic one has been compared with."""
        self._traces = self._watched = 0
        self._first_to_watch = 2
        self.is_closed = False
        """Whether it has been given up. Sizes that it has served keep their programs, as in JAX."""
        self.why_traced: Fallback | None = None
        """For the report: why its calls are traced, if not to learn or to check a program."""
        self.warm: dict[Hashable, Any] = {}
        self.caller: Any = None
        self.objects: Any = None
        """These three are for the mode: what served each earlier call, whose calls they are, and
        the user's objects among the first call's static values."""

    def member(self, numbers: Numbers) -> Member | None:
        """What serves a new size with no trace, if anything does."""
        path, sizes = self._find(numbers)
        if path and path.checked.issuperset(path.checks_for(sizes)) and self.is_current():
            return Member(path.branch, sizes)
        return None

    def is_current(self) -> bool:
        """Whether a trace would read now what the symbolic traces read."""
        if self._conduct.has_changed() or any(map(_has_lost_an_array, self._paths)):
            for path in self._paths:
                path.is_current = False
            self._real.clear()
        return any(map(_is_current, self._paths))

    def observe(self, numbers: Numbers, trace: Callable[[], T]) -> T:
        """Let JAX trace, and watch it if a symbolic trace may follow."""
        self._traces += 1
        self.why_traced = retracing.NEW_FUNCTION if self._traces == 1 else None
        is_known = self.is_current() and self._find(numbers)[0]
        if is_known or self._traces < self._first_to_watch or not self._lock.acquire(False):
            self._conduct.is_quiet = False
            return trace()
        try:
            self._watched += not any(path.branch.family.is_final for path in self._paths)
            return self._conduct.watch(trace)
        finally:
            if self._conduct.noticeable or self._watched >= _MOST_WATCHED_TRACES:
                self.close()
            self._lock.release()

    def confirmed(self, real: "RealTrace") -> Member | None:
        """A member for a call that JAX has just traced, if a symbolic trace agrees with that."""
        with self._lock:
            path, sizes = self._find(real.numbers) if self.is_current() else (None, {})
            if path is None:
                if not self.is_closed and real.numbers not in self._rows:
                    self._rows = [*self._rows[-_TRACES_PER_COMPILE:], real.numbers]
                    self._real = [*self._real[-_TRACES_PER_COMPILE:], real[1:]]
                return None
            if not path.checked.issuperset(path.checks_for(sizes)) and not _check(path, *real[1:]):
                self.close()
                return None
            return Member(path.branch, sizes)

    def learn(
        self, real: "RealTrace", family: Family, options: Options, has_template: bool
    ) -> Member | None:
        """Trace with symbols, if nobody could tell and it is worth the time."""
        with self._lock:
            conduct, is_waiting = self._conduct, self._traces < _TRACES_PER_COMPILE
            if self.is_closed or not conduct.is_quiet or not count_varying(self._rows):
                return None
            # A ready server compiles no new path, but may find that an old one is true again.
            if family.is_final and not any(each.sizes_of(real.numbers) for each in self._paths):
                return None
            if has_template and is_waiting and not (conduct.is_only_jax or self._paths):
                self._first_to_watch = _TRACES_PER_COMPILE
                return None
            path = self._new_path(real, family, options)
            earlier, self._real = self._real, []
            if not (path and all(_check(path, *each) for each in (*earlier[:-1], real[1:]))):
                if path or not family.is_final:  # one odd request must not end it for the rest
                    self.close()
                return None
            self._paths = [path, *(each for each in self._paths if each is not path)]
            return Member(path.branch, path.fit.free_sizes(real.numbers))

    def cannot_be_masked(self) -> bool:
        """Close the shortcut if masking has failed for one of its paths, and say whether it did."""
        has_failed = not self.is_closed and any(x.branch.signature.unmaskable for x in self._paths)
        if has_failed:
            self.close()
        return has_failed

    def close(self, why: Fallback | None = None) -> None:
        if not self.is_closed:
            is_outdated = not all(path.is_current for path in self._paths)
            otherwise = _CHANGED_STATE if is_outdated else retracing.NO_GENERAL_PROGRAM
            self.why_traced = self._conduct.noticeable or why or otherwise
        self.is_closed = True
        self._real.clear()

    def forget_sizes(self) -> None:
        """JAX has dropped its traces, so it would run the function again at every size."""
        self.warm.clear()
        for path in self._paths:
            path.checked.clear()

    def forget_state(self) -> bool:
        """Drop all but the programs. False if there are none, or if they hold the user's arrays."""
        self.forget_sizes()
        self._real.clear()
        if not self._conduct.is_only_jax:
            self._conduct.forget_state()
            self._watched = 0
            for path in self._paths:
                path.is_current = False
        return bool(self._paths) and not any(path.trace.constants for path in self._paths)

    def _find(self, numbers: Numbers) -> tuple[_Path | None, Sizes]:
        """The newest path that is true for a call, or an older one that needs no compile."""
        found: tuple[_Path | None, Sizes] = None, {}
        for path in () if self.is_closed else self._paths:
            if path.is_current and (sizes := path.sizes_of(numbers)):
                if len(self._paths) == 1 or path.branch.chooser.has_a_bucket_for(sizes):
                    return path, sizes
                found = found if found[0] else (path, sizes)
        return found

    def _new_path(self, real: "RealTrace", family: Family, options: Options) -> _Path | None:
        rows = self._rows if real.numbers in self._rows else [*self._rows, real.numbers]
        if len(self._paths) >= _MOST_PATHS or count_varying(rows) > MOST_LENGTHS:
            return None
        outdated = [each for each in self._paths if not each.is_current]
        known = next((each for each in outdated if each.sizes_of(real.numbers)), None)
        # Another library's primitive has rules in Python, which no watch has seen.
        if (is_foreign := has_foreign_primitives(real.jaxpr)) or options.zeros:
            self.close(retracing.FOREIGN if is_foreign else None)
            return None
        fit = known.fit if known else Fit(rows, Formulas({}))
        sizes, subject = fit.free_sizes(real.numbers), self._subject(fit.terms)
        trace = self._conduct.repeat(lambda: symbolic_trace(subject, sizes, on_data=False))
        if isinstance(trace, Refusal) or (trace and trace.has_effects):
            self.close(trace.fallback if isinstance(trace, Refusal) else retracing.CALLBACK)
        if not isinstance(trace, Trace) or self._conduct.noticeable or self.is_closed:
            return None
        if known:  # the state has changed, which matters only if the program has
            is_same = are_identical(trace, known.trace, without_closures)
            known.is_current = is_same and not known.has_lost_an_array
            return known if known.is_current else None
        guards = Checklist(trace.guards)
        if not (_is_general(guards, sizes) and _reuses(trace, options.donated)):
            return None
        branch = family.branch(_METHOD, trace, options, fit.samples)
        return _Path(fit, trace, branch, guards, Patterns(trace))

    def _subject(self, terms: Sequence[Term]) -> Subject:
        function, rest = self._function, iter(terms)
        inputs = [
            ArrayType(tuple(next(rest) for _ in each.shape), each.dtype, each.weak_type)
            for each in self._avals
        ]
        static = [*rest]
        return Subject(
            lambda leaves, sizes: function(leaves, [evaluate(each, sizes) for each in static]),
            inputs,
            (),
            prepare,
            stages_scans=False,
        )


class RealTrace(NamedTuple):
    """The trace that JAX has made of one of a shortcut's calls."""

    shortcut: Shortcut
    numbers: Numbers
    jaxpr: _jax.Jaxpr
    out_tree: Any


def _check(path: _Path, numbers: Numbers, jaxpr: _jax.Jaxpr, out_tree: Any) -> bool:
    """Whether a real trace agrees with a path, or is none of its calls."""
    if not (sizes := path.sizes_of(numbers)):
        return True
    if agrees := difference(real_trace(jaxpr, out_tree), path.trace, sizes) is None:
        path.checked.update(path.checks_for(sizes))
    return agrees


def _is_general(guards: Checklist, sizes: Sizes) -> bool:
    """Whether the guards let other sizes pass, and do not just spell out these."""
    others = ({name: size * scale + step for name, size in sizes.items()} for scale, step in _MOVES)
    return guards.passes(sizes) and any(map(guards.passes, others))


_MOVES = ((1, 1), (1, -1), (1, 2), (1, -2), (1, 8), (2, 0))


def _reuses(trace: Trace, donated: Sequence[int]) -> bool:
    """Whether an output can reuse each donated argument at every size, as it can at this one."""
    outputs = {(each.shape, each.dtype) for each in trace.outputs}
    inputs = [*map(ArrayType.of, trace.jaxpr.in_avals)]
    return all((inputs[i].shape, inputs[i].dtype) in outputs for i in donated)


hide_from_tracebacks(__file__)
