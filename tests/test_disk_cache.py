import errno
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

import shapebuckets as sb
from shapebuckets._runtime import disk

PROGRAM = """
    import json, sys
    import jax.numpy as jnp, numpy as np, shapebuckets as sb
    from prometheus_client import REGISTRY

    sb.enable_disk_cache(sys.argv[1])

    @sb.bucketed({"x": "n"})
    def f(x):
        return jnp.linalg.cholesky(jnp.diag(x)).sum()

    results = [float(f(np.full(n, 4.0))) for n in (5, 12)]
    hits = REGISTRY.get_sample_value("shapebuckets_disk_hits_total", {"function": "f"})
    print(json.dumps([results, hits]))
"""


def disk_hits(directory):
    results, hits = json.loads(run_python(PROGRAM, directory).stdout)
    assert results == [10, 24]
    return hits


def test_two_processes_fill_it_a_restart_hits_and_a_truncated_entry_is_replaced(tmp_path):
    directory = tmp_path / "new" / "cache"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(disk_hits, [directory] * 2))
    first, _ = sorted(directory.iterdir())
    first.write_bytes(first.read_bytes()[:-100])
    assert [disk_hits(directory), disk_hits(directory)] == [1, 2]


def test_a_directory_that_cannot_be_made_costs_only_the_compiles(tmp_path):
    (tmp_path / "file").touch()
    assert disk_hits(tmp_path / "file" / "cache") == 0
    with pytest.raises(NotADirectoryError, match="is a file"):
        sb.enable_disk_cache(tmp_path / "file")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once_and_is_still_read(code, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(code, "cannot")

    store = disk.Store(tmp_path, 10_000)
    store.put("old", b"kept")
    monkeypatch.setattr("os.utime", fail)
    monkeypatch.setattr("pathlib.Path.replace", fail)
    store.put("a", b"lost"), store.put("b", b"lost")
    assert (store.get("old"), store.get("a")) == (b"kept", None)
    assert (len(caplog.records), len(list(tmp_path.iterdir()))) == (1, 1)


def test_the_size_limit_drops_the_least_recently_used_and_no_other_file(tmp_path):
    store = disk.Store(tmp_path, 2500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate("ab"):
        store.put(key, bytes(1000))
        disk.os.utime(store._file(key), (age, age))
    store.get("a")
    store.put("c", bytes(1000))
    assert [store.get(key) is not None for key in "abc"] == [True, False, True]
    assert (tmp_path / "notes.txt").exists()


def test_format_version_1_is_read(tmp_path):
    name = "2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683.executable"
    digest = bytes.fromhex("cd42404d52ad55ccfa9aca4adc828aa5800ad9d385a0671fbcbf724118320619")
    (tmp_path / name).write_bytes(b"shapebuckets executable 1\n" + digest + b"value")
    assert disk.Store(tmp_path, 1000).get("key") == b"value"
