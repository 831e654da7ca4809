"""A worker's page in a real browser: directly, behind a path prefix, and on Ray."""

import contextlib
import http.server
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from browser import figure, needs, new_page
from playwright.sync_api import expect
from workers import body_of, command, pool_inputs, running, streaming_targets, targets

pytestmark = needs("chromium")
TOKEN = "s3cret"


@pytest.fixture(scope="module")
def worker():
    options = "--allow-fallback", "--max-batch", 1
    models = *targets("pool", "exact", "letters"), *streaming_targets("tokens")
    with running(*models, *options, token=TOKEN) as worker:
        yield worker


@pytest.fixture
def page(browser):
    with new_page(browser, http_credentials={"username": "", "password": TOKEN}) as page:
        yield page


def send_traffic(worker):
    for n in (9, 17, 18, 33) * 30:
        assert worker.infer("pool", **pool_inputs(n))[0] == 200


def test_neither_a_warm_up_nor_a_mistyped_password_is_traffic(worker, browser, page):
    wrong = {"username": "", "password": "typo"}
    with new_page(browser, http_credentials=wrong) as stranger:
        for path in ("/dashboard", "/dashboard/data", "/favicon.ico", "/metrics"):
            response = stranger.goto(worker.url + path)
            assert (response.status, ".py" in response.text()) == (401, False)
    assert worker.metric("requests_total") == worker.metric("lookups_total") == 0
    assert worker.metric("fallbacks_total") == worker.metric("padded_elements_total") == 0
    page.goto(f"{worker.url}/dashboard")
    expect(page.locator("[data-key=errors]")).to_contain_text("0 requests")
    expect(page.locator("[data-key=compiling]")).to_contain_text(re.compile("No.*in warm-up"))
    expect(page.locator(".advice")).to_contain_text("Nothing stands out")


def test_a_stuck_model_is_named_with_how_long_until_its_run_ends(page, tmp_path):
    options = "--max-run-seconds", 2
    with ThreadPoolExecutor(1) as pool, running(*targets("hanging"), *options) as worker:
        slow = pool.submit(worker.infer, "hanging", file=str(tmp_path / "gate"))
        page.goto(worker.url)
        first = page.locator(".advice li").first
        expect(first).to_contain_text(
            re.compile(r"hanging has been stuck on one run for [2-9]\.\d\ss")
        )
        expect(first).to_contain_text("raise --max-run-seconds")
        (tmp_path / "gate").touch()
        assert slow.result()[0] == 200
        expect(page.locator(".advice")).to_contain_text("Nothing stands out")


def test_the_pages_numbers_equal_the_metrics_and_move_with_traffic(worker, page):
    def total(name):
        return worker.metric(f"{name}_total")

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{worker.url}/dashboard")
    for _ in range(2):
        send_traffic(worker)
        assert worker.infer("exact", x=np.ones(5, "f4"))[0] == 200
        hits, calls, requests = map(total, ["hits", "lookups", "requests"])
        padded, useful = total("padded_elements"), total("useful_elements")
        expect(page.get_by_text(f"{hits / calls:.1%} of {calls:,.0f} calls")).to_be_visible()
        expect(page.get_by_text(f"{requests:,.0f} in all")).to_be_visible()
        for name, text in [
            ("waste", f"{padded / (padded + useful):.1%}"),
            ("compiles", f"{total('process_compiles'):.0f}"),
            ("traces", f"{total('traces'):.0f}"),
            ("errors", "0.0%"),
        ]:
            expect(figure(page, name)).to_have_text(text)
    # This model is so cheap that its padding costs next to nothing.
    expect(page.locator("#function-project")).to_contain_text("No other ladder would save much")
    tune, env = ("tune", worker.url), {"SHAPEBUCKETS_TOKEN": TOKEN}
    assert "decorator of project" not in command(*tune, env=env).stdout
    assert "best    [8, 9, 16, 18, 32, 33, 64]" in command(*tune, "--power", 1, env=env).stdout
    expect(page.locator("h2", has_text="<img")).to_have_text("<img src=x onerror=console.error(1)>")
    expect(page.locator(".fallback code").last).to_contain_text("# <b>bold</b>")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    page.set_viewport_size({"width": 320, "height": 700})
    assert (len(backgrounds), page.evaluate("document.documentElement.scrollWidth")) == (2, 320)
    assert all(url.startswith(worker.url) for url in requested)


def test_failures_are_on_the_first_screen_by_status(worker, page):
    for _ in range(20):
        assert worker.infer("letters", text="crash")[0] == 500
    for _ in range(3):
        assert worker.infer("no-such-model", x=1)[0] == 404
    assert worker.request("/v2/models/pool/infer", {}, {"Authorization": "Bearer no"})[0] == 401
    page.goto(f"{worker.url}/dashboard")
    card = page.locator("[data-key=errors]")
    expect(card).to_contain_text("20 × 500, 3 × 404, 1 × 401.")
    expect(card).to_have_class(re.compile("bad"))
    expect(card).to_be_in_viewport(ratio=1)
    expect(page.locator(".advice")).to_contain_text("1 request got 401. Check the clients' token.")


def test_requests_that_are_too_large_slow_or_oddly_encoded_get_advice(page):
    options = "--max-body-bytes", 100, "--max-queue-seconds", 0.5
    with running(*targets("pool"), *options) as worker:
        page.goto(worker.url)
        for status, headers, flag in [
            (413, {"Content-Length": "101"}, "raise --max-body-bytes"),
            (415, {"Content-Encoding": "br"}, "compress with gzip or deflate"),
            (408, {"Content-Length": "50"}, "raise --max-queue-seconds"),
        ]:
            with contextlib.closing(worker.connect()) as connection:
                connection.request("POST", "/v2/models/pool/infer", b"{}", headers)
                assert connection.getresponse().status == status
            expect(page.locator(".advice li", has_text=f"got {status}")).to_contain_text(flag)
            expect(figure(page, "errors")).to_have_text("100.0%")


def test_a_stream_shows_its_timings_and_that_it_is_running(worker, page):
    body = body_of(start=1, count=60) | {"parameters": {"stream": True, "seconds": 0.3}}
    page.goto(f"{worker.url}/dashboard")
    with worker.events("/v2/models/tokens/infer", body) as events:
        expect(figure(page, "running")).to_have_text("1")
        expect(figure(page, "first-token")).to_have_text(re.compile(r"\d"))
        expect(figure(page, "per-token")).to_have_text(re.compile(r"\d"))
        assert "outputs" in next(events)
    expect(figure(page, "running")).to_have_text("0")


@contextlib.contextmanager
def proxy_to(worker, prefix):
    """Strips the prefix, as an ingress does, and rewrites nothing in the answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            with contextlib.closing(worker.connect()) as connection:
                connection.request("GET", self.path.removeprefix(prefix), None, self.headers)
                response = connection.getresponse()
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response.read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("path", ["/", "/dashboard", "/dashboard/"])
def test_each_way_in_asks_for_the_password_and_works_behind_a_prefix(worker, page, path):
    with proxy_to(worker, "/team/embed") as url:
        page.goto(url + path)
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.get_by_role("heading", name="project")).to_be_visible()
        assert page.url.startswith(f"{url}/dashboard")
        page.close()


@pytest.mark.ray
def test_on_ray_the_page_stays_with_one_replica(page):
    options = "--ray", "--replicas", 2, "--max-batch", 1
    with running(*targets("count"), *options, token=TOKEN) as proxy:
        page.goto(proxy.url)
        process = page.locator("#process")
        expect(process).to_contain_text("One replica of several")
        first = process.inner_text()
        for _ in range(8):
            assert proxy.infer("count", start=1, count=2)[0] == 200
            page.evaluate("askTheSameProcess().then(({ data }) => { shown = data; render(); })")
            assert process.inner_text() == first
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.get_by_role("heading", name="count_from")).to_be_visible()
