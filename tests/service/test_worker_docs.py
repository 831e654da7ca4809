import dataclasses
import json
import re

import numpy as np
import typer
from helpers import ROOT, run_python, snippets
from workers import running

from shapebuckets_service import cli
from shapebuckets_service.worker.hosting.sizes_file import SizesFile
from shapebuckets_service.worker.settings import Settings

PAGE = ROOT / "docs/worker.md"


def test_the_model_and_the_client_run_and_the_metrics_are_all_documented(tmp_path):
    model, client, _ = snippets(PAGE, "python")
    (tmp_path / "models.py").write_text(model)
    with running(f"{tmp_path}/models.py:model", "--max-batch", 2) as worker:
        printed = run_python(client.replace("127.0.0.1:8000", worker.address)).stdout
        names = re.findall(r"# TYPE shapebuckets_(\w+)", worker.request("/metrics")[1].decode())
    assert [round(float(x), 3) for x in printed.strip("[]\n").split()] == [1, 1, 1]
    documented = (ROOT / "docs/metrics.md").read_text()
    assert [n for n in names if f"`{n}`" not in documented and not n.endswith("_created")] == []


def test_the_model_with_no_decorator_is_served(tmp_path):
    (tmp_path / "models.py").write_text(snippets(PAGE, "python")[-1])
    with running(f"{tmp_path}/models.py:model") as worker:
        _, answer = worker.infer("peaks", x=np.float32([0, 4, 1, 3]))
    assert answer["outputs"][0]["data"] == [2, 1]


def test_the_generator_streams(tmp_path):
    page = ROOT / "docs/batching.md"
    (tmp_path / "models.py").write_text(*snippets(page, "python"))
    body = json.loads(re.search(r"-d '(.*)'", *snippets(page, "sh"), re.DOTALL)[1])
    with (
        running(f"{tmp_path}/models.py:model", "--max-batch", 2) as worker,
        worker.events("/v2/models/forecast/infer", body) as events,
    ):
        assert [event["outputs"][0]["data"] for event in events] == [[3], [4]]


def test_the_documented_flags_are_the_real_ones_with_their_defaults():
    root = typer.main.get_command(cli.app)
    commands = root, root.commands["serve"], root.commands["tune"]
    real = {flag for command in commands for p in command.params for flag in p.opts}
    text = PAGE.read_text() + (ROOT / "docs/deploying.md").read_text()
    documented = set(re.findall(r"--[a-z][a-z-]+", text))
    assert documented == {flag for flag in real if flag.startswith("--")}
    for name, default in dataclasses.asdict(Settings()).items():
        if name.startswith("max_"):
            assert re.search(rf"`--{name.replace('_', '-')}`.*\b{default:.0f}\b", PAGE.read_text())


def test_the_sizes_file_is_one_that_the_worker_reads(tmp_path):
    (text,) = snippets(PAGE, "json")
    (tmp_path / "sizes.json").write_text(text)
    SizesFile(tmp_path).save()
    assert json.loads((tmp_path / "sizes.json").read_text()) == json.loads(text)
