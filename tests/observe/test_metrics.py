import contextlib
import inspect
import urllib.error
import urllib.request
from collections import Counter

import jax
import pytest
from helpers import count_rows, masked, metric, normal
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import shapebuckets as sb
from shapebuckets._observe import totals


def test_counts_reach_the_default_registry():
    f = masked(lambda x: x.sum(), {"x": "n, _"}, name="counted", cache=sb.Cache(1))
    for n in (5, 6, 9):
        f(normal(n, 2))
    assert metric("hits_total", function="counted", bucket="n=8") == 1
    assert metric("misses_total", function="counted", bucket="n=16") == 1
    assert metric("compiles_total", function="counted", bucket="n=8") == 1
    assert metric("compile_seconds_count", function="counted") == 2
    assert metric("compile_seconds_sum", function="counted") == f.stats().compile_seconds > 0
    assert metric("evictions_total", function="counted") == 1
    assert metric("executables", function="counted") == 1
    assert metric("useful_elements_total", function="counted") == 40
    assert metric("padded_elements_total", function="counted") == 24


def test_no_exact_size_becomes_a_label():
    f = sb.bucketed({"x": "n"}, name="exactly")(count_rows)
    with pytest.warns(sb.FallbackWarning):
        [f(normal(n)) for n in (11, 12, 12)]
    assert metric("fallbacks_total", function="exactly", reason="iteration") == 3
    assert [row.bucket for row in f.stats().buckets] == ["exact"]


def test_other_compiles_are_counted_apart():
    def total():
        samples = (s for family in families() for s in family.samples)
        return sum(s.value for s in samples if s.name == "shapebuckets_unbucketed_compiles_total")

    before = total()
    masked(lambda x: x + 1)(normal(3))
    assert total() == before
    jax.jit(lambda x: x + 1)(normal(3))
    assert total() == before + 1


def test_each_compile_has_one_cause_and_a_recompile_has_its_line(monkeypatch, compiles):
    def by_cause():
        return Counter({c: metric("process_compiles_total", cause=c) for c in totals.Cause})

    monkeypatch.setattr(totals, "recompiles", {})
    f, plain, before = masked(lambda x: x.sum()), jax.jit(lambda x: x), by_cause()
    f.warmup(normal(3), max_sizes={"n": 16})
    for n in (9, 20, 21):
        f(normal(n)), plain(normal(n))
    assert by_cause() - before == {"warm_up": 2, "bucketed": 1, "first": 1, "repeat": 2}
    assert len(compiles) == 6
    (line,) = totals.recompiles
    assert line.where == f"{__file__}:{inspect.currentframe().f_lineno - 4}"
    assert metric("recompiles_total", **line._asdict()) == 2
    assert metric("recompile_seconds_total", **line._asdict()) > 0


def test_the_lines_that_are_labels_are_bounded_and_stay_text(monkeypatch):
    monkeypatch.setattr(totals, "recompiles", {totals.Line("other", "other"): totals.Total()})
    monkeypatch.setattr(totals, "MOST_LINES", 2)
    f = jax.jit(lambda x: x)
    for n in range(1, 7):
        exec(compile("f(x)", f'{"long/" * 60}"cell"\n{n}', "exec"), {"f": f, "x": normal(n)})
    samples = [s for family in families() for s in family.samples]
    found = {s.labels["where"]: s.value for s in samples if s.name.endswith("_recompiles_total")}
    assert [where[-10:] for where in found] == ["other", '"cell"\n2:1', '"cell"\n3:1']
    assert ([*found.values()], max(map(len, found))) == ([3, 1, 1], 200)


def test_the_compiles_that_the_mode_avoids_are_those_that_plain_jax_makes(compiles):
    def compiles_of_a_run():
        f, before = jax.jit(lambda x: x.sum()), len(compiles)
        [f(normal(n)) for n in [*range(9, 17)] * 2]
        return len(compiles) - before

    plain, before = compiles_of_a_run(), metric("avoided_compiles")
    with sb.install():
        under_the_mode = compiles_of_a_run()
    assert metric("avoided_compiles") - before == plain - under_the_mode > 0


def test_the_call_that_a_warm_up_makes_is_not_traffic():
    f = masked(lambda x: x.sum())
    f.warmup(normal(3), max_sizes={"n": 8}, under=jax.grad)
    assert (f.stats().calls, f.stats().waste, any(f.stats().sizes.values())) == (0, 0, False)
    jax.grad(f)(normal(3))
    assert f.stats().hits == f.stats().calls > 0


def families():
    return text_string_to_metric_families(generate_latest().decode())


def test_names_are_suffixed_on_a_clash_and_stay_text():
    name = 'a "quoted"\nname\\'
    functions = [masked(lambda x: x, name=name) for _ in range(2)]
    assert [f.stats().name for f in functions] == [name, f"{name}_2"]
    functions[0](normal(3))
    labels = {s.labels.get("function") for family in families() for s in family.samples}
    assert {name, f"{name}_2"} <= labels


def test_serve_metrics_listens_on_loopback_until_it_is_closed():
    f = masked(lambda x: x.sum(), name="served")
    f(normal(5))
    with contextlib.closing(sb.serve_metrics(0)) as server:
        assert server.url == f"http://127.0.0.1:{server.port}"
        for path, text in [
            ("metrics", b'shapebuckets_misses_total{bucket="n=8",function="served"} 1.0'),
            ("dashboard", b"<title>shapebuckets"),
            ("dashboard/data", b'"observed": [[5, 1]]'),
        ]:
            with urllib.request.urlopen(f"{server.url}/{path}") as response:
                assert text in response.read()
        with pytest.raises(OSError, match="port 0 takes any free one"):
            sb.serve_metrics(server.port)
    sb.serve_metrics(server.port).close()


@pytest.mark.parametrize(
    "headers", [{"Host": "site.example"}, {"Origin": "https://localhost.site.example"}]
)
def test_serve_metrics_refuses_another_sites_page(headers):
    with contextlib.closing(sb.serve_metrics(0)) as server:
        request = urllib.request.Request(f"{server.url}/metrics", headers=headers)
        with pytest.raises(urllib.error.HTTPError, match="403") as raised:
            urllib.request.urlopen(request)
        raised.value.close()


def test_the_series_that_rates_need_start_at_zero():
    f = masked(lambda x: x.sum(), name="unused")
    assert f.stats().methods == {}
    for name, labels in [
        ("lookups_total", {"result": "hit"}),
        ("lookups_total", {"result": "miss"}),
        ("calls_total", {"method": "template"}),
        ("traces_total", {}),
    ]:
        assert metric(name, function="unused", **labels) == 0
