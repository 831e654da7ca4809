"""The dashboards, against a real worker, a real Prometheus and a real browser."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.parse

import numpy as np
import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from helpers import ROOT
from playwright.sync_api import expect, sync_playwright
from workers import Endpoint, eventually, pool_inputs, running, targets

DASHBOARDS = ROOT / "dashboards"
GRAFANA = json.loads((DASHBOARDS / "grafana.json").read_text())
PANELS = [panel for panel in GRAFANA["panels"] if panel["type"] != "row"]
QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def worker():
    options = "--allow-fallback", "--max-batch", 1
    with running(*targets("pool", "exact"), *options, token="s3cret") as worker:
        send_traffic(worker)
        yield worker


def send_traffic(worker):
    for n in (9, 17, 18, 33) * 30:
        assert worker.infer("pool", **pool_inputs(n))[0] == 200
    assert worker.infer("exact", x=np.ones(5, "f4"))[1]["outputs"][0]["data"] == [1]


@needs("promtool")
def test_promtool_accepts_the_metrics_the_rules_and_their_tests(worker):
    for arguments, given in [
        ("check metrics", worker.request("/metrics")[1]),
        ("check config prometheus.yml", None),
        ("test rules alerts_test.yml", None),
    ]:
        command = ["promtool", *arguments.split()]
        done = subprocess.run(command, input=given, cwd=DASHBOARDS, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def prometheus_scraping(worker, directory):
    config = yaml.safe_load((DASHBOARDS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(DASHBOARDS / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [worker.address]
    config["scrape_configs"][0]["authorization"] = {"credentials": "s3cret"}
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=directory) as process:
        try:
            yield Endpoint(address)
        finally:
            process.kill()


@needs("prometheus")
def test_every_grafana_query_returns_data(worker, tmp_path):
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    for variable in GRAFANA["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f"count by ({label}) ({series}) unless on ({label}) vector(0)")

    def has_data(query):
        query = re.sub(r"\$(instance|function)", ".+", query).replace("$__rate_interval", "1m")
        with contextlib.suppress(ConnectionError):
            status, answer = prometheus.request(f"/api/v1/query?query={urllib.parse.quote(query)}")
            assert status in (200, 503), answer
            return status == 200 and any(r["value"][1] != "NaN" for r in answer["data"]["result"])

    def all_have_data():
        send_traffic(worker)
        queries[:] = [query for query in queries if not has_data(query)]
        return not queries

    with prometheus_scraping(worker, tmp_path) as prometheus, contextlib.suppress(TimeoutError):
        eventually(all_have_data)
    assert queries == []


def test_grafanas_sdk_reads_the_dashboard_and_drops_nothing():
    def leaves(value, path=()):
        if not isinstance(value, dict | list):
            return {(path, value)} if value is not None else set()
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, item in items for leaf in leaves(item, (*path, key))}

    register_default_plugins()
    written = json.loads(JSONEncoder().encode(Dashboard.from_json(GRAFANA)))
    assert leaves(GRAFANA) - leaves(written) == set()
    assert "__inputs" not in GRAFANA
    assert all(p["description"] and p["fieldConfig"]["defaults"]["unit"] for p in PANELS)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM) as browser:
            page = browser.new_page(http_credentials={"username": "", "password": "s3cret"})
            page.errors = []
            page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
            page.on("pageerror", lambda error: page.errors.append(error))
            expect.set_options(timeout=30_000)
            yield page


@needs("chromium")
def test_the_pages_numbers_equal_the_metrics_and_move_with_traffic(worker, page):
    def total(name):
        return worker.metric(f"{name}_total")

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{worker.url}/dashboard")
    for _ in range(2):
        send_traffic(worker)
        hits, misses, compiles, requests = map(total, ["hits", "misses", "compiles", "requests"])
        padded, useful = total("padded_elements"), total("useful_elements")
        expect(page.get_by_text(f"of {hits + misses:,.0f} calls")).to_be_visible()
        expect(page.get_by_text(f"{requests:,.0f} in all")).to_be_visible()
        for name, text in [
            ("hit-rate", f"{hits / (hits + misses):.1%}"),
            ("waste", f"{padded / (padded + useful):.1%}"),
            ("compiles", f"{compiles:.0f}"),
        ]:
            expect(page.locator(f"[data-figure={name}]")).to_have_text(text)
    expect(page.locator(".function").first).to_contain_text("Fitted: [9, 18, 33, 64]")
    expect(page.locator("h2").last).to_have_text("<img src=x onerror=console.error(1)>")
    expect(page.locator(".fallback code").last).to_contain_text("len(x)  # <b>bold</b>")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    page.set_viewport_size({"width": 340, "height": 700})
    assert (len(backgrounds), page.evaluate("document.documentElement.scrollWidth")) == (2, 340)
    assert all(url.startswith(worker.url) for url in requested)
    assert page.errors == []


SCRIPT = """
import numpy as np, shapebuckets as sb
print(sb.serve_metrics(0).url, flush=True)
input()
mean = sb.bucketed({"x": "n"}, name="mean")(lambda x: x.mean())
mean(np.ones(5)), -mean(np.ones(6))
input()
"""


@needs("chromium")
def test_any_script_has_the_page_which_says_when_there_is_no_data_or_no_process(page):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], text=True, bufsize=1, **pipes) as script:
        page.goto(script.stdout.readline().strip())
        expect(page.get_by_text("No data yet")).to_be_visible()
        script.stdin.write("\n")
        expect(page.locator("[data-figure=hit-rate]")).to_have_text("50.0%")
        expect(page.locator("[data-figure=compiling]")).to_have_text("Yes")
        expect(page.get_by_text("jit(negative)")).to_be_visible()
        assert page.errors == []
        script.stdin.write("\n")
    expect(page.get_by_role("alert")).to_contain_text("The process has gone")
