"""Starts real worker processes, and talks to them."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

MODELS = Path(__file__).with_name("served_models.py")
COMMAND = [sys.executable, "-m", "shapebuckets_service"]


def targets(*names):
    return [f"{MODELS}:{name}" for name in names]


def streaming_targets(*names):
    return [f"{MODELS.with_name('streaming_models.py')}:{name}" for name in names]


def command(*args, env=None, timeout=240):
    environment = {**os.environ, **(env or {})}
    arguments = [*COMMAND, *map(str, args)]
    return subprocess.run(
        arguments, capture_output=True, text=True, timeout=timeout, env=environment
    )


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("it never happened")
        time.sleep(0.05)
    return result


class Endpoint:
    def __init__(self, address, token=None, prefix=""):
        self.address, self.prefix, self.url = address, prefix, f"http://{address}{prefix}"
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=90)

    def request(self, path, body=None, headers=None):
        """The status and the body, which is parsed if it is JSON."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connect()) as connection:
            method = "GET" if body is None else "POST"
            headers = self.headers if headers is None else headers
            connection.request(method, self.prefix + path, body, headers)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    @contextlib.contextmanager
    def events(self, path, body):
        """The server-sent events, parsed. It waits for the first, and leaving disconnects."""
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST", self.prefix + path, json.dumps(body), self.headers)
            with connection.getresponse() as response:
                assert response.headers.get_content_type() == "text/event-stream", response.read()
                yield (json.loads(x.removeprefix(b"data: ")) for x in response if x.strip())

    def infer(self, model, **inputs):
        return self.request(f"/v2/models/{model}/infer", body_of(**inputs))

    def client(self, **options):
        return triton.InferenceServerClient(self.address, **options)

    def is_listening(self):
        with contextlib.suppress(OSError):
            return self.request("/v2/health/live")[0] == 200
        return False

    def samples(self, name, **labels):
        """The series that have these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        return (
            sample
            for family in families
            for sample in family.samples
            if sample.name in (name, f"shapebuckets_{name}")
            and labels.items() <= sample.labels.items()
        )

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    def compiles(self):
        return self.metric("compiles_total") + self.metric("unbucketed_compiles_total")


class Worker(Endpoint):
    def __init__(self, process, log_file, token):
        self.process, self._log_file = process, log_file
        address, prefix = self.wait_for_log(r"listening on http://([\w.:]+)([\w/]*)").groups()
        super().__init__(address, token, prefix)

    @property
    def log(self):
        """The lines that are complete."""
        written = self._log_file.read_bytes()
        return written[: written.rfind(b"\n") + 1].decode()

    def wait_for_log(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None, 300)
        assert re.search(pattern, self.log), self.log
        return re.search(pattern, self.log)

    def stop(self):
        self.process.terminate()
        return self.process.wait(90)


@contextlib.contextmanager
def running(*args, token=None, subcommand="serve", until="INFO ready", env=None, port=0):
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*COMMAND, subcommand, *map(str, args), "--port", str(port)]
        environment = {**os.environ, "SHAPEBUCKETS_TOKEN": token or "", **(env or {})}
        with subprocess.Popen(arguments, stdout=log, stderr=log, env=environment) as process:
            try:
                worker = Worker(process, Path(log.name), token)
                worker.wait_for_log(until)
                yield worker
                worker.stop()
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                process.kill()


def _array(value):
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def body_of(**inputs):
    arrays = {name: _array(value) for name, value in inputs.items()}
    return {
        "inputs": [
            {
                "name": name,
                "datatype": np_to_triton_dtype(array.dtype),
                "shape": array.shape,
                "data": array.ravel().tolist(),
            }
            for name, array in arrays.items()
        ]
    }


def triton_inputs(binary=True, **inputs):
    arrays = {name: _array(value) for name, value in inputs.items()}
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in arrays.items()
    ]


def pool_inputs(n, seed=0):
    """A request for the model `pool`, in small integers so that its answer is exact."""
    rng = np.random.default_rng([n, seed])
    return {
        "x": rng.integers(-9, 9, (n, 3)).astype("f4"),
        "bias": rng.integers(-9, 9, n).astype("f4"),
    }


def is_right_for_pool(inputs, answer):
    rows = inputs["x"] @ np.arange(6).reshape(3, 2) + inputs["bias"][:, None]
    got = {output["name"]: output["data"] for output in answer["outputs"]}
    return got["rows"] == rows.ravel().tolist() and np.allclose(
        got["mean"], rows.mean(0), atol=1e-4
    )
