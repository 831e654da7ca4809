"""Bounds and extents of size arithmetic that leaves the integers, against plain Python."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapebuckets._sizes.bounds import bounds
from shapebuckets._sizes.expr import Apply, Var, evaluate
from shapebuckets._sizes.region import Checklist, Guard, Region, all_hold

N, M = Var("n"), Var("m")
RANGES = {"n": (1, 40), "m": (2, 5)}
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]


def calls(functions, *args):
    return st.builds(Apply, st.sampled_from(functions), *args)


CONSTANTS = st.sampled_from([0.29, -0.8, 0.1, 3, -2, 1e18, np.float32(0.7), np.float64(1.5)])
REALS = st.recursive(
    st.sampled_from([N, M, N - 7, N * M, N // 3]),
    lambda reals: (
        calls(ARITHMETIC, reals, reals | CONSTANTS)
        | calls(ARITHMETIC, CONSTANTS, reals)
        | calls([operator.mod, operator.floordiv], reals, CONSTANTS)
        | calls([np.sqrt, np.log2], st.sampled_from([N, N - 7, Apply(operator.mul, 0.1, N)]))
        | calls([operator.pow], st.sampled_from([N, M]), st.sampled_from([0.5, -1.5, 30]))
    ),
    max_leaves=4,
)
ROUNDED = calls([math.floor, math.ceil, round], REALS)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(ROUNDED, st.sampled_from([lambda k: k, lambda k: N - 3 * k, lambda k: k * k // M % 7]))
def test_an_extent_is_exact_and_bounds_contain_it(rounded, finish):
    expr, values = finish(rounded), []
    for sizes in ({"n": n, "m": m} for n in range(1, 41) for m in range(2, 6)):
        with np.errstate(all="ignore"):
            if Guard(Apply(abs, expr), operator.ge).holds(sizes):  # it has a value
                values.append(evaluate(expr, sizes))
    if values:
        low, high = bounds(expr, RANGES)
        assert low <= min(values) <= max(values) <= high
        assert Region(RANGES, ()).extent(expr) == (min(values), max(values))


def test_float_arithmetic_is_done_once_for_each_size():
    done = []

    def share(n):
        done.append(n)
        return 0.8 * n

    head = Apply(math.floor, Apply(share, N))
    region = Region({"n": (1, 100)}, [Guard(head - 1, operator.ge), Guard(N - head, operator.ne)])
    assert [region.extent(term) for term in (head, N - head, head // 2)] == [
        (1, 80),
        (1, 20),
        (0, 40),
    ]
    assert len(done) == 100


@pytest.mark.parametrize("real", [Apply(operator.mul, 0.8, N), Apply(operator.pow, N, 0.5)])
def test_a_bucket_too_large_to_enumerate_has_a_tight_top(real):
    head, top = Apply(math.floor, real), 2**26
    assert Region({"n": (1, top)}, ()).extent(head)[1] == evaluate(head, {"n": top})


MARGINS = st.builds(
    lambda size, factor, constant: factor * size + constant,
    st.sampled_from([Var("n"), Var("m"), Var("n") - Var("m"), Var("n") * Var("n")]),
    st.sampled_from([1, -1, 2]),
    st.integers(-5, 5),
)
RELATIONS = st.sampled_from([operator.ge, operator.ge, operator.eq, operator.ne])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.builds(Guard, MARGINS, RELATIONS), max_size=3))
def test_a_checklist_passes_the_sizes_that_its_guards_do(guards):
    every = [{"n": n, "m": m} for n in range(7) for m in range(7)]
    assert [*map(Checklist(guards).passes, every)] == [all_hold(guards, each) for each in every]
