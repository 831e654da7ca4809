import contextlib
import errno
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from workers import body_of, command, eventually, running, targets

import shapebuckets as sb
from shapebuckets.hosting import Inspector
from shapebuckets_service import Model
from shapebuckets_service.errors import UserError
from shapebuckets_service.worker.hosting.loading import Selection
from shapebuckets_service.worker.hosting.sizes_file import SizesFile
from shapebuckets_service.worker.lifecycle import Worker
from shapebuckets_service.worker.messages import Observed
from shapebuckets_service.worker.settings import Settings


def has_started(gate):
    return gate.with_suffix(".started").exists()


def test_overload_departures_and_draining(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    options = "--max-queue", 2, "--max-queue-seconds", 3, "--max-batch", 1
    with running(*targets("gated"), *options) as worker, ThreadPoolExecutor(4) as pool:

        def send(gate):
            connection = worker.connect()
            connection.request(
                "POST", "/v2/models/gated/infer", json.dumps(body_of(file=str(gate)))
            )
            return contextlib.closing(connection)

        def wait_for_depth(depth):
            eventually(lambda: worker.metric("queue_depth") == depth)

        # Work for a client that has gone is dropped, whether it is waiting or running.
        with send(a):
            eventually(lambda: has_started(a))
            with send(b):
                wait_for_depth(1)
            wait_for_depth(0)
        assert worker.infer("gated", file=".")[0] == 200
        assert (worker.metric("requests_total", status="499"), has_started(b)) == (2, False)

        # While the model is busy, the queue is bounded in length and time, and health answers.
        busy = pool.submit(worker.infer, "gated", file=str(c))
        eventually(lambda: has_started(c))
        waiting = [pool.submit(worker.infer, "gated", file=".") for _ in range(2)]
        wait_for_depth(2)
        assert worker.infer("gated", file=".") == (
            429,
            {"error": "the queue is full at 2 requests (--max-queue)"},
        )
        assert worker.request("/v2/health/ready")[0] == 200
        assert [each.result()[0] for each in waiting] == [503, 503]

        accepted = pool.submit(worker.infer, "gated", file=".")
        wait_for_depth(1)
        worker.process.terminate()
        eventually(lambda: not worker.is_listening())
        c.touch()
        assert (busy.result()[0], accepted.result()[0], worker.process.wait(30)) == (200, 200, 0)


def test_it_is_live_but_not_ready_while_it_warms_and_stops_then_too():
    with running(*targets("never_warm"), until="warming") as worker:
        paths = "/v2/health/live", "/v2/health/ready", "/v2/models/never_warm/ready", "/metrics"
        assert [worker.request(path)[0] for path in paths] == [200, 503, 503, 200]
        assert worker.infer("never_warm", x=np.ones(3, "f4"))[0] == 503
        assert (worker.stop(), "INFO ready" in worker.log) == (0, False)


def test_a_lone_request_does_not_wait():
    with running(*targets("count"), "--max-batch", 2, "--max-wait-ms", 10**6) as worker:
        assert worker.infer("count", start=1, count=2)[0] == 200


def test_it_comes_back_with_its_executables_sizes_and_rungs(tmp_path):
    def dimension(worker):
        return worker.request("/dashboard/data")[1]["functions"][0]["sizes"]["n"]

    options = *targets("adaptive"), "--cache-dir", tmp_path, "--max-batch", 1
    with running(*options) as worker:
        x = np.ones(66, "f4")
        eventually(lambda: worker.infer("adaptive", x=x) and 66 in dimension(worker)["rungs"])
        assert worker.infer("adaptive", x=x)[0] == 200
        calls = worker.metric("requests_total", status="200")
        assert worker.metric("misses_total") == 0
    with running(*options) as worker:
        assert dimension(worker)["rungs"] == [8, 16, 32, 64, 66, 128]
        assert [66, calls] in dimension(worker)["observed"]
        assert worker.metric("disk_hits_total") == worker.metric("compiles_total") == 6
        tuned = command("tune", worker.url, "--rungs", 2)
        assert "keep    sb.Adaptive(budget=8)" in tuned.stdout, tuned
    stored = json.loads((tmp_path / "sizes.json").read_text())
    assert stored["functions"]["slow_mean"]["sizes"]["n"]["66"] == calls
    assert "no worker answered" in command("tune", worker.url).stderr


VERSION_1 = """{"format_version": 1, "functions": {
    "stored": {"sizes": {"n": {"70": 5}}, "learned_rungs": {"n": [70]}},
    "elsewhere": {"sizes": {"m": {"3": 1}}, "learned_rungs": {}}}}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_workers_that_share_a_sizes_file_lose_nothing(tmp_path, encoding):
    (tmp_path / "sizes.json").write_text(VERSION_1, encoding)
    files = [SizesFile(tmp_path), SizesFile(tmp_path)]
    for file in files:
        f = sb.bucketed({"x": "n"}, buckets=sb.Adaptive())(lambda x: x)
        Inspector(f).tally.name = "stored"
        file.attach(Inspector(f))
        file.begin()
        f(np.ones(70))
        assert f.stats().buckets[0].bucket == "n=70"
        file.save(), file.save()
    expected = json.loads(VERSION_1.replace('"70": 5', '"70": 7'))
    assert json.loads((tmp_path / "sizes.json").read_text()) == expected


def test_what_a_release_inherits_is_kept_and_is_not_saved_twice(tmp_path):
    key = "stored", "n", 70
    file = SizesFile(tmp_path, Observed(Counter({key: 5}), {"stored": {"n": [70]}}))
    f = sb.bucketed({"x": "n"}, buckets=sb.Adaptive())(lambda x: x)
    Inspector(f).tally.name = "stored"
    file.attach(Inspector(f))
    file.begin()
    file.add(Counter({key: 2}))
    f(np.ones(70))
    assert f.stats().buckets[0].bucket == "n=70"
    assert Inspector(f).tally.histograms() == {"n": {70: 8}}
    assert file.observed() == Observed(Counter({key: 8}), {"stored": {"n": [70]}})
    file.save()
    assert SizesFile(tmp_path).observed().sizes == {key: 1}


def test_a_damaged_sizes_file_is_kept_aside_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "sizes.json").write_text(VERSION_1[:50])
    SizesFile(tmp_path).save()
    assert [file.read_text() for file in tmp_path.glob("*.damaged-*")] == [VERSION_1[:50]]
    (tmp_path / "sizes.json").write_text('{"format_version": 2, "functions": []}')
    with pytest.raises(UserError, match="format version 2"):
        SizesFile(tmp_path)


def test_a_damaged_sizes_file_in_a_read_only_cache_is_ignored(tmp_path, monkeypatch, caplog):
    def refuse(*_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    (tmp_path / "sizes.json").write_text(VERSION_1[:50])
    monkeypatch.setattr(Path, "rename", refuse)
    assert SizesFile(tmp_path).observed().sizes == {}
    assert "is damaged" in caplog.text


def test_a_model_that_would_fall_back_is_refused_in_one_line():
    refused = command("serve", *targets("exact"), "--port", 0)
    assert refused.returncode == 1
    for part in ("cannot serve 'exact'", "iteration", "served_models.py:", "--allow-fallback"):
        assert part in refused.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (targets("inferred"), "infers its spec"),
        (targets("unlimited"), "give a largest size"),
        (targets("crowded"), "the cache holds 2"),
        (targets("pool", "pool"), "2 models are named 'pool'"),
        (targets("absent"), "no Model called 'absent'; it has .'pool'"),
        (["absent.py:model"], "there is no file"),
        (["absent.module:model"], "cannot import absent.module"),
        (["models.py"], "write FILE.py:NAME"),
    ],
)
def test_what_cannot_be_served_is_named(names, message):
    def start():
        with contextlib.closing(Worker(Selection(tuple(names)).load(), Settings())) as worker:
            worker.warm_up()

    with pytest.raises(UserError, match=message):
        start()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "a/b"}, "goes in URLs"),
        ({"example": {}}, "must name its inputs"),
        ({"bound": {"x": 1}}, "in example and in bound"),
        ({"optional": ["x"], "parameters": {"x": int}}, "in parameters, and is given already"),
        ({"optional": ["y"]}, "names 'y'"),
    ],
)
def test_a_bad_model_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Model(**{"name": "m", "function": abs, "example": {"x": 1}} | changes)
