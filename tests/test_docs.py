"""The README and the docs, run as a reader would run them."""

import re
import runpy

import pytest
from helpers import ROOT, run_python, snippets

import shapebuckets as sb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEED_A_WORKER = "worker.md", "openai.md"  # the worker's own tests run these
RUNNABLE = [page for page in PAGES if snippets(page, "python") and page.name not in NEED_A_WORKER]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(snippets(page, "python")).replace("serve_metrics(9100)", "serve_metrics(0)")
    (tmp_path / "page.py").write_text(program)
    assert run_python("import page").stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_page_of_what_is_supported_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs/write_supported.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make docs`"


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in sb.__all__ if f"sb.{name}" not in text] == []
