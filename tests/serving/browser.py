"""Fixtures for tests in a real browser, which test modules import."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--no-proxy-server"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser, request):
    """A page that fails the test on a script error or a cross-origin request. Its parameter is `new_page` options."""
    page, errors, urls = browser.new_page(**getattr(request, "param", {})), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    origin = page.evaluate("location.origin")
    page.close()
    assert not errors and all(url.startswith((f"{origin}/", f"blob:{origin}/", "data:")) for url in urls)
