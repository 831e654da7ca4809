"""Opens the dashboard in a real Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM) as browser:
            yield browser


@contextlib.contextmanager
def new_page(browser, **options):
    """A script's error, or a breach of the page's security policy, fails the test."""
    errors = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield page
    assert [error for error in errors if "Failed to load resource" not in error] == []


def figure(page, name):
    return page.locator(f"[data-figure={name}]")
