"""The page of an ordinary script, in a real browser."""

import itertools
import re

import pytest
from browser import figure, needs, new_page
from playwright.sync_api import expect
from scripts import DESKTOP, HURRY, PHONE, launched, running_script

pytestmark = needs("chromium")
# Of any text against its card, as WCAG defines it.
LEAST_CONTRAST = """() => {
  const channels = (color) => color.match(/[\\d.]+/g).map((value) => value / 255);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const light = (rgb) => sum([0.2126, 0.7152, 0.0722].map((w, i) => w * linear(rgb[i]))) + 0.05;
  const card = channels(getComputedStyle(main.querySelector(".card")).backgroundColor);
  const opacity = (it) => (it ? getComputedStyle(it).opacity * opacity(it.parentElement) : 1);
  return Math.min(...[...main.querySelectorAll("p, h3, td, a, .figure")].map((node) => {
    const ink = channels(getComputedStyle(node).color);
    const seen = light(card.map((c, i) => c + (ink[i] - c) * opacity(node)));
    return Math.max(seen / light(card), light(card) / seen);
  }));
}"""


@pytest.fixture
def script():
    with running_script() as script:
        yield script


@pytest.fixture
def page(browser):
    with new_page(browser, permissions=["clipboard-read"]) as page:
        yield page


def test_it_stays_live_under_a_selection_and_across_a_restart(page):
    def selected():
        return page.evaluate("getSelection().toString()")

    with running_script() as script:
        page.goto(script.url)
        expect(page.get_by_text("No data yet")).to_be_visible()
        script.run("f = costly('f', buckets=[256, 999]); call(f, range(130, 141))")
        expect(page.locator(".advice")).to_contain_text(
            "the buckets [8, 16, 32, 64, 128, 140, 256] for n"
        )
        button = page.locator(".function button")
        button.click()
        pasted = page.evaluate("navigator.clipboard.readText()")
        assert pasted == selected() == "buckets=[8, 16, 32, 64, 128, 140, 256, 512, 999]"

        # A costlier function arrives, and its card goes above the one that is in use.
        script.run("g = summing('g'); call(g, [9, 17, 5000])")
        expect(page.locator("h2")).to_have_text(["g", "f"])
        script.run("call(f, [140] * 200)")
        expect(page.locator("h2")).to_have_text(["f", "g"])
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator(".function button").first).to_be_focused()
        assert selected() == pasted
    expect(page.get_by_role("alert")).to_contain_text("The process has gone")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LEAST_CONTRAST) >= 4.5

    with running_script(script.url.rpartition(":")[2]) as script:
        script.run(f"f = costly('f', {pasted}); call(f, range(130, 141))")
        expect(page.get_by_text("of 11 calls in all")).to_be_visible()
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator(".advice")).not_to_contain_text("the buckets")


def test_it_names_a_compile_while_it_runs(page, script):
    script.run("""
        is_traced = threading.Event()
        begun, go_on = threading.Semaphore(0), threading.Semaphore(0)

        def hold(event, _time, **_details):
            if event.endswith("backend_compile_duration"):
                begun.release(), go_on.acquire()

        def stray(x):
            return -x

        @sb.bucketed({"x": "n"})
        def slow(x):
            is_traced.wait()
            return x.sum()

        def work():
            call(slow, [20]), call(jax.jit(stray), [3])

        jax.monitoring.register_scalar_listener(hold)
        (thread := threading.Thread(target=work)).start()
    """)
    page.goto(f"{script.url}/dashboard/")
    card = page.locator("[data-key=compiling]")
    expect(card).to_contain_text("Yesslow is being traced")
    script.run("is_traced.set(); begun.acquire()")
    expect(card).to_contain_text(
        re.compile(r"Yesslow at <string>:\d+ is compiling for the bucket n=32")
    )
    script.run("go_on.release(); begun.acquire()")
    expect(card).to_contain_text(re.compile(r"Yesstray at <string>:\d+ is compiling \("))
    script.run(f"go_on.release(); thread.join(); {HURRY}")
    expect(figure(page, "compiling")).to_have_text("No")


def test_advice_gives_the_cause_and_goes_away_once_followed(page, script):
    script.run("""
        scaled = sb.bucketed({"x": "n"}, static_argnames="k", name="scaled")(lambda x, k: x * k)
        wide, cold = summing("wide", {"x": "n, _"}), summing("cold")
        for k in range(2, 7):
            scaled(np.ones(8), k)
        for k in range(2, 8):
            wide(np.ones((8, k)))
        call(cold, [8, 16])
    """)
    page.goto(script.url)
    advice = page.locator(".advice")
    expect(advice.locator("li")).to_have_text(
        [
            re.compile(r"1.\d\ss lost by wide at <string>:\d: name the axis of x that varies"),
            re.compile("lost by scaled at .*: if k is a size, move it to size_argnames"),
            re.compile("lost by cold at .*: calls waited for a bucket; call warmup"),
        ]
    )

    script.run("cold.warmup(np.ones(8, 'f4'), max_sizes={'n': 32})")
    expect(advice.locator("li")).to_have_count(2)
    script.run(f"scaled(np.ones(8), 2); {HURRY}")
    expect(advice).to_contain_text("Nothing stands out")


def test_the_hit_rate_is_recent_and_totals_outlive_their_function(page, script):
    script.run(f"{HURRY}; f = summing('f'); call(f, [5] * 20_000)")
    page.goto(script.url)
    expect(page.get_by_text(re.compile("Hit rate, until"))).to_be_visible()
    script.run("call(f, [9, 17])")
    expect(figure(page, "hit-rate")).to_have_text("0.0%")
    expect(page.get_by_text("99.9% of 20,002 calls in all")).to_be_visible()

    # This one lives and dies between two samples.
    script.run("call(summing('brief'), [5, 5]); del f; gc.collect()")
    expect(page.locator(".function")).to_have_count(0)
    expect(page.get_by_text("of 20,004 calls in all")).to_be_visible()
    expect(figure(page, "compiles")).to_have_text("4")
    expect(figure(page, "waste")).to_have_text("37.5%")


def test_many_functions_are_ranked_and_readable_on_a_phone(page, script):
    script.run("""
        many = [summing(f"a_function_with_a_long_name_{i}") for i in range(12)]
        for f in many:
            call(f, [7] * 50)
        close = summing("close", buckets=sb.Multiples(2))
        call(close, [100_000, 100_001, 100_003, 8] * 3)
        worst = costly("worst", {"x": "rows, columns"})
        call(worst, [(520, 130 + i) for i in range(11)])
    """)
    page.set_viewport_size(PHONE)
    page.goto(script.url)
    first = page.locator(".summary tr").nth(1).locator("td")
    expect(first).to_contain_text(["worst", "%", "90.9%", "73%"])
    expect(page.locator(".advice li", has_text="warmup")).to_contain_text(["and 11 more"])
    expect(page.locator(".advice li").nth(1)).to_contain_text("Give worst the buckets")

    table = page.locator(".summary .scroll")
    table.evaluate("node => node.scrollTo(30, 40)")
    table.get_by_role("link", name="close").dispatch_event("click")
    expect(page.get_by_role("heading", name="close")).to_be_in_viewport()
    script.run("call(many[5], [9, 17, 33])")
    expect(page.get_by_text("of 626 calls in all")).to_be_visible()
    expect(page.locator("h2").nth(2)).to_have_text("close")  # it has been overtaken
    assert table.evaluate("node => [node.scrollLeft, node.scrollTop]") == [30, 40]
    expect(page.get_by_role("heading", name="close")).to_be_in_viewport()
    expect(page.locator("#status")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    boxes = "nodes => nodes.map((node) => node.getBoundingClientRect().toJSON())"
    labels = page.locator(".function svg text").evaluate_all(boxes)
    assert len(labels) > 30
    assert all(label["left"] >= 0 and label["right"] <= 320 for label in labels)
    for a, b in itertools.combinations(labels, 2):
        assert a["top"] != b["top"] or a["right"] <= b["left"] or b["right"] <= a["left"]
    assert max(each["height"] for each in page.locator("td .whole").evaluate_all(boxes)) < 20


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_link_opens_at_its_card_and_a_long_name_can_be_read(page, script, viewport):
    name = "Model.<locals>.100% é " + "very_long_" * 12
    script.run(f"""
        many = [summing(f"f{{i}}") for i in range(4)] + [summing({name!r})]
        for f, n in zip(many, [9, 9, 9, 9, 8]):
            call(f, [n])
    """)
    page.set_viewport_size(viewport)
    page.goto(script.url)
    link = page.locator(".summary").get_by_role("link", name=name)
    assert link.evaluate("node => node.scrollWidth <= node.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    link.click()
    expect(page.get_by_role("heading", name=name)).to_be_in_viewport(ratio=1)

    address = page.url
    page.goto("about:blank")
    page.goto(address)
    expect(page.get_by_role("heading", name=name)).to_be_in_viewport(ratio=1)


def test_still_compiling_is_about_every_compile(page, script):
    card = page.locator("[data-key=compiling]")
    warm_up = "f = summing('f'); f.warmup(np.ones(8, 'f4'), max_sizes={'n': 8})"
    script.run(warm_up)
    page.goto(script.url)
    expect(card).to_contain_text(re.compile("No.*in warm-up"))
    script.run(f"call(summing('brief'), [5]); gc.collect(); {warm_up}")
    expect(card).to_contain_text("Yesbrief at")
    script.run(f"jnp.ones(3); {warm_up}")
    expect(card).to_contain_text("Yes<string>:1 compiled")


def test_following_the_advice_on_warm_up_and_the_cache_ends_the_misses(page, script):
    advice, traffic = page.locator(".advice"), "call(f, [5, 9, 17] * 2)"
    script.run(f"f = summing('f', cache=sb.Cache(2)); {traffic}")
    page.goto(script.url)
    expect(advice).to_contain_text("raise Cache(maxsize=...)")
    script.run(f"""
        assert f.stats().misses == 6
        del f; gc.collect(); ledger._entries.clear()
        f = summing('f', cache=sb.Cache(3)); {traffic}
        assert f.stats().misses == 3
    """)
    expect(advice).to_contain_text("call warmup before the first")
    script.run(f"""
        f = summing('f', cache=sb.Cache(3))
        f.warmup(np.ones(8, 'f4'), max_sizes={{'n': 17}}); {traffic}; gc.collect()
        assert f.stats().misses == 0
    """)
    expect(advice).to_contain_text("Nothing stands out")


def test_promises_are_of_the_whole_function_and_a_coarse_ladder_gets_advice(page, script):
    script.run(f"""
        both = sb.bucketed({{"x": "n", "y": "m"}}, name="both")(lambda x, y: x.sum() + y.sum())
        for m in range(130, 141):
            both(np.ones(2**20, "f4"), np.ones(m, "f4"))
        {HURRY}
    """)
    page.goto(script.url)
    advice = page.locator(".advice")
    expect(advice).to_contain_text("Nothing stands out")
    expect(page.locator("#function-both [data-key=m]")).to_contain_text("No other ladder")

    script.run("del both; gc.collect(); f = summing('f', buckets=sb.Multiples(512))")
    script.run("call(f, [10] * 3)")
    expect(advice).to_contain_text("Give f the buckets sb.Multiples(16) for n, to cut the padding")
    expect(advice).to_contain_text(re.compile("to 38% and save (under|about) 1% of the function"))
    pasted = advice.locator(".paste code").inner_text()
    script.run(f"del f; gc.collect(); f = summing('f', {pasted}); call(f, [10] * 20)")
    expect(page.locator("#function-f tr").last).to_contain_text(re.compile("n=16.*38%"))
    expect(advice).to_contain_text("Nothing stands out")


def test_a_line_that_cannot_be_masked_keeps_its_advice(page, script):
    script.run(f"""
        warnings.simplefilter("ignore")
        f = sb.bucketed({{"x": "n, n"}}, name="f")(lambda x: jnp.linalg.eigvalsh(x))
        call(f, [(n, n) for n in range(3, 8)])
        with sb.install():
            call(jax.jit(lambda x: jnp.linalg.eigvalsh(x).sum()), [(n, n) for n in range(9, 15)])
        {HURRY}
    """)
    page.goto(script.url)
    expect(figure(page, "compiling")).to_have_text("No")
    culprits = page.locator(".advice li a")
    expect(culprits).to_have_count(2)
    script.run("del f; gc.collect()")
    expect(culprits).to_have_count(1)


def test_the_advice_and_its_row_agree_on_warming_up(page, script):
    script.run("f = summing('f'); call(f, [8, 16, 32])")
    page.goto(script.url)
    for place in ".advice li", ".finder li":
        expect(page.locator(place)).to_contain_text(["call warmup before the first"])
        expect(page.locator(place)).not_to_contain_text(["none is needed"])


def test_parallel_compiles_take_no_longer_than_their_warm_up(page, tmp_path):
    program = """
        import os, pathlib, time, jax, numpy as np, shapebuckets as sb
        jax.monitoring.register_scalar_listener(
            lambda event, *_, **__: event.endswith("backend_compile_duration") and time.sleep(0.6)
        )
        f, g = (sb.bucketed({"x": "n"}, name=name)(lambda x: x.sum()) for name in "fg")
        began = time.perf_counter()
        for each in f, g:
            each.warmup(np.ones(8), max_sizes={"n": 16})
        took = time.perf_counter() - began
        summed = f.stats().compile_seconds + g.stats().compile_seconds
        pathlib.Path("times").write_text(f"{took} {summed}")
    """

    def seconds(locator):
        expect(locator.first).to_be_visible()
        found = re.findall(r"([\d.]+)\s(m?)s\b", " ".join(locator.all_inner_texts()))
        return sum(float(n) / (1000 if is_small else 1) for n, is_small in found)

    with launched(tmp_path, program, "--no-cache") as url:
        took, summed = map(float, (tmp_path / "times").read_text().split())
        if summed < took + 0.3:
            pytest.skip("the warm-up did not compile in parallel")
        page.goto(url)
        for place in [
            page.get_by_text("Warm-up took"),
            page.get_by_text("in the whole process"),
            page.locator(".finder").get_by_text("in warm-up"),
            page.locator(".summary td:nth-child(5)"),
        ]:
            assert 1.1 < seconds(place) <= took + 0.1


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_script_that_ends_leaves_its_final_figures(page, script, viewport):
    script.run("f = summing('f'); call(f, [5])")
    page.set_viewport_size(viewport)
    page.clock.install()
    with page.expect_request("**/dashboard/end"):
        page.goto(script.url)
    expect(page.get_by_text("of 1 call in all")).to_be_visible()
    # As in a hidden tab, the page polls no more.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    script.run("call(f, [9, 17, 33] * 100)")
    script.end()
    expect(page.get_by_text("of 301 calls in all")).to_be_visible()
    expect(figure(page, "compiles")).to_have_text("4")

    with page.expect_event("requestfailed"):
        page.clock.resume()
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"The process ended at \d\d:\d\d:\d\d. These are its final figures.")
    )
    expect(page.locator("#status")).to_have_text("Ended")
    expect(figure(page, "compiling")).to_have_text("No, it has ended")


def test_a_closed_server_leaves_its_last_figures_and_is_not_called_an_end(page, script):
    with page.expect_request("**/dashboard/end"):
        page.goto(script.url)
    script.run("call(summing('f'), [5] * 7); server.close()")
    expect(page.locator("#status")).to_have_text("Not answering")
    expect(page.get_by_text("of 7 calls in all")).to_be_visible()


def test_a_killed_script_is_not_said_to_be_compiling_and_its_banner_covers_nothing(page):
    def box(selector):
        return page.locator(selector).bounding_box()

    page.set_viewport_size(PHONE)
    with running_script() as script:
        script.run("""
            many = [costly(f"f{i}") for i in range(4)]
            for f in many:
                call(f, range(130, 141))
            jax.monitoring.register_scalar_listener(
                lambda event, *_, **__: "backend_compile" in event and threading.Event().wait()
            )
            threading.Thread(target=call, args=(f, [5])).start()
        """)
        page.goto(script.url)
        expect(page.locator("[data-key=compiling]")).to_contain_text("is compiling")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile(r"are from \d\d:\d\d:\d\d, and may not be its last")
    )
    expect(page.locator("main")).not_to_contain_text("is compiling")

    page.locator(".summary").get_by_role("link", name="f1").click()
    header = box("header")
    assert 0 <= box("#function-f1")["y"] - (header["y"] + header["height"]) < 30
    assert box("h1")["height"] < 30
    assert box("h1")["x"] + box("h1")["width"] <= box("#status")["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    button = box("#function-f1 button")
    assert min(button["width"], button["height"]) >= 44


def test_a_function_with_an_empty_name_has_a_card(page, script):
    script.run("""
        def nameless(x): return x.sum()
        nameless.__name__ = nameless.__qualname__ = ""
        many = [sb.bucketed({"x": "n"})(nameless) for _ in range(2)] + [summing("f")]
        for f in many:
            call(f, [5])
    """)
    page.goto(script.url)
    expect(page.locator(".function h2")).to_have_text(["(unnamed)", "(unnamed)_2", "f"])
