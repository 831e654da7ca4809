"""The compile finder, for programs that nobody has decorated."""

import re

import pytest
from browser import figure, needs, new_page
from playwright.sync_api import expect
from scripts import DESKTOP, HURRY, PHONE, launched, running_script

pytestmark = needs("chromium")

PROGRAM = """\
    import time, jax, jax.numpy as jnp, numpy as np
    step = jax.jit(lambda x: x.sum())
    unrolled = jax.jit(lambda x: sum(x[i] for i in range(len(x))))
    for n in range(9, 17):
        step(np.ones(n))  # <img src=x onerror=console.error(1)>
    time.sleep(1)
    for n in range(2, 8):
        unrolled(np.ones(n))
    for n in range(9, 13):
        jnp.tanh(np.ones(n))
        jnp.cos(np.ones(n))
    for _ in range(100_000):
        step(np.ones(16))
"""


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def page(browser, request):
    with new_page(browser, viewport=request.param) as page:
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == request.param["width"]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("watched"), PROGRAM, "--watch") as url:
        yield url


@pytest.fixture(scope="module")
def under_the_mode(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("mode"), PROGRAM) as url:
        yield url


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The second run of a program."""
    program = "import jax, numpy as np\nfor n in 3, 4: jax.numpy.cumsum(np.ones(n))"
    arguments = tmp_path_factory.mktemp("stored"), program, "--cache-dir", "cache"
    with launched(*arguments):
        pass
    with launched(*arguments) as url:
        yield url


def test_a_watched_program_gets_each_line_its_change_and_its_fix(page, watched):
    page.goto(watched)
    expect(figure(page, "compiles")).to_have_text("22")
    expect(page.locator("[data-key=avoidable]")).to_contain_text("18 compiles came from")
    row = page.locator(".finder li", has_text="train.py:5")
    for text in [
        "8 compiles",
        "step(np.ones(n))  # <img src=x onerror=console.error(1)>",
        "Changed: x: axis 0 took 8 lengths, from 9 to 16",
        "Fix: replace the jit of <lambda> (line 2) with sb.bucketed()",
    ]:
        expect(row).to_contain_text(text)
    lost = page.evaluate("shown.rows.map((row) => row.lost.seconds)")
    assert (len(lost), lost) == (4, sorted(lost, reverse=True))

    # The two eager lines have one fix, and so one piece of advice.
    expect(page.locator(".advice li")).to_have_count(3)
    page.locator(".advice li", has_text="train.py:10").get_by_text("train.py:11").click()
    expect(page.locator(".finder li", has_text="jnp.cos")).to_be_in_viewport()


def test_the_timeline_matches_a_stall_to_its_line(page, watched):
    def bars(line):
        found = page.locator(".lane", has_text=f"train.py:{line}").locator(".burst")
        return found.evaluate_all("nodes => nodes.map((node) => node.getBBox().x)")

    page.goto(watched)
    expect(page.locator(".lane")).to_have_count(4)
    assert max(bars(5)) < min(bars(8)) < min(bars(10))
    expect(page.locator(".stalls tr", has_text="train.py:5").first).to_contain_text(
        re.compile(r"\d\d:\d\d:\d\d")
    )


def test_the_mode_says_what_it_avoided_gave_back_and_could_not_mask(page, under_the_mode):
    page.goto(under_the_mode)
    # With the compiles that it made, they are the 22 of plain JAX.
    expect(figure(page, "avoided")).to_have_text("6")
    expect(figure(page, "compiles")).to_have_text("16")
    expect(figure(page, "saved")).to_have_text(re.compile(r"\d\sm?s"))
    expect(page.locator("[data-list=mode_bucket]")).to_contain_text("3 lines")
    expect(page.locator("[data-list=mode_hot] li")).to_have_text(
        ["<lambda> at train.py:13 · 1 shape"]
    )
    expect(page.locator("[data-list=mode_unmasked] li")).to_have_text(
        ["<lambda> at train.py:8 · 2 compiles, because of changing program"]
    )
    # There is no decorator to give a ladder to, and no `warmup` to call.
    expect(page.locator(".advice li")).to_contain_text(["loop with lax.scan"])
    expect(page.locator(".advice li")).to_have_count(1)
    expect(page.locator(".paste")).to_have_count(0)


def test_plain_jit_stays_on_the_page_after_its_compiles_have_ended(page):
    with running_script() as script:
        script.run(f"call(jax.jit(jnp.sum), [3, 4, 5]); gc.collect(); {HURRY}")
        page.goto(script.url)
        expect(figure(page, "compiling")).to_have_text("No")
        expect(page.locator(".finder li")).to_contain_text(["took 3 lengths"])
        expect(page.locator(".advice")).to_contain_text("Nothing stands out")


def test_a_line_that_is_slow_with_few_compiles_shows_where_its_time_goes(page):
    with running_script() as script:
        script.run(f"""
            def noisy(x):
                log.append(x.shape)
                for _ in range(20):
                    x = jnp.tanh(x)
                return x.sum()

            log, wide = [], costly("wide", {{"x": "n, _"}}, buckets=[8192])
            with sb.install():
                call(jax.jit(noisy), range(65, 110))
            wide.warmup(np.ones((8, 64), "f4"), max_sizes={{"n": 8192}})
            for _ in range(12):
                wide(np.ones((100, 64), "f4"))
            {HURRY}
        """)
        page.goto(script.url)
        expect(figure(page, "compiling")).to_have_text("No")
        expect(page.locator("[data-key=lost]")).to_contain_text(
            re.compile(r"(?=.*s to traces)(?=.*about [\d.]+\sm?s to padding)(?=.*to transfers)")
        )
        traced = page.locator(".finder li", has_text="noisy")
        for text in "45 traces", "s to traces", "Traced: at each size, because it changes a global":
            expect(traced).to_contain_text(text)
        expect(page.locator(".advice li", has_text="noisy")).to_contain_text("outside the jitted")

        # The row and the advice name the same ladder, and the row links to it.
        padded = page.locator(".finder li", has_text="the fitted ladder on its card")
        expect(padded.locator(".losses")).to_contain_text(re.compile("^Lost: about .* to padding"))
        expect(padded.get_by_role("link", name="wide")).to_be_visible()
        expect(page.locator(".advice li", has_text="wide")).to_contain_text(["Give wide"])
        expect(page.locator(".advice li")).to_have_count(2)


def test_loads_from_disk_are_not_called_compiles(page, stored):
    page.goto(stored)
    expect(page.locator("[data-key=compiling]")).to_contain_text(
        "NoNothing has compiled. 2 executables came from disk."
    )
    expect(figure(page, "compiles")).to_have_text("0")
    for place in ".finder li", "[data-key=lost]":
        expect(page.locator(place)).to_contain_text("to loads from disk")
        expect(page.locator(place)).not_to_contain_text("compile")
