import os

import jax
import pytest

from shapebuckets._jax import host_arrays

ON_CPU = bool(os.environ.get("ON_CPU"))


def pytest_collection_modifyitems(items):
    if not ON_CPU and jax.default_backend() != "gpu":
        message = (
            "JAX sees no GPU; install its CUDA or ROCm plugin, or run `make test-gpu ON_CPU=1`"
        )
        pytest.exit(message, 1)
    if ON_CPU:  # `make test` has run every rule there, so a few keep this file working
        rules = [item for item in items if item.originalname == "test_rule"]
        items[:] = [item for item in items if item not in rules] + rules[::16]


@pytest.fixture(autouse=True)
def _take_the_accelerator_path(monkeypatch):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", frozenset())
