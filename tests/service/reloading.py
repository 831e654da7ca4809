"""Models whose answers say which release they are, and clients for them."""

import contextlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from workers import body_of, eventually, running

SOAK_RELOADS = int(os.environ.get("SOAK_RELOADS", 3))
MODELS = """
import os, pathlib, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import shapebuckets as sb
from shapebuckets_service import Model
from helper import SCALE

pool = ThreadPoolExecutor(2)
total = sb.bucketed({"x": "n"}, name="total")(lambda x: SCALE * x.sum())

def wait_for(name):
    while not pathlib.Path(__file__).with_name(name).exists():
        time.sleep(0.01)

def on_a_pool(x):
    if SCALE == 2:
        wait_for("warm")
    assert SCALE != 9
    return pool.submit(total, x).result()

def repeat(prompt):
    yield {"text": str(SCALE)}
    if prompt[0] == "wait":
        wait_for("finish")
    yield {"text": str(SCALE)}

def rarely(x):
    if x == 0:
        return os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    import helper, rare
    return f"{helper.SCALE} {rare.SCALE}"

model = Model("m", on_a_pool, {"x": np.ones(2, "f4")}, max_sizes={"n": 16})
old, new = (Model("v", lambda x, v=v: v, {"x": 1}, version=v) for v in ("1.9", "1.10"))
stream = Model("stream", repeat, {"prompt": ["a"]})
lazy = Model("lazy", rarely, {"x": 0})
"""


def write_release(folder, scale):
    """The files keep their length and time, which is all that Python's bytecode goes by."""
    (folder / "models.py").write_text(MODELS)
    for name in ("helper.py", "rare.py"):
        (folder / name).write_text(f"SCALE = {scale}")
        os.utime(folder / name, (10**9, 10**9))


def serving(folder, *options):
    write_release(folder, 1)
    names = (f"{folder}/models.py:{name}" for name in ("model", "new", "old", "stream", "lazy"))
    return running(*names, "--max-batch", 1, *options)


def reload(worker, folder, scale, result=None):
    before = result and worker.metric("reloads_total", result=result)
    write_release(folder, scale)
    worker.process.send_signal(signal.SIGHUP)
    if result:
        eventually(lambda: worker.metric("reloads_total", result=result) == before + 1)


def output(answer):
    return answer["outputs"][0]["data"][0] if "outputs" in answer else answer


def scale_on(connection, n=1):
    """It fails, and does not connect again, if the worker has closed the connection."""
    connection.request("POST", "/v2/models/m/infer", json.dumps(body_of(x=np.ones(n, "f4"))))
    connection.auto_open = False
    return output(json.load(connection.getresponse())) / n


def observed(worker):
    (function,) = worker.request("/dashboard/data")[1]["functions"]
    return dict(function["sizes"]["n"]["observed"])


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def clients(worker):
    """They ask until the end, on kept connections and on new ones, and each at its own size.

    By then, the dict has the scale of every answer that each size got.
    """

    def keep_asking(n):
        with contextlib.closing(worker.connect()) as kept:
            while not stop.wait(0.003) and len(seen[n]) < 100_000:
                with contextlib.closing(worker.connect()) as fresh:
                    seen[n].append(scale_on(kept if n % 2 else fresh, n))

    stop, seen = threading.Event(), {n: [] for n in (5, 7, 11, 12)}
    with ThreadPoolExecutor(len(seen)) as pool:
        asking = [pool.submit(keep_asking, n) for n in seen]
        try:
            yield seen
        finally:
            stop.set()
    for each in asking:
        each.result()
