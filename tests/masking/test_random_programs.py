"""Random programs, each at every size of a bucket. `FUZZ_PROGRAMS=5000` is the long mode.

A program is one test, and depends only on its number and `FUZZ_SEED`. The reference is eager JAX,
which is made to compile little. `jit` settles any disagreement, or plain eager JAX if a size
depends on data.

A program has up to four operations, which include `len`, `int`, NumPy tables, branches at single
sizes, tests of types, guarded loops and sizes that depend on data. It changes Python state as it
runs, beside a second thread, and mostly has poisoned padding. It fails on a result that differs
from JAX's, a compile that was not counted, or a needless fallback.

The long mode takes about 0.6 s of one core for each program, and goes on after a failure:

    FUZZ_PROGRAMS=5000 FUZZ_SEED=1 .venv/bin/pytest tests/masking/test_random_programs.py
"""

import contextlib
import dataclasses
import os
import random
import re
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import integers
from numpy_primitives import eagerly
from operations import NEED_AN_INT, ON_DATA, OPERATIONS, SYMBOLIC, small

import shapebuckets as sb
from shapebuckets._engine.compiling.executable import Source
from shapebuckets._masking import poison

PROGRAMS = int(os.environ.get("FUZZ_PROGRAMS", "25"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))

RUNGS = [4, 8, 12, 64, 4096]  # the last two are for sizes that depend on data
SMALLEST_DISTINCTIVE_SIZE = range(9, 13)
# Small sizes take paths of their own through JAX. Each path is a compile, so they are drawn less.
BUCKETS = {SMALLEST_DISTINCTIVE_SIZE: 16, range(5, 9): 3, range(5): 1}
# Each executable holds a few memory maps, of which Linux allows a process 65,530.
MOST_EXECUTABLES = 8000


def draw(number):
    rng = random.Random(f"{SEED} {number}")
    others = rng.choice([NEED_AN_INT, NEED_AN_INT, ON_DATA])
    tables = rng.choices([SYMBOLIC, others], [3, 1], k=rng.randint(1, 4))
    steps = [(rng.choice(sorted(table)), rng.randrange(6), rng.randrange(9)) for table in tables]
    (bucket,) = rng.choices([*BUCKETS], [*BUCKETS.values()])
    sizes = [*zip(*(rng.sample(bucket, len(bucket)) for _ in "nm"), strict=True)]
    # Poison makes the program distrust its arguments' padding, so some must run without.
    return steps, sizes, rng.choice([(), (3,)]), rng.random() < 0.8


class Surroundings:
    """Python state that a program changes as it runs, and that another thread uses meanwhile."""

    def __init__(self):
        self.runs, self.inbox, self.errors = 0, [], []
        self.scratch = np.zeros(1, np.int32)

    def visit(self):
        self.runs += 1
        (other := threading.Thread(target=self._use_jax)).start()
        other.join()

    def _use_jax(self):
        self.inbox.append(len(self.inbox))
        try:
            jax.eval_shape(lambda k: jnp.arange(k), self.runs)
        except jax.errors.ConcretizationTypeError as error:  # as in any thread that is not ours
            self.errors.append(error)


def program_of(steps, around=None):
    def program(x, y):
        values = [y, x]
        if around:
            around.visit()
            around.scratch[0] = 1
            values = [y, x + around.scratch - 1]
        for name, other, k in steps:
            result = small(OPERATIONS[name](values[-1], values[other % len(values)], k))
            values.append(jnp.atleast_1d(result if result.ndim < 3 else result.sum(0)))
        return values[2:]

    return program


def outcome(function, call):
    """The results as lists, or the error: what `jit` rejects must be rejected."""
    try:
        return [(each.dtype, each.shape, each.tolist()) for each in function(*call)]
    except Exception as error:
        return error


def agree(a, b):
    return a == b or (isinstance(a, Exception) and isinstance(b, Exception))


def has_many_paths(program, columns):
    """Whether its traces in the ordinary bucket differ in more than their numbers, and often."""
    calls = [
        (integers(0, 1, n, *columns), integers(0, 1, m))
        for n in SMALLEST_DISTINCTIVE_SIZE
        for m in SMALLEST_DISTINCTIVE_SIZE
    ]
    paths = set()
    for call in calls:
        with contextlib.suppress(TypeError, ValueError, IndexError):  # shapes that do not match
            paths.add(re.sub(r"\s|\d{2,}|[2-9]", "", str(jax.make_jaxpr(program)(*call))))
    return len(paths) >= 4


def poison_executables(monkeypatch):
    """Make `sb.check`'s poisoned program the one that serves calls. Returns what picks the kind."""
    kind, compile_source = np.zeros((), np.int32), Source.compile

    def compile_poisoned(source, *args, **kwargs):
        made = compile_source(dataclasses.replace(source, is_poisoned=True), *args, **kwargs)
        return dataclasses.replace(made, constants=[*made.constants[:-1], kind])

    monkeypatch.setattr(Source, "compile", compile_poisoned)
    return kind


@pytest.fixture(scope="module")
def kept():
    """The compiles since JAX's caches were last cleared."""
    return []


@pytest.fixture(autouse=True)
def _bound_memory_maps(compiles, kept):
    yield
    kept += compiles
    if len(kept) > MOST_EXECUTABLES:
        kept.clear()
        jax.clear_caches()


@pytest.mark.parametrize("number", range(PROGRAMS))
def test_random_program_matches_jax(number, compiles, monkeypatch):
    steps, sizes, columns, is_poisoned = drawn = draw(number)
    print("steps, sizes, columns, is_poisoned =", drawn)
    program, is_on_data = program_of(steps), any(name in ON_DATA for name, _, _ in steps)
    around = Surroundings()
    f = sb.bucketed({"x": "n, ...", "y": "m"}, buckets=RUNGS)(program_of(steps, around))
    kind = poison_executables(monkeypatch) if is_poisoned else np.zeros(())
    for n, m in sizes:
        call = integers(-9, 9, n, *columns), integers(-9, 9, m, seed=1)
        with eagerly():
            expected = outcome(program, jax.device_put(call))
        for kind[()] in range(len(poison.KINDS) if is_poisoned else 2):
            before, compiled = f.stats(), len(compiles)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                got = outcome(f, call)
            around.scratch[0] = 7
            assert (around.inbox, len(around.errors)) == ([*range(around.runs)], around.runs)
            after, compiled = f.stats(), len(compiles) - compiled
            if not agree(got, expected):
                expected = outcome(
                    program if is_on_data else jax.jit(program), jax.device_put(call)
                )
            assert agree(got, expected), f"at {n}, {m}: {got!r} is not {expected!r}"
            if isinstance(got, Exception):
                break
            if is_on_data and after.fallbacks > before.fallbacks:  # operation by operation
                assert caught or before.fallbacks, "it fell back with no warning"
                print("fell back:", *(each.message for each in caught))
                break
            assert compiled == after.compiles - before.compiles, "a compile was not counted"
            if kind and not is_on_data:  # whose second call may start from another path
                assert (compiled, after.traces) == (0, before.traces), "a known size was not warm"
            if caught and n in SMALLEST_DISTINCTIVE_SIZE:
                assert "changing program" in str(caught[0].message)
                assert has_many_paths(program, columns), caught[0].message
