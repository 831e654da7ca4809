import errno
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import route_of, run_python
from jax import lax

import shapebuckets as sb
from shapebuckets._engine.compiling import disk
from shapebuckets._engine.methods import checks
from shapebuckets._jax import stored
from shapebuckets._masking import table
from shapebuckets._masking.spelling import Unspellable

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
    *_, largest = sorted(directory.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100])
    assert [disk_hits(directory), disk_hits(directory)] == [1, 2]


RESTART = """
    import json, sys
    import jax, jax.numpy as jnp, numpy as np, shapebuckets as sb
    from shapebuckets._engine.compiling import disk
    from shapebuckets._engine.compiling import executable

    directory, scale, library = sys.argv[1], float(sys.argv[2]), sys.argv[3]
    sb.enable_disk_cache(directory)
    disk._library_digest = lambda: library
    lowered, lower = [], executable.Source.lower
    executable.Source.lower = lambda *args: lowered.append(1) or lower(*args)
    small, large = np.full(3, scale, "f4"), np.full(5000, scale, "f4")

    def grow(cache, unused):
        return jnp.concatenate([cache, jax.nn.relu(cache[-1:]) + 1])

    step = sb.bucketed({"cache": "n"}, returns="padded", donate_argnames="cache")(grow)
    weigh = sb.bucketed({"x": "n"})(lambda x: x[x > 0].sum() * small.sum())
    shared = sb.bucketed({"x": "n"})(lambda x: (x.sum() * large)[0])
    cache = step(step(sb.Padded(np.ones(2, "f4"), "n"), 0), 0)
    x = jax.device_put(np.ones(3, "f4"), jax.devices()[-1])
    assert weigh(x).devices() == x.devices()
    results = [np.asarray(cache).sum(), weigh(x), *shared.map(sb.each([np.ones(2), np.ones(3)]))]
    print(json.dumps([[*map(float, results)], len(lowered), shared.stats().compiles]))
"""


def test_a_restart_lowers_only_what_has_changed(tmp_path):
    def restart(scale, library):
        results, lowered, counted = json.loads(run_python(RESTART, tmp_path, scale, library).stdout)
        assert (results, counted) == ([7, 9 * scale, 2 * scale, 3 * scale], 1)
        return lowered

    # A large constant is an argument of its program, and a small one is part of it.
    assert [restart(1, "old"), restart(2, "old")] == [3, 1]
    # Another release finds JAX's entries, and leaves its own shortcuts to them.
    assert [restart(2, "new"), restart(2, "new")] == [3, 0]


def spelled(function, x=None):
    route = route_of(sb.bucketed({"x": "n"})(function), np.ones(5, "f4") if x is None else x)
    return route.variant.program(route.bucket).spelled()


ALIKE = [
    lambda x: x + 0.0,
    lambda x: x + -0.0,
    lambda x: 0.0 + x,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: x * x.shape[0],
    lambda x: x * (x.shape[0] + 1),
    lambda x: x * len(x),
    lambda x: x * x.shape[0] ** 0.5,
    lambda x: x[1:],
    lambda x: x[:-1],
    lambda x: (x, x + 0.0),
    lambda x: (x + 0.0, x),
    lambda x: x + 0.0 if x.shape[0] > 2 else x,
    lambda x: x.astype("f2"),
    lambda x: x.astype("bfloat16"),
    lambda x: x[:, None] * np.arange(2000, dtype="f4"),
    lambda x: x[:, None] * np.where(np.arange(2000) == 999, 0, np.arange(2000)).astype("f4"),
    lambda x: jnp.dot(x, x),
    lambda x: jnp.dot(x, x, precision="highest"),
    lambda x: x.at[7].get(mode="clip"),
    lambda x: x.at[7].get(mode="fill"),
    lambda x: x.at[7].get(mode="fill", fill_value=1),
    lambda x: jax.nn.relu(x),
    lambda x: jax.nn.relu6(x),
    lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    lambda x: lax.cond(x[0] > 0, jnp.cos, jnp.sin, x),
]


def test_programs_that_differ_in_anything_are_spelled_differently():
    texts = [spelled(function) for function in ALIKE]
    assert texts == [spelled(function) for function in ALIKE]
    texts += [spelled(ALIKE[0], np.ones(9, "f4")), spelled(ALIKE[0], np.ones(5, "f2"))]
    assert len(set(texts)) == len(texts)


def test_what_text_cannot_show_has_no_spelling(monkeypatch):
    with pytest.raises(Unspellable):
        spelled(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    monkeypatch.setitem(table.REGISTERED, lax.sin_p, lambda step, x, **_: step.bind(x.array))
    with pytest.raises(Unspellable, match="sin"):
        spelled(lambda x: jnp.sin(x))


def test_the_key_follows_jaxs_settings():
    with jax.default_matmul_precision("highest"):
        inside = stored.environment()
    assert stored.environment() == stored.environment() != inside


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


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_directory_that_others_can_write_to_is_refused(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(PermissionError, match=r"other users can write to .*chmod go-w"):
        sb.enable_disk_cache(tmp_path)


def test_a_new_directory_is_private_and_a_replaced_lowering_rule_is_seen(tmp_path):
    program = """
        import sys, jax, numpy as np, shapebuckets as sb
        from jax.interpreters import mlir
        if sys.argv[2] == "replaced":
            mlir.register_lowering(jax.lax.sin_p, mlir.lower_fun(lambda x, **_: x + 5, False))
        sb.enable_disk_cache(sys.argv[1])
        print(sb.bucketed({"x": "n"})(lambda x: jax.numpy.sin(x).sum())(np.zeros(3)))
    """
    said = [run_python(program, tmp_path / "new", rule).stdout for rule in ("own", "replaced")]
    assert ([*map(float, said)], (tmp_path / "new").stat().st_mode & 0o777) == ([0, 15], 0o700)


def test_an_entry_is_found_under_another_name(tmp_path):
    program = """
        import sys, numpy as np, prometheus_client, shapebuckets as sb
        sb.enable_disk_cache(sys.argv[1])
        for name in ("run", "renamed"):
            (f := sb.bucketed({"x": "n"}, name=name)(lambda x: x.mean()))(np.ones(3))
            value = prometheus_client.REGISTRY.get_sample_value
            print(value("shapebuckets_disk_hits_total", {"function": name}))
    """
    assert [*map(float, run_python(program, tmp_path).stdout.split())] == [0, 1]


CHECKED = """
    import json, sys
    import numpy as np, shapebuckets as sb
    from shapebuckets._engine.methods import checks

    sb.enable_disk_cache(sys.argv[1])
    compared, compare = [], checks.first_difference
    checks.first_difference = lambda *args: compared.append(1) or compare(*args)

    def total(x):
        n = x.shape[0]
        return x.sum() * 2 if type(n) is int and n > LIMIT else x.sum()

    for LIMIT in map(int, sys.argv[2:]):
        f = sb.bucketed({"x": "n"})(lambda x: total(x))
        f.warmup(np.ones(3), max_sizes={"n": 16})
        print(json.dumps([[float(f(np.ones(n))) for n in (3, 12)], bool(compared)]))
"""


def test_a_restart_compares_no_traces_again_but_sees_a_global_that_only_one_bucket_reads(tmp_path):
    def restart(*limits):
        return [*map(json.loads, run_python(CHECKED, tmp_path, *limits).stdout.splitlines())]

    assert restart(99) == [[[3, 12], True]]
    assert restart(99, 8) == [[[3, 12], False], [[3, 24], True]]


@pytest.mark.parametrize("kind", [np.asarray, jax.device_put])
@pytest.mark.parametrize("length", [3, 5000])
def test_an_agreement_does_not_outlive_a_closed_over_array(kind, length, monkeypatch):
    def total(for_ints, for_symbols):
        def function(x):
            return (x.sum() * (for_ints if type(x.shape[0]) is int else for_symbols))[-1]

        return sb.bucketed({"x": "n"})(function)(np.ones(5, "f4"))

    monkeypatch.setattr(checks, "_record", record := set())
    ones, same, twos = (kind(np.full(length, value, "f4")) for value in (1, 1, 2))
    assert [total(ones, ones), total(ones, same), total(twos, twos)] == [5, 5, 10]
    assert record
    assert [total(twos, ones), total(ones, twos)] == [10, 5]
