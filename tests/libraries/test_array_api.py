"""SciPy's tests of the array API, on JAX arrays, plainly and under the process-wide mode."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# SciPy's wheel has its tests. `SCIPY_TESTS=scipy.stats` and the like run more of them.
SLICE = "scipy.special.tests.test_logsumexp scipy.cluster.tests.test_vq"


def run(module, *options, cwd):
    command = ["-m", "pytest", "--pyargs", module, "-k", "jax", "-rA", "-p", "no:cacheprovider"]
    settings = {"SCIPY_ARRAY_API": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    said = subprocess.run(
        [sys.executable, *command, *options],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | settings,
    ).stdout
    return sorted(re.findall(r"^(PASSED|FAILED|ERROR) (\S+)", said, re.MULTILINE)), said


@pytest.mark.parametrize("module", os.environ.get("SCIPY_TESTS", SLICE).split())
def test_scipys_own_tests_have_the_same_outcomes(module, tmp_path):
    plain, _ = run(module, cwd=tmp_path)
    ours, said = run(module, "-p", "first_sight", cwd=tmp_path)
    assert "PASSED" in {outcome for outcome, _ in plain}
    assert ours == plain
    assert re.search(r"symbolic programs served [1-9]\d+ calls", said)
