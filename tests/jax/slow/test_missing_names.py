"""A private name that JAX has dropped turns off only the features that need it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shapebuckets._jax import data_sizes, versions


def names_of(feature):
    listed = [
        f"{module}:{name}" for module, names in feature.names.items() for name in names.split()
    ]
    return [*listed, *feature.helpers]


def without(names):
    script = Path(__file__).with_name("without_a_name.py")
    done = subprocess.run([sys.executable, script, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [*map(json.loads, done.stdout.splitlines())]
    assert len(lines) == len(names)
    return lines


def test_without_a_name_that_everything_needs_the_import_says_which_versions_work():
    for name, outcomes, _ in without(names_of(versions.CORE)):
        assert f"shapebuckets needs {name.replace(':', '.')}, which JAX" in outcomes["import"]
        assert "works with JAX 0.10" in outcomes["import"]


@pytest.mark.parametrize(
    "feature", versions.FEATURES[1:], ids=lambda feature: names_of(feature)[0].partition(":")[2]
)
def test_without_any_other_name_the_rest_works(feature):
    for name, outcomes, said in without(names_of(feature)):
        failed = {use: outcome for use, outcome in outcomes.items() if outcome != "right"}
        if feature is versions.MODE:
            assert feature.loss in failed.pop("mode")
        if name == data_sizes.GET:  # it is refused, as under `jit`
            assert "sb.compress" in failed.pop("mask")
        assert failed == {}, name
        assert len(said) == len({*said})
        assert all(each.startswith("shapebuckets needs ") for each in said), name
        if feature not in (versions.MODE, versions.PROCESSES, versions.LOWERINGS):
            assert any(name.replace(":", ".") in each for each in said), name


def test_a_helper_whose_parameters_have_changed_is_left_alone():
    code = """if True:
        from jax._src import compiler
        plain = compiler.backend_compile_and_load
        compiler.backend_compile_and_load = changed = lambda *others: plain(*others)
        import numpy as np, shapebuckets as sb
        doubled = sb.bucketed({"x": "n"}, returns="numpy")(lambda x: 2 * x)
        print(doubled(np.ones(3)).sum(), compiler.backend_compile_and_load is changed)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "6.0 True\n"
    assert done.stderr.count("backend_compile_and_load(backend, module") == 1
