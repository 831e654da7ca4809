"""The README and the docs, run as a reader would run them."""

import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run_python, snippets

import shapebuckets as sb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that begins with a file's name needs a worker or another environment. These tests run it.
RUN_ELSEWHERE = {
    ("batching.md", "models.py"): "service/test_worker_docs.py",
    ("getting-started.md", "fit.py"): "project/test_docs.py",
    ("openai.md", "client.py"): "weights/test_checkpoints.py",
    ("openai.md", "flax_bert.py"): "libraries/test_worker_recipe.py",
    ("recipes.md", "generate.py"): "libraries/test_libraries.py",
    ("worker.md", "client.py"): "service/test_worker_docs.py",
    ("worker.md", "models.py"): "service/test_worker_docs.py",
}
FILE_NAME = re.compile(r"# (\w+\.py)\n")
JOB = """
import numpy as np, shapebuckets as sb
mean = sb.bucketed({"x": "n"})(lambda x: x.mean())
mean.warmup(np.ones(1), max_sizes={"n": 16})
assert float(mean(np.arange(11.0))) == 5
"""


def program(page):
    return "\n".join(each for each in snippets(page, "python") if not FILE_NAME.match(each))


@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = program(page).replace("serve_metrics(9100)", "serve_metrics(0)")
    (tmp_path / "page.py").write_text(code)
    assert run_python("import page").stderr == ""


def test_each_step_of_the_three_calls_names_code_that_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    steps = re.findall(r"\| `([\w.]+)` in `(\S+)\.py` \|", page)
    assert len(steps) == len(re.findall(r"(?m)^\| \d", page)) > 0
    for name, file in steps:
        assert callable(pkgutil.resolve_name(f"shapebuckets.{file.replace('/', '.')}:{name}"))


def test_no_python_is_left_out():
    files = {(page.name, name) for page in PAGES for name in FILE_NAME.findall(page.read_text())}
    assert files == RUN_ELSEWHERE.keys()
    for (page, _), test in RUN_ELSEWHERE.items():
        assert f"docs/{page}" in (ROOT / "tests" / test).read_text()
    languages = {each for page in PAGES for each in re.findall(r"```(\w+)", page.read_text())}
    assert languages <= {"python", "sh", "json", "text"}


def shell(folder, commands):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(folder / "home")}
    options = {"cwd": folder, "env": settings, "text": True}
    return subprocess.check_output(["sh", "-ec", commands], stderr=subprocess.STDOUT, **options)


def test_getting_started_gives_the_reports_that_it_shows(tmp_path):
    page = ROOT / "docs/getting-started.md"
    (tmp_path / "fit.py").write_text(snippets(page, "python")[0])
    watched, bucketed, checked = (shell(tmp_path, each) for each in snippets(page, "sh"))
    assert all("1.00 2.00 3.00" in each for each in (watched, bucketed, checked))
    for shown, said in zip(snippets(page, "text"), (watched, bucketed), strict=True):
        facts = re.findall(r"\d+ compiles took|fit\.py:\d+: \w+ \w+|(?:changed|fix): .*", shown)
        assert len(facts) > 0
        assert [each for each in facts if each not in said] == []


def test_a_shipped_cache_saves_every_compile(tmp_path):
    def report(folder, commands):
        (folder / "job.py").write_text(JOB)
        return shell(folder, commands)

    pack, unpack = snippets(ROOT / "docs/recipes.md", "sh")
    (there := tmp_path / "there").mkdir()
    assert "from disk" not in report(tmp_path, pack)
    (tmp_path / "cache.tar").rename(there / "cache.tar")
    assert report(there, unpack).startswith("shapebuckets: nothing compiled; 2 loads from disk")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_page_of_what_is_supported_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs/write_supported.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make docs`"


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in sb.__all__ if f"sb.{name}" not in text] == []
