"""The console and Swagger UI, in headless Chromium. HILT_SCREENSHOTS names a folder for pictures."""

import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import TINY, post, serving
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **not bold**'
expect.set_options(timeout=60_000)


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
    def visit(url, path=""):
        """The page may ask for nothing elsewhere, break none of its own rules, and throw nothing."""
        page, faults = browser.new_page(viewport={"width": 1200, "height": 800}), []
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{url}/{path}")
        yield page
        if folder := os.environ.get("HILT_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name}.png")
        page.close()
        assert not faults

    return visit


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_real_reply_streams_moves_the_charts_and_can_be_stopped(visit, url, model):
    with visit(url) as page:
        expect(page.locator("#model")).to_contain_text(Path(model).name)
        expect(page.locator("#health")).to_have_text("Ready")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("12")
        say(page, "What is the capital of France?")
        expect(page.locator(".timings")).to_contain_text(re.compile(r"first token .* ms · .* tokens/s.*(stop|length)"))
        same = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
        expected = post(f"{url}/v1/chat/completions", {**same, "temperature": 0})["choices"][0]["message"]["content"]
        assert page.locator(".content").text_content() == expected

        expect(page.get_by_role("button", name="Send")).to_be_visible()
        page.get_by_label("Max tokens").fill("")
        # So that it cannot end before it is stopped.
        page.route(
            "**/chat/completions",
            lambda route: route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True}),
        )
        say(page, "Tell me about it.")
        for chart in [r"Outputpeak [1-9]", r"1 running", r"[1-9]% in use"]:
            expect(page.locator("#charts")).to_contain_text(re.compile(chart))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".timings").last).to_contain_text("stopped")
        expect(page.locator("#charts")).to_contain_text("0 running")


def test_reasoning_and_a_tool_call_are_shown_and_the_result_goes_back(visit):
    call = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Paris"}'
    replies = [
        f"<|channel|>analysis<|message|>Need the weather tool.<|end|><|start|>assistant{call}",
        "<|channel|>final<|message|>It is 21 degrees.",
    ]
    with serving(TINY / "parrot", "--max-seq-len", "4096", replies=replies) as url, visit(url) as page:
        page.get_by_role("button", name="Add an example tool").click()
        say(page, "What is the weather in Paris?")
        expect(page.locator(".reasoning")).to_contain_text("Need the weather tool.")
        expect(page.locator(".call")).to_have_text('get_weather{"city":"Paris"}')
        expect(page.get_by_label("The tool's result")).to_be_focused()
        page.keyboard.type("21")
        with page.expect_request("**/chat/completions") as sent:
            page.keyboard.press("Enter")
        _, asked, result = json.loads(sent.value.post_data)["messages"]
        assert result == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "21"}
        expect(page.locator(".content").last).to_have_text("It is 21 degrees.")


def test_output_is_text_and_the_key_is_asked_for(visit):
    with serving("--api-key", "sesame", replies=[MARKUP]) as url, visit(url) as page:
        say(page, MARKUP)
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        expect(page.get_by_label("Message")).to_have_value(MARKUP)
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Top p").fill("7")
        expect(page.locator("#model")).to_contain_text("llama3")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("top_p: must be from 0 to 1")
        page.get_by_label("Top p").fill("")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".content")).to_have_text(MARKUP)
        assert (page.title(), page.locator("#turns img, #turns script").count()) == ("Hilt", 0)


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
