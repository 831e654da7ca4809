"""Replicas and workers on a real local Ray."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from reloading import SOAK_RELOADS, clients, has_ended, observed, reload, serving
from workers import (
    Endpoint,
    command,
    eventually,
    is_right_for_pool,
    pool_inputs,
    running,
    streaming_targets,
    targets,
    triton_inputs,
)

pytestmark = pytest.mark.ray

CLIENTS = 4


def test_a_replica_that_is_killed_under_load_comes_back_from_the_disk_cache(tmp_path):
    options = "--ray", "--replicas", 2, "--max-batch", 2, "--cache-dir", tmp_path
    with running(*targets("pool"), *options, token="s3cret") as proxy:
        assert proxy.request("/replicas", None, {})[0] == 401
        with proxy.client() as client:
            result = client.infer(
                "pool", triton_inputs(**pool_inputs(9)), headers={**proxy.headers}
            )
            assert result.as_numpy("rows").shape == (9, 2)

        def replicas():
            status, found = proxy.request("/replicas")
            return {
                int(each["labels"]["__meta_pid"]): Endpoint(each["targets"][0], "s3cret")
                for each in (found if status == 200 else [])
            }

        def send(seed):
            outcomes = []
            while not stop.is_set() and len(outcomes) < 30_000:
                inputs = pool_inputs(len(outcomes) % 60 + 1, seed)
                status, answer = proxy.infer("pool", **inputs)
                outcomes.append(is_right_for_pool(inputs, answer) if status == 200 else None)
                stop.wait(0.01)
            return outcomes

        eventually(lambda: len(replicas()) == 2)
        before, stop = replicas(), threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(send, seed) for seed in range(CLIENTS)]
            try:
                eventually(lambda: all(r.metric("requests_total") > 20 for r in before.values()))
                os.kill(min(before), signal.SIGKILL)
                (pid,) = eventually(lambda: replicas().keys() - before.keys(), 180)
                newcomer = eventually(lambda: replicas().get(pid))
                eventually(lambda: newcomer.metric("requests_total", status="200") > 20)
            finally:
                stop.set()
        outcomes = [outcome for each in clients for outcome in each.result()]
        assert False not in outcomes
        assert outcomes.count(None) <= 2 * CLIENTS  # those that were on it when it died
        assert newcomer.metric("disk_hits_total") == newcomer.metric("compiles_total") == 8
        assert proxy.stop() == 0


CLUSTER = """
import json, sys, ray
from ray.serve.context import _get_global_client

context = ray.init("local", num_cpus=4, num_gpus=1, include_dashboard=False, log_to_driver=False)
print(context.address_info["address"], flush=True)
for _ in sys.stdin:
    print(json.dumps(_get_global_client().get_serve_details(), default=str), flush=True)
"""


@pytest.fixture
def cluster():
    """It prints its address, and then Serve's details for each line that it is sent."""
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    arguments = [sys.executable, "-c", CLUSTER]
    with subprocess.Popen(arguments, env=os.environ | on_loopback, **pipes) as process:
        process.variables = on_loopback | {"RAY_ADDRESS": process.stdout.readline().strip()}
        yield process


def assert_streams_and_notices_a_departure(worker):
    body = {"model": "parrot", "prompt": "a", "max_tokens": 10**7, "stream": True}
    with worker.events("/v1/completions", body) as events:
        assert next(events)["choices"][0]["text"] == "a"
    eventually(lambda: worker.metric("requests_total", status="499") == 1)
    eventually(lambda: worker.metric("running_sequences") == 0)
    assert worker.request("/v1/models/absent")[1]["error"]["code"] == "model_not_found"


def assert_takes_bodies_of_every_kind(worker):
    x = np.arange(10**5, dtype="f4").reshape(1, -1)
    with triton.InferenceServerClient(worker.address + worker.prefix) as client:
        squeezed = {f"{way}_compression_algorithm": "gzip" for way in ("request", "response")}
        answer = client.infer("echo", triton_inputs(FP32=x), **squeezed)
    np.testing.assert_array_equal(answer.as_numpy("FP32"), x)
    assert worker.request("/v2/models/echo/infer", iter([b'{"inputs"', b": []}"]))[0] == 200
    assert worker.request("/v2/models/echo/infer", b" " * (2**24 + 1))[0] == 413
    assert "'a b?'" in worker.request("/v2/models/a%20b%3F")[1]["error"]


def test_workers_share_a_cluster_and_restart_on_it(cluster):
    def worker(*names, gpus=0, **options):
        flags = "--ray", "--gpus-per-replica", gpus
        return running(
            *targets(*names), *streaming_targets("parrot"), *flags, env=cluster.variables, **options
        )

    def variable(worker, name):
        return worker.infer("environment", name=name)[1]["outputs"][0]["data"][0]

    with worker("environment", gpus=0.5, token="s3cret") as first:
        port = first.address.split(":")[1]
        with worker("environment", "echo", port=port) as second:
            assert second.url == f"{first.url}/2"
            assert variable(first, "XLA_PYTHON_CLIENT_MEM_FRACTION") == "0.375"
            assert variable(second, "XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
            assert (first.infer("echo")[0], second.infer("echo")[0]) == (404, 200)
            assert_streams_and_notices_a_departure(second)
            assert_takes_bodies_of_every_kind(second)
            taken = command("serve", "--ray", "--route-prefix", "/2", env=cluster.variables)
            assert "another worker is serving /2" in taken.stderr

            cluster.stdin.write("\n")
            details = cluster.stdout.readline()
            assert ("MEM_FRACTION" in details, "s3cret" in details) == (True, False)
            assert first.request("/v2", None, {})[0] == 401

            assert first.stop() == 0
            with worker("echo", port=port) as again:
                assert again.url == first.url
                assert (again.infer("echo")[0], second.infer("echo")[0]) == (200, 200)

        with worker("echo", until="warming") as starting:
            assert starting.stop() == 0


def test_a_soak_across_reloads_of_each_replica(tmp_path):
    def reload_all(scale, result, count):
        reload(proxy, tmp_path, scale)
        eventually(lambda: {r.metric("reloads_total", result=result) for r in replicas} == {count})

    with serving(tmp_path, "--ray", "--replicas", 2, "--max-drain-seconds", 2) as proxy:
        proxy.wait_for_log("ready with 2 replicas")
        eventually(lambda: len(proxy.request("/replicas")[1]) == 2)
        listed = proxy.request("/replicas")[1]
        replicas = [Endpoint(each["targets"][0]) for each in listed]
        parents = [psutil.Process(int(each["labels"]["__meta_pid"])) for each in listed]
        for path in ("/v2", "/replicas"):
            assert proxy.request(path, None, {"Origin": "https://site.example"})[0] == 403

        stream = {"model": "stream", "prompt": "wait", "max_tokens": None, "stream": True}
        with clients(proxy) as seen, proxy.events("/v1/completions", stream) as events:
            reload_all("(", "failed", 1)
            for turn in range(SOAK_RELOADS):
                reload_all(3 + turn % 2, "done", turn + 1)
                eventually(lambda: all(r.metric("requests_total") > 10 for r in replicas))
            (tmp_path / "finish").touch()
            assert [next(events)["choices"][0]["text"] for _ in "ab"] == ["1", "1"]
        assert set().union(*seen.values()) == {1, 3, 4}
        sent = {n: len(scales) for n, scales in seen.items()}
        eventually(
            lambda: sum((Counter(observed(r)) for r in replicas), Counter()) >= Counter(sent)
        )
        eventually(lambda: [len(each.children()) for each in parents] == [1, 1])

        (first,), (second,) = (each.children() for each in parents)
        first.kill()
        eventually(lambda: has_ended(parents[0]), 10)
        assert proxy.stop() == 0
        eventually(lambda: has_ended(second), 10)
