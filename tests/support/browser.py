"""Fixtures for tests in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        expect.set_options(timeout=60_000)
        yield browser


@pytest.fixture
def page(browser):
    """A page that must raise no error. `page.requests` has the addresses that it has asked for."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors = context.new_page(), []
        page.requests = []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        assert not errors
