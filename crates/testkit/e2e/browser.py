"""Fixtures and helpers for the tests that drive headless Chromium. HILT_SCREENSHOTS names a folder for pictures.

Tests import this module before pytest loads it as a plugin. PYTEST_DONT_REWRITE keeps pytest from warning of that.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import BINARY
from playwright.sync_api import expect, sync_playwright

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 700}
CHAT = "**/chat/completions"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("HILT_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("there is no `chromium` on PATH; HILT_CHROMIUM can name one")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser, request):
    @contextmanager
    def visit(url, path="", viewport=DESKTOP, script=""):
        """The page may ask for nothing elsewhere, break none of its own rules, and throw nothing."""
        context = browser.new_context(viewport=viewport, permissions=["clipboard-read", "clipboard-write"])
        faults = []
        context.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
        context.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        context.on("weberror", lambda thrown: faults.append(thrown.error))
        context.add_init_script(script)
        page = context.new_page()
        page.goto(f"{url}/{path}")
        try:
            yield page
        finally:
            screenshot(page, request.node.name)
            context.close()
        assert not faults, faults

    return visit


def screenshot(page, name):
    if folder := os.environ.get("HILT_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


@contextmanager
def process(*args, port=0, env=None):
    """Gives `hilt serve ARGS` itself, for a test that kills or freezes it. It does not wait for the model."""
    command = [BINARY, "serve", "--port", str(port), *args]
    with tempfile.TemporaryDirectory() as data:
        environment = {**os.environ, "XDG_DATA_HOME": data, **(env or {})}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                yield server
            finally:
                server.send_signal(signal.SIGKILL)


def ready_url(server):
    return re.search(r"http://\S+", server.stdout.readline()).group()


def field(page, label):
    return page.get_by_label(label, exact=True)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def last_reply(page):
    return page.locator(".assistant").last


def wait_until_ready(page):
    expect(page.locator("#health")).to_have_text("Ready")


def wait_for_reply(page):
    expect(last_reply(page)).to_have_attribute("aria-busy", "false")


def say(page, text):
    field(page, "Message").fill(text)
    page.keyboard.press("Enter")


def sent_by(page, action):
    """The request that an action sends. This returns once its reply has ended."""
    with page.expect_request(CHAT) as sent:
        action()
    wait_for_reply(page)
    return json.loads(sent.value.post_data)


def ask(page, text):
    wait_until_ready(page)
    return sent_by(page, lambda: say(page, text))


def record_requests(page):
    requests = []
    page.on("request", lambda sent: sent.url.endswith("/chat/completions") and requests.append(sent))
    return requests


def make_replies_endless(page):
    """A reply then runs to the end of the context, so that the test can act in the middle of it."""
    endless = {"ignore_eos": True, "max_tokens": None}
    page.route(CHAT, lambda route: route.continue_(post_data={**route.request.post_data_json, **endless}))


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def paste_file(page, name, media_type, content):
    """Pastes a file into the message field, as the browser does for a copied image."""
    paste = """(field, [name, type, bytes]) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([Uint8Array.from(bytes)], name, {type}));
        field.dispatchEvent(new ClipboardEvent("paste", {clipboardData, cancelable: true}));
    }"""
    expect(field(page, "Message")).to_be_enabled()
    field(page, "Message").evaluate(paste, [name, media_type, list(content)])
