"""Debian's Chromium, driven by Playwright, with pages that must report no error."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support import WAIT

# Without these, Chromium looks for updates and accounts on the internet.
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextlib.contextmanager
def chromium_tab():
    """Start the browser, with one tab. Skip the test where it is missing, or in CI fail it.

    `page.requests` has the URLs that the tab has asked for, and `page.errors` what has gone wrong.
    """
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=WAIT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        with contextlib.closing(browser):
            page = browser.new_page()
            page.set_default_timeout(WAIT * 1000)
            page.requests, page.errors = [], []
            page.on("request", lambda request: page.requests.append(request.url))
            page.on("pageerror", lambda error: page.errors.append(error.stack))
            page.on("console", lambda message: _note(message, page.errors))
            yield page


@contextlib.contextmanager
def as_new(page):
    """Lend the tab to a test, in which it must meet no error. A new tab costs a new process."""
    page.set_viewport_size({"width": 1280, "height": 900})
    page.emulate_media(color_scheme="light")
    page.requests.clear()
    page.errors.clear()
    yield page
    page.goto("about:blank")
    assert page.errors == []


def _note(message, errors):
    """Keep errors, such as breaches of the page's policy, other than failed requests."""
    if message.type == "error" and not message.text.startswith("Failed to load resource"):
        errors.append(message.text)
