"""The programs of the masking tests, jitted and eager, with no decorator."""

import contextlib

import first_sight
import jax
import pytest
from cases import CASES, prepared
from helpers import assert_same
from prometheus_client import REGISTRY

import shapebuckets as sb

# No rung is among these, so every call that a bucket serves has padding.
SIZES = (11, 12, 10, 14)
LEFT_TO_JAX = {
    # A template lets both sides of the matrix vary, and its vectors cannot be masked then.
    *(("svd", "jit"), ("svd", "eager")),
    # It joins the family of "pool", whose window would then have to vary.
    ("pool whole axis", "eager"),
}


# JAX traces the bodies of these loops itself. The other functions refuse a symbol or a mask.
WITH_NO_SHORTCUT = {
    *("fori", "map", "scan", "scan unrolled", "while"),
    *("approximate top k", "lstsq", "pad modes", "pad to fixed", "resize", "searchsorted", "svd"),
}


def padding_so_far():
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return sum(each.value for each in samples if each.name == "shapebuckets_padded_elements_total")


@pytest.mark.parametrize("way", ["jit", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_a_padded_call_gives_what_plain_jax_does(name, way, process_wide):
    function, _, calls = prepared(name, SIZES)
    run, padded = jax.jit(function) if way == "jit" else function, []
    # A jitted case has a mode to itself, or it could join the family of a case like it.
    with sb.install() if way == "jit" else contextlib.nullcontext():
        for call in jax.device_put(calls[::-1]):
            before, result = padding_so_far(), run(*call)
            padded += [(call, result)] * (padding_so_far() > before)
    assert padded or (name, way) in LEFT_TO_JAX, "no bucket served it"
    with sb.paused():
        for call, result in padded[-1:]:
            assert_same(result, run(*call), 2e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_call_with_no_trace_gives_what_plain_jax_does(name):
    """Eagerly, so that each of JAX's own functions meets a symbol at the first call."""
    function, _, calls = prepared(name, (11, 12))
    jax.clear_caches()
    with first_sight.installed():
        before, (*_, result) = (
            first_sight.served["symbolic"],
            [function(*x) for x in jax.device_put(calls)],
        )
    assert first_sight.served["symbolic"] > before or name in WITH_NO_SHORTCUT
    with sb.paused():
        assert_same(result, function(*jax.device_put(calls[-1])), 2e-4)


@pytest.fixture(scope="module")
def process_wide():
    """One for all eager cases, so that each meets templates that other programs have fitted."""
    with sb.install():
        yield


@pytest.fixture(autouse=True)
def _bound_memory_maps(compiles):
    yield
    for backend in jax.extend.backend.backends().values():
        if len(backend.live_executables()) > 2000:
            jax.clear_caches()
