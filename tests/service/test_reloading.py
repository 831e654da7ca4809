"""Versions of a model, SIGHUP, and the two processes of a worker."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from reloading import (
    SOAK_RELOADS,
    clients,
    has_ended,
    observed,
    output,
    reload,
    scale_on,
    serving,
    write_release,
)
from workers import COMMAND, Endpoint, body_of, command, eventually, running, targets

from shapebuckets_service import Model
from shapebuckets_service.errors import UserError
from shapebuckets_service.worker.catalog import Catalog
from shapebuckets_service.worker.serving import require_platform


def children(worker):
    return psutil.Process(worker.process.pid).children()


def test_a_release_that_fails_leaves_no_trace(tmp_path):
    with serving(tmp_path) as worker:
        mistakes = {
            "(": "SyntaxError",
            "1; import jax; jax.config.update('jax_enable_x64', True); exit()": "SystemExit",
            "1; import os; os.kill(os.getpid(), 9)": "ended at signal 9",
            9: "cannot serve 'm'",
        }
        for mistake, reason in mistakes.items():
            reload(worker, tmp_path, mistake, "failed")
            worker.wait_for_log(f"ERROR the reload failed.*{reason}")
            assert output(worker.infer("m", x=np.ones(4, "f4"))[1]) == 4
        eventually(lambda: len(children(worker)) == 1)
        # It imports `rare` only now, after four other releases have been in its place.
        assert output(worker.infer("lazy", x=1)[1]) == "1 1"
        reload(worker, tmp_path, 3, "done")
        assert output(worker.infer("lazy", x=1)[1]) == "3 3"
        assert worker.metric("reloads_total", result="failed") == len(mistakes)
        assert observed(worker)[4] == len(mistakes)  # with no --cache-dir


def test_what_is_open_during_a_reload_goes_on(tmp_path):
    limits = "--max-drain-seconds", 0.2, "--max-header-seconds", 0.5
    with serving(tmp_path, *limits) as worker, contextlib.ExitStack() as stack:

        def version(path):
            answer = worker.infer(path, x=1)[1]
            return answer.get("error") or (answer["model_version"], output(answer))

        assert [version("v"), version("v/versions/1.9")] == [("1.10", "1.10"), ("1.9", "1.9")]
        assert version("v/versions/2") == "v has the versions ['1.9', '1.10'], not '2'"
        assert worker.request("/v2/models/v")[1]["versions"] == ["1.9", "1.10"]
        assert output(worker.infer("lazy", x=0)[1]) == "false"
        assert not any("jaxlib" in x.path for x in psutil.Process(worker.process.pid).memory_maps())

        idle, slow = (stack.enter_context(contextlib.closing(worker.connect())) for _ in "ab")
        assert scale_on(idle) == 1
        body = json.dumps(body_of(x=np.ones(5, "f4")))
        slow.request("POST", "/v2/models/m/infer", body[:9], {"Content-Length": len(body)})
        stream = {"model": "stream", "prompt": "wait", "max_tokens": None, "stream": True}
        events = stack.enter_context(worker.events("/v1/completions", stream))
        (old,) = children(worker)

        reload(worker, tmp_path, 2)
        eventually(lambda: worker.log.count("warming m") == 2)
        assert (scale_on(idle), worker.metric("ready")) == (1, 1)
        (tmp_path / "warm").touch()
        worker.wait_for_log("INFO reloaded")
        time.sleep(1)  # past both limits, neither of which is for these connections
        assert scale_on(idle) == 2
        slow.send(body[9:].encode())
        assert (output(json.load(slow.getresponse())), scale_on(slow)) == (5, 2)
        (tmp_path / "finish").touch()
        assert [next(events)["choices"][0]["text"] for _ in "ab"] == ["1", "1"]
        eventually(lambda: has_ended(old))
        eventually(lambda: observed(worker).get(5) == 1)


def test_a_soak_across_reloads_loses_no_request_and_no_size(tmp_path):
    with serving(tmp_path, "--cache-dir", tmp_path / "cache") as worker:
        parent = psutil.Process(worker.process.pid)
        descriptors = parent.num_fds()
        with clients(worker) as seen:
            for turn in range(SOAK_RELOADS):
                reload(worker, tmp_path, 3 + turn % 2, "done")
                eventually(lambda: worker.metric("requests_total") > 20)
        assert set().union(*seen.values()) == {1, 3, 4}
        worker.wait_for_log(r"reloaded .* 2 executables \(2 from disk\)")
        sent = {n: len(scales) for n, scales in seen.items()}
        eventually(lambda: observed(worker).items() >= sent.items())
        eventually(lambda: (len(parent.children()), parent.num_fds()) == (1, descriptors))
        assert (worker.stop(), "Traceback" in worker.log) == (0, False)
    stored = json.loads((tmp_path / "cache/sizes.json").read_text())["functions"]
    assert stored["total"]["sizes"]["n"] == {str(n): calls for n, calls in sent.items()}


UNDECORATED = """
import jax, numpy as np
from shapebuckets_service import Model
total = jax.jit(lambda x: x.sum())
model = Model("m", total, {"x": np.ones(2, "f4")}, dims={"x": "n"}, max_sizes={"n": 16})
"""


def test_the_sizes_of_a_model_with_no_decorator_are_carried_over_too(tmp_path):
    def calls_at(size):
        functions = worker.request("/dashboard/data")[1]["functions"]
        return sum(dict(n["observed"]).get(size, 0) for f in functions for n in f["sizes"].values())

    (tmp_path / "plain.py").write_text(UNDECORATED)
    with running(f"{tmp_path}/plain.py:model") as worker:
        before = calls_at(11)
        assert [output(worker.infer("m", x=np.ones(11, "f4"))[1]) for _ in range(9)] == [11] * 9
        reload(worker, tmp_path, 1, "done")
        assert calls_at(11) == before + 9


@pytest.mark.parametrize("victim", ["parent", "child", None])
def test_no_process_is_left_when_it_is_ended_during_a_slow_reload(tmp_path, victim):
    with serving(tmp_path, "--cache-dir", tmp_path) as worker:
        (old,) = children(worker)
        # It never returns, and holds the GIL, so that no Python can run in that process.
        reload(worker, tmp_path, "print('hanging', flush=True) or sum(range(10**15))")
        worker.wait_for_log("hanging")
        assert worker.infer("m", x=np.ones(4, "f4"))[0] == 200
        both = children(worker)
        {"parent": worker.process.kill, "child": old.kill, None: worker.process.terminate}[victim]()
        assert worker.process.wait(20) == {"parent": -9, "child": 1, None: 0}[victim]
        eventually(lambda: all(map(has_ended, both)), 5)
        assert (len(both), worker.is_listening()) == (2, False)
    sizes = json.loads((tmp_path / "sizes.json").read_text())["functions"]["total"]["sizes"]
    assert sizes == ({} if victim else {"n": {"4": 1}})


ON_A_TERMINAL = """
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
os.login_tty(0)
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_closing_the_terminal_stops_it_unless_it_is_under_nohup(tmp_path, prefix):
    write_release(tmp_path, 1)
    log, (window, terminal) = tmp_path / "log", pty.openpty()
    serve = [*prefix, *COMMAND, "serve", f"{tmp_path}/models.py:old", "--port", "0"]
    logged = ["sh", "-c", f'exec "$@" >{log} 2>&1', "-", *serve]
    arguments = [sys.executable, "-c", ON_A_TERMINAL, *logged]
    with subprocess.Popen(arguments, stdin=terminal) as process:
        try:
            os.close(terminal)
            eventually(lambda: log.exists() and "INFO ready" in log.read_text())
            worker = Endpoint(re.search(r"http://([\w.:]+)", log.read_text())[1])
            process.send_signal(signal.SIGHUP)  # while the terminal is there, it reloads
            eventually(lambda: worker.metric("reloads_total", result="done") == 1)
            os.close(window)
            if prefix:
                eventually(lambda: worker.metric("reloads_total", result="done") == 2)
                process.terminate()
            assert (process.wait(20), worker.is_listening()) == (0, False)
        finally:
            process.kill()


VERSION = """
from shapebuckets_service import Model
def scale(x):
    {}
    return config.SCALE
model = Model("m", scale, {{"x": 1}}, version="{}")
"""


def write_versions(folder, statement):
    for version in ("1", "2"):
        (folder / version / "lib").mkdir(parents=True)
        (folder / version / "model.py").write_text(VERSION.format(statement, version))
        for name in ("config.py", "lib/config.py"):
            (folder / version / name).write_text(f"SCALE = {version}")


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import config", "config"),
        ("from lib import config", "lib.config"),
        ("import model as config", "model"),
    ],
)
def test_a_module_that_two_versions_have_is_refused_by_name(tmp_path, statement, name):
    write_versions(tmp_path, statement)
    refused = command("serve", *(f"{tmp_path}/{v}/model.py:model" for v in "12"), "--port", 0)
    assert refused.returncode == 1
    assert f"have a module {name!r}" in refused.stderr.splitlines()[-1]


def test_versions_that_are_packages_each_get_their_own_modules(tmp_path, monkeypatch):
    write_versions(tmp_path, "from . import config")
    monkeypatch.chdir(tmp_path)
    with running("1.model:model", "2.model:model") as worker:
        assert [output(worker.infer(f"m/versions/{v}", x=1)[1]) for v in "12"] == [1, 2]


def test_versions_are_in_pips_order_above_those_that_it_cannot_read():
    order = ["blue9", "blue10", "1.9", "1.10.dev1", "1.10-rc1", "1.10", "1.10.post1", "v2", "10"]
    models = [Model("m", abs, {"x": 1}, version=version) for version in sorted(order)]
    catalog = Catalog(models, lambda model: SimpleNamespace(model=model))
    assert [each.model.version for each in catalog.versions["m"]] == order


def test_a_release_that_fell_back_to_the_cpu_is_refused_unless_it_chose_it(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "config", SimpleNamespace(values={"jax_platforms": None}))
    require_platform("cpu")
    with pytest.raises(UserError, match="cannot use the TPU"):
        require_platform("tpu")
    jax.config.values["jax_platforms"] = "cpu"
    require_platform("tpu")


def test_a_worker_starts_from_what_warm_and_exit_left(tmp_path):
    options = *targets("count"), "--max-batch", 1, "--cache-dir", tmp_path / "cache"
    warmed = command("serve", *options, "--warm-and-exit")
    assert (warmed.returncode, "listening" in warmed.stderr) == (0, False)
    with running(*options) as worker:
        assert worker.metric("disk_hits_total") == worker.metric("compiles_total") > 0
    assert "needs --cache-dir" in command("serve", "--warm-and-exit").stderr
