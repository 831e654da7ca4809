"""The programs of the masking tests, jitted and eager, with no decorator."""

import jax
import pytest
from cases import CASES, prepared
from helpers import assert_same
from prometheus_client import REGISTRY

import shapebuckets as sb

# No rung is among these, so every call that a bucket serves has padding.
SIZES = (11, 12, 10, 14)
LEFT_TO_JAX = {
    "svd",  # a template lets both sides of the matrix vary, and its vectors cannot be masked then
    "pool whole axis",  # it joins the family of "pool", whose window would then have to vary
}


def padding_so_far():
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return sum(each.value for each in samples if each.name == "shapebuckets_padded_elements_total")


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_a_padded_call_gives_what_plain_jax_does(name, wrap, process_wide):
    function, _, calls = prepared(name, SIZES)
    calls, run, padded = jax.device_put(calls[::-1]), wrap(function), []
    for call in calls:
        before, result = padding_so_far(), run(*call)
        padded += [(call, result)] * (padding_so_far() > before)
    assert padded or name in LEFT_TO_JAX, f"no bucket served it:\n{sb.compile_report()}"
    with sb.paused():
        for call, result in padded[-1:]:
            assert_same(result, run(*call), 2e-4)


@pytest.fixture(scope="module")
def process_wide():
    """One for all cases, so that eager operations meet templates that other programs fitted."""
    with sb.install():
        yield


@pytest.fixture(autouse=True)
def _bound_memory_maps(compiles):
    yield
    for backend in jax.extend.backend.backends().values():
        if len(backend.live_executables()) > 2000:
            jax.clear_caches()
