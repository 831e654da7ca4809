"""The alerts and Grafana's queries, against a real worker and a real Prometheus."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.parse

import numpy as np
import pytest
import yaml
from browser import needs
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from helpers import ROOT, masked, normal
from prometheus_client import REGISTRY
from workers import Endpoint, eventually, pool_inputs, running, streaming_targets, targets

DASHBOARDS = ROOT / "dashboards"
GRAFANA = json.loads((DASHBOARDS / "grafana.json").read_text())
PANELS = [panel for panel in GRAFANA["panels"] if panel["type"] != "row"]


@pytest.fixture(scope="module")
def worker():
    options = "--allow-fallback", "--max-batch", 1
    with running(
        *targets("pool", "exact"), *streaming_targets("parrot"), *options, token="s3cret"
    ) as worker:
        send_traffic(worker)
        yield worker


def send_traffic(worker):
    for n in (9, 17, 18, 33) * 30:
        assert worker.infer("pool", **pool_inputs(n))[0] == 200
    assert worker.infer("exact", x=np.ones(5, "f4"))[1]["outputs"][0]["data"] == [1]
    assert worker.infer("parrot", prompt=["a"])[0] == 200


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


def filled_in(query):
    return re.sub(r"\$(instance|function)", ".+", query).replace("$__rate_interval", "5m")


def assert_panels_read(series, expected, directory):
    """Check each panel's value after ten minutes of these series, with a sample a minute."""
    queries = {panel["title"]: filled_in(panel["targets"][0]["expr"]) for panel in PANELS}
    checks = [
        {
            "expr": f"round(100 * sum({queries[title]}))",
            "eval_time": "10m",
            "exp_samples": [{"labels": "{}", "value": round(100 * value)}],
        }
        for title, value in expected.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (directory / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    command = ["promtool", "test", "rules", directory / "test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs("promtool")
def test_grafana_counts_the_first_calls_of_a_new_bucket(tmp_path):
    def scrape():
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return {
            s.name + "{" + "".join(f'{k}="{v}", ' for k, v in s.labels.items()) + 'instance="w"}': (
                s.value
            )
            for s in samples
            if s.labels.get("function") == "fresh"
        }

    f = masked(lambda x: x.sum(), name="fresh")
    f(normal(5))
    before = scrape()
    for n in [5] * 10 + [9, 17, 33]:
        f(normal(n))
    series = {
        name: f"{before[name]}x7 {value}x3" if name in before else f"_x8 {value}x3"
        for name, value in scrape().items()
    }
    series['shapebuckets_fallbacks_total{instance="w", function="fresh", reason="r"}'] = "_x8 4x3"
    expected = {"Hit rate": 10 / 13, "Hit rate by function": 10 / 13}
    assert_panels_read(series, {**expected, "Calls by bucket": 13, "Fallbacks": 4}, tmp_path)


@needs("promtool")
def test_grafana_shows_that_every_worker_is_dead(tmp_path):
    series = {
        'shapebuckets_ready{instance="w"}': "1x8 stale",
        'up{instance="w", job="shapebuckets"}': "1x8 0x2",
    }
    assert_panels_read(series, {"Workers ready": 0, "Workers down": 1}, tmp_path)
    # Over a range, Grafana would go on showing the last value that there was.
    assert all(panel["targets"][0]["instant"] for panel in PANELS if panel["type"] == "stat")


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
        query = filled_in(query)
        with contextlib.suppress(ConnectionError):
            status, answer = prometheus.request(f"/api/v1/query?query={urllib.parse.quote(query)}")
            assert status in (200, 503), answer
            return status == 200 and any(r["value"][1] != "NaN" for r in answer["data"]["result"])

    def all_have_data():
        send_traffic(worker)
        queries[:] = [query for query in queries if not has_data(query)]
        return not queries

    with prometheus_scraping(worker, tmp_path) as prometheus, contextlib.suppress(TimeoutError):
        eventually(all_have_data, 180)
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
