"""`pytest --shapebuckets`: runs the tests under the process-wide mode.

pytest imports this module in every run. It is outside the package, whose import would import JAX.
"""

import importlib.util
import os

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--shapebuckets", action="store_true", help="bucket every jit call and eager JAX operation"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Each of xdist's processes is configured with the same options."""
    if config.getoption("shapebuckets"):
        # This imports the package as `python -m` does, leaving JAX for the tests to import.
        importlib.util.find_spec("shapebuckets.__main__")
        from shapebuckets._front.launch import startup

        named = os.environ.get(startup.CACHE_VARIABLE)
        startup.start(startup.Settings(startup.cache_directory(named) if named else None))
