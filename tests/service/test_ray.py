"""Two replicas on a real local Ray."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from workers import (
    Endpoint,
    eventually,
    is_right_for_pool,
    pool_inputs,
    running,
    targets,
    triton_inputs,
)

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
            while not stop.is_set() and len(outcomes) < 5000:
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
