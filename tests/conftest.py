import itertools
import logging
import os
from pathlib import Path

# Before JAX starts: several devices for the tests of placement, and compiles twice as quick.
_FLAGS = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] = f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip()

import jax
import pytest

# Each has a `make` target of its own.
collect_ignore = [
    *("engine/devices", "engine/slow", "front/mode/devices", "front/mode/slow"),
    *("jax/slow", "observe/dashboard", "gpu", "libraries", "weights"),
]

_caches = itertools.count()
_COMPILES = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _seconds, **details: (
        event == "/jax/core/compile/backend_compile_duration"
        and _COMPILES.append(details.get("fun_name"))
    )
)


@pytest.fixture
def compiles():
    """The name of each XLA compile in the whole process since the test began, or `.clear()`."""
    _COMPILES.clear()
    return _COMPILES


@pytest.fixture(autouse=True)
def bugs():
    """The mode survives a bug of ours by leaving the call to JAX. A test must not."""
    handler, records = logging.Handler(), []
    handler.addFilter(lambda record: "a bug in shapebuckets" in record.msg)
    handler.emit = records.append
    logging.getLogger("shapebuckets").addHandler(handler)
    yield records
    logging.getLogger("shapebuckets").removeHandler(handler)
    assert not records, records[0].getMessage()


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for each test, in place of the user's. Downloaded models stay put."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for name, folder in ("HF_HOME", "huggingface"), ("PLAYWRIGHT_BROWSERS_PATH", "ms-playwright"):
        monkeypatch.setenv(name, os.environ.get(name, str(users / folder)))
    monkeypatch.delenv("SHAPEBUCKETS_CACHE_DIR", raising=False)
    path = tmp_path_factory.getbasetemp() / f"cache{next(_caches)}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    return path


@pytest.fixture(scope="module")
def browser():
    """It ends with its file, since `asyncio.run` fails in a thread where Playwright is running."""
    from browser import chromium  # only now, since not every environment has Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True, scope="module")
def _release_plain_jit():
    """Plain `jit`, the reference, keeps every shape, and would run out of memory maps."""
    yield
    jax.clear_caches()
