"""The disk cache that `python -m shapebuckets` uses when nobody names one."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from shapebuckets._engine.compiling.disk import Store

PROGRAM = """
import jax, numpy as np
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
{setup}
f = jax.jit(lambda x: {result})
assert all(f(np.ones(n, "f4")).size for n in range(40, 50))
compiles = sum("backend_compile" in each for each in events)
print(compiles - events.count("/jax/compilation_cache/cache_hits"))
"""


@pytest.fixture
def compiles_of(tmp_path):
    def run(*options, setup="", result="x.std()", **env):
        (tmp_path / "program.py").write_text(PROGRAM.format(setup=setup, result=result))
        command = [sys.executable, "-W", "error", "-m", "shapebuckets", *options, "program.py"]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | env
        )
        assert (done.returncode, "" if "--watch" in options else done.stderr) == (0, "")
        return int(done.stdout)

    return run


def test_a_second_run_compiles_nothing_and_the_folder_is_private(compiles_of, user_cache):
    noisy = "x + jax.random.normal(jax.random.key(0), x.shape)"
    assert [compiles_of(result=noisy) for _ in "ab"] == [3, 0]
    assert stat.S_IMODE((user_cache / "shapebuckets/executables").stat().st_mode) == 0o700


@pytest.mark.parametrize("size", [2, 100])
def test_the_users_arrays_reach_the_disk_only_in_a_named_folder(compiles_of, tmp_path, size):
    program = {"setup": f"secret = np.arange({size}.) + 77", "result": "x.sum() * secret"}
    assert [compiles_of(**program) for _ in "ab"] == [3, 3]
    assert compiles_of("--cache-dir", "named", **program) == 3
    assert compiles_of(SHAPEBUCKETS_CACHE_DIR=str(tmp_path / "named"), **program) == 0


@pytest.mark.parametrize("option", ["--no-cache", "--watch"])
def test_nothing_is_written_with(option, compiles_of, user_cache):
    assert compiles_of(option)
    assert not user_cache.exists()


def test_no_cache_overrules_the_variable(compiles_of, tmp_path):
    assert compiles_of("--no-cache", SHAPEBUCKETS_CACHE_DIR=str(tmp_path / "named")) == 3
    assert not (tmp_path / "named").exists()


def test_a_programs_own_cache_is_left_alone(compiles_of, user_cache, tmp_path):
    setup = (
        "assert jax.config.jax_compilation_cache_dir is None\n"
        "jax.config.update('jax_compilation_cache_dir', 'own')\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)"
    )
    assert compiles_of(setup=setup) == 3
    assert len([*(tmp_path / "own").glob("*-cache")]) == 3
    assert not [*user_cache.rglob("*.executable")]


@pytest.mark.parametrize("fault", ["a file in the way", "open to others", "full"])
def test_a_home_that_cannot_be_used_costs_only_compiles(fault, compiles_of, user_cache):
    setup = ""
    if fault == "a file in the way":
        user_cache.write_text("")
    elif fault == "open to others":
        (folder := user_cache / "shapebuckets/executables").mkdir(parents=True)
        folder.chmod(0o777)
    else:
        setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert [compiles_of(setup=setup) for _ in "ab"] == [3, 3]


def test_a_ladder_on_the_command_line(compiles_of):
    assert compiles_of("--no-cache", "--buckets", "[44, 47]") == 2 + 2 + 2  # 48 and 49 are past it


def test_the_folder_is_bounded_and_seldom_measured(tmp_path, monkeypatch):
    store, scans, shrink = Store(tmp_path, 2**20), [], Store._shrink
    monkeypatch.setattr(Store, "_shrink", lambda self: scans.append(shrink(self)))
    for i in range(1500):
        store.put(str(i), np.random.default_rng(i).bytes(1000))
        assert i % 100 or sum(each.stat().st_size for each in tmp_path.iterdir()) <= 2**20
    assert len(scans) < 40
    assert store.get("1499")
