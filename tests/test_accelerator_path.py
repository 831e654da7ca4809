"""The pad and trim programs that an accelerator uses, run here on the CPU backend."""

import jax
import numpy as np
import pytest
from helpers import assert_same, masked, metric, normal

import shapebuckets as sb
from shapebuckets._runtime import transfers


@pytest.fixture(autouse=True)
def _cpu_counts_as_an_accelerator(monkeypatch):
    monkeypatch.setattr(transfers, "HOST_PLATFORMS", frozenset())
    transfers._resizes.clear()


def centred(x):
    return x - x.mean()


def counts(name):
    programs = metric("compiles_total", function=name, bucket=transfers.LABEL)
    return metric("host_round_trips_total", function=name), programs or 0


def test_small_arrays_go_through_the_host_and_are_counted():
    f, x = masked(centred, name="small"), jax.device_put(normal(11))
    for _ in range(3):
        assert_same(f(x), jax.jit(centred)(x))
    assert counts("small") == (6, 0)


def test_arrays_stay_on_the_device_once_their_trips_have_moved_enough(monkeypatch):
    monkeypatch.setattr(transfers, "BYTES_WORTH_A_COMPILE", 40)
    f, x = masked(centred, name="large"), jax.device_put(normal(11), jax.devices()[-1])
    f(x), f(x)
    with jax.transfer_guard_device_to_host("disallow"):
        results = [f(x) for _ in range(3)]
    assert_same(results[-1], jax.jit(centred)(x))
    assert (results[-1].devices(), counts("large")) == (x.devices(), (2, 2))


def test_padded_values_need_neither():
    f, x = masked(centred, returns="padded", name="resident"), sb.Padded(normal(11), "n")
    np.testing.assert_allclose(np.asarray(f(f(x))), centred(normal(11)), atol=1e-6)
    assert counts("resident") == (0, 0)


@pytest.mark.parametrize(
    ("put", "returns", "trips"), [(np.array, "numpy", 0), (jax.device_put, "jax", 3)]
)
def test_the_trips_of_a_batch_are_counted(put, returns, trips):
    f = masked(centred, returns=returns, name=f"batch to {returns}")
    f.map(sb.each([put(normal(3)), put(normal(5))]))
    assert counts(f"batch to {returns}") == (trips, 0)
