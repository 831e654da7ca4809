"""What becomes a fallback, and what the fallback says."""

import importlib.util

import jax.numpy as jnp
import pytest
from helpers import normal

import shapebuckets as sb

LIBRARY = """
import jax
import jax.numpy as jnp

def add_up(x):
    return sum(x[i] for i in range(x.shape[0]))

@jax.jit
def spectrum(x):
    return jnp.linalg.eigvalsh(jnp.diag(x))

def apply(function, x):
    return function(x)
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "site-packages" / "solvers" / "core.py"
    path.parent.mkdir(parents=True)
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("solvers.core", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fallback_of(function):
    return sb.bucketed({"x": "n"})(function).explain(normal(11)).fallback


def test_a_cause_in_a_library_is_given_with_the_line_that_called_it(library):
    def model(x):
        return library.spectrum(x) + 1

    fallback = fallback_of(model)
    assert fallback.source.startswith(f"{__file__}:{model.__code__.co_firstlineno + 1} ")
    assert f"{library.__file__}:10 (`return jnp.linalg.eigvalsh" in fallback.source
    assert fallback.library == "solvers"
    assert "move that call out of the bucketed function" in str(fallback)


def test_python_in_a_library_is_given_with_the_line_that_called_it(library):
    fallback = fallback_of(lambda x: library.add_up(x))
    assert fallback.source.startswith(__file__)
    assert fallback.library == "solvers"


def test_a_library_that_only_calls_the_users_code_is_not_blamed(library):
    fallback = fallback_of(lambda x: library.apply(lambda y: jnp.linalg.eigvalsh(jnp.diag(y)), x))
    assert fallback.source.startswith(__file__)
    assert (fallback.library, library.__file__ in str(fallback)) == ("", False)
