"""A worker's page in a real browser: directly, behind a path prefix, and on Ray."""

import numpy as np
import pytest
from browser import chromium, figure, needs, new_page
from playwright.sync_api import expect
from workers import command, pool_inputs, running, targets

pytestmark = needs("chromium")
TOKEN = "s3cret"


@pytest.fixture(scope="module")
def worker():
    options = "--allow-fallback", "--max-batch", 1
    with running(*targets("pool", "exact", "letters"), *options, token=TOKEN) as worker:
        yield worker


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser, http_credentials={"username": "", "password": TOKEN}) as page:
        yield page


def send_traffic(worker):
    for n in (9, 17, 18, 33) * 30:
        assert worker.infer("pool", **pool_inputs(n))[0] == 200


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
            ("compiles", f"{total('compiles'):.0f}"),
            ("traces", f"{total('traces'):.0f}"),
            ("errors", "0.0%"),
        ]:
            expect(figure(page, name)).to_have_text(text)
    card = page.locator("#function-project")
    expect(card).to_contain_text("Fitted: [9, 18, 33, 64]")
    tuned = command("tune", worker.url, env={"SHAPEBUCKETS_TOKEN": TOKEN}).stdout
    assert "best    [9, 18, 33, 64]" in tuned
    assert card.locator(".paste code").inner_text() in tuned
    expect(page.locator("h2", has_text="<img")).to_have_text("<img src=x onerror=console.error(1)>")
    expect(page.locator(".fallback code").last).to_contain_text("# <b>bold</b>")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    page.set_viewport_size({"width": 340, "height": 700})
    assert (len(backgrounds), page.evaluate("document.documentElement.scrollWidth")) == (2, 340)
    assert all(url.startswith(worker.url) for url in requested)
