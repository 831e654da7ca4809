"""The programs of the masking tests, at a size that `Adaptive` has found hot."""

import jax
import pytest
from cases import CASES, prepared
from helpers import assert_same, masked, route_of

import shapebuckets as sb


@pytest.mark.parametrize("name", CASES)
def test_a_promoted_case_gives_what_jit_does(name):
    function, dims, (call, *_) = prepared(name)
    f = masked(function, dims, buckets=sb.Adaptive())
    route, tuner = route_of(f, *call), f._engine.tuner
    assert tuner._may_promote(route)
    tuner._promote(route)
    assert_same(f(*call), jax.jit(function)(*call), 2e-4)
    assert (f.stats().compiles, f.stats().waste) == (1, 0)
