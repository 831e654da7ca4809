"""Two real processes that share a mesh. The scenarios are in `one_host.py`."""

import contextlib
import os
import socket
import subprocess
import sys

import one_host
import pytest
from helpers import ROOT


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), *sys.path]),
        "SHAPEBUCKETS_PEER_TIMEOUT": "60",
    }
    files = [tmp_path_factory.mktemp("host") / "log" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank, file in enumerate(files):
            command = [sys.executable, one_host.__file__, str(port), str(rank)]
            log = stack.enter_context(file.open("w"))
            hosts.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
            stack.callback(hosts[-1].wait)
            stack.callback(hosts[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):  # the logs show how far they got
            for host in hosts:
                host.wait(240)
    return [file.read_text() for file in files]


@pytest.mark.parametrize("name", one_host.SCENARIOS)
def test_both_processes_pass(name, logs):
    assert all(name in log.splitlines() for log in logs), "\n".join(logs)
