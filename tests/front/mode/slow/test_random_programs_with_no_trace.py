"""The fuzzer's programs under plain `jit` and the mode. `FUZZ_PROGRAMS` sets how many."""

import os

import jax
import pytest
from helpers import integers
from numpy_primitives import eagerly
from test_random_programs import ON_DATA, agree, draw, outcome, program_of

import shapebuckets as sb

NUMBERS = range(int(os.environ.get("FUZZ_PROGRAMS", 60)))


@pytest.mark.parametrize("number", NUMBERS)
def test_a_random_program_matches_jax(number):
    steps, sizes, columns, _ = draw(number)
    program = program_of([step for step in steps if step[0] not in ON_DATA])
    f = jax.jit(program)
    for n, m in sizes:
        call = integers(-9, 9, n, *columns), integers(-9, 9, m, seed=1)
        got = outcome(f, call)
        with sb.paused():
            with eagerly():
                expected = outcome(program, jax.device_put(call))
            if not agree(got, expected):
                expected = outcome(jax.jit(lambda *call: program(*call)), call)
        assert agree(got, expected), f"at {n}, {m}: {got!r} is not {expected!r}"


@pytest.fixture(autouse=True)
def _installed():
    with sb.install():
        yield
