"""Programs that serve the dashboard, and that a test steps through."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap

DESKTOP, PHONE = {"width": 1200, "height": 800}, {"width": 320, "height": 700}
INTERPRETER = """
import gc, json, sys, threading, warnings
import jax, jax.numpy as jnp, numpy as np, shapebuckets as sb
from shapebuckets._observe.dashboard import history
from shapebuckets._observe import ledger
from shapebuckets._observe.tally import Tally

# Compile times order the cards, so each is given the same.
Tally.compiled = lambda self, bucket, _seconds, count=Tally.compiled: count(self, bucket, 0.25)
ledger.record = lambda it, _seconds, from_disk, add=ledger.record: add(it, 0.25, from_disk)
history._SAMPLES *= 10  # or a hurried history would forget a call after nine seconds

def summing(name, dims={"x": "n"}, **options):
    return sb.bucketed(dims, name=name, **options)(lambda x: x.sum())

def costly(name, dims={"x": "n"}, **options):
    work = lambda x: jnp.sin(x.sum(range(1, x.ndim))[:, None] * np.ones(256, "f4")).sum()
    return sb.bucketed(dims, name=name, **options)(work)

def call(f, sizes):
    for n in sizes:
        f(np.ones(n, "f4"))

server = sb.serve_metrics(int(sys.argv[1]))
print(server.url, flush=True)
for line in sys.stdin:
    exec(json.loads(line))
    print("done", flush=True)
"""
HURRY = "history.SAMPLE_SECONDS = 0.02"


class Script:
    """A process of its own, since the page reports on every function in one."""

    def __init__(self, process):
        self._process = process
        self.url = process.stdout.readline().strip()

    def run(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"

    def end(self):
        self._process.stdin.close()
        assert self._process.wait(60) == 0


@contextlib.contextmanager
def running_script(port=0):
    command = [sys.executable, "-c", INTERPRETER, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield Script(process)
        finally:
            process.kill()


@contextlib.contextmanager
def launched(folder, source, *options):
    """The page's address, once `python -m shapebuckets` has run this program to its end."""
    (folder / "train.py").write_text(f"{textwrap.dedent(source)}\nprint(flush=True); input()")
    command = [sys.executable, "-m", "shapebuckets", "--metrics-port", "0", *options, "train.py"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A module's fixture starts before any test has been given its own cache folder.
    env = os.environ | {"XDG_CACHE_HOME": str(folder)}
    with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as process:
        try:
            url = re.search(r"http\S+", process.stderr.readline())[0]
            assert process.stdout.readline(), process.stderr.read()
            yield url
        finally:
            process.kill()
