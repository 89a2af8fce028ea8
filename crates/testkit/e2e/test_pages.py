"""Swagger UI, and pages from other origins, in headless Chromium. The console's tests are in `test_console*.py`."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import post, serving
from playwright.sync_api import expect

pytest_plugins = ["browser"]


def test_swagger_ui_runs_a_request_with_the_key(visit):
    with serving("--api-key", "sesame", replies=["Hello"]) as url, visit(url, "docs/") as page:
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".modal-ux input").fill("sesame")
        page.locator(".modal-ux").get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()
        page.get_by_text("/v1/chat/completions").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"content": "Hello"')
        assert page.locator(".errors-wrapper").count() == 0


@pytest.mark.parametrize("is_allowed", [False, True])
def test_another_origins_page_gets_work_done_only_if_allowed(browser, tmp_path, is_allowed):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        origin = f"http://localhost:{site.server_port}"
        with serving(*["--allowed-origin", origin] * is_allowed, replies=["first", "second"]) as url:
            page = browser.new_page()
            page.goto(origin)
            body = {"prompt": "Hi"}
            # This kind of request needs no permission, since the page cannot read the reply.
            send = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => 1, () => 0)"
            page.evaluate(send, [f"{url}/v1/completions", json.dumps(body)])
            page.close()
            assert post(f"{url}/v1/completions", body)["choices"][0]["text"] == ("second" if is_allowed else "first")
        site.shutdown()
