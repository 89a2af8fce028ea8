"""What the console shows of a server that is busy, loading, frozen, dead or replaced."""

import hashlib
import re
import signal
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from browser import (
    ask,
    button,
    field,
    last_reply,
    make_replies_endless,
    process,
    ready_url,
    say,
    screenshot,
    sent_by,
    wait_for_reply,
    wait_until_ready,
)
from conftest import TINY, post, serving
from playwright.sync_api import expect

pytest_plugins = ["browser"]

WITHIN_SECONDS = {"timeout": 10_000}


def test_a_real_reply_streams_moves_the_charts_survives_a_reload_and_can_be_stopped(visit, url, model):
    with visit(url) as page:
        expect(field(page, "Model")).to_contain_text(Path(model).name)
        field(page, "Temperature").fill("0")
        field(page, "Max tokens").fill("12")
        request = ask(page, "What is the capital of France?")
        expect(page.locator(".timings")).to_contain_text(re.compile(r"first token .* ms · .* tokens/s"))
        same = {"messages": request["messages"], "max_tokens": 12, "temperature": 0}
        expected = post(f"{url}/v1/chat/completions", same)["choices"][0]["message"]["content"]
        expect(page.locator(".markdown")).to_have_text(expected)

        make_replies_endless(page)
        say(page, "Tell me about it.")
        for chart in [r"Outputpeak [1-9]", r"1 running", r"[1-9]% in use"]:
            expect(page.locator("#charts")).to_contain_text(re.compile(chart))
        # Another tab shows only what has been saved.
        other = page.context.new_page()
        other.goto(page.url)
        expect(last_reply(other).locator(".markdown")).not_to_be_empty()
        other.close()
        page.reload()
        expect(last_reply(page)).to_contain_text("This reply is unfinished")
        expect(last_reply(page).locator(".markdown")).not_to_be_empty()

        button(last_reply(page), "Regenerate").click()
        expect(last_reply(page).locator(".timings")).to_contain_text("first token")
        button(page, "Stop").click()
        expect(last_reply(page)).to_contain_text("Stopped.")
        expect(field(page, "Message")).to_be_focused()
        expect(page.locator("#charts")).to_contain_text("0 running")


def test_the_prompt_chart_rises_while_a_long_prompt_is_read(visit, url):
    with visit(url) as page:
        rate = page.locator("figure", has_text="Prompts").locator(".latest")
        expect(rate).to_have_text("0 tokens/s")
        say(page, f"{time.time()} " + "word " * 7000)
        expect(rate).to_have_text(re.compile(r"^[1-9]"))
        assert last_reply(page).locator(".outcome").text_content() == "Waiting for the first token…"
        button(page, "Stop").click()


def test_a_frozen_killed_or_replaced_server_is_shown_and_the_page_recovers(visit):
    with process(TINY / "llama3") as first, visit(url := ready_url(first)) as page:
        health = page.locator("#health")
        expect(page.locator("#charts")).to_contain_text("0 running")
        first.send_signal(signal.SIGSTOP)
        expect(health).to_have_text("Not responding", **WITHIN_SECONDS)
        expect(page.locator("#charts")).not_to_contain_text("running")
        first.send_signal(signal.SIGCONT)
        expect(health).to_have_text("Ready", **WITHIN_SECONDS)

        # The server is frozen first, so that the request is certain to be in flight when it dies.
        first.send_signal(signal.SIGSTOP)
        field(page, "Max tokens").fill("4")
        say(page, "Are you there?")
        expect(last_reply(page)).to_contain_text("Waiting for the first token")
        first.kill()
        expect(health).to_have_text("Offline", **WITHIN_SECONDS)
        expect(last_reply(page)).to_contain_text("The server could not be reached.")
        expect(page.locator(".latest", has_text="no data")).to_have_count(4)
        say(page, "Hello?")
        expect(page.locator("#complaint")).to_have_text("Nothing was sent. The server is not running.")
        expect(field(page, "Message")).to_have_value("Hello?")
        screenshot(page, "offline")

        with process(TINY / "qwen3", port=url.rsplit(":")[-1]):
            wait_until_ready(page)
            assert field(page, "Model").input_value() == "qwen3"
            expect(page.locator("#server-notice")).to_be_hidden()
            expect(page.locator("#complaint")).to_be_empty()
            assert sent_by(page, button(page, "Try again").click)["model"] == "qwen3"
            expect(page.locator("main")).not_to_contain_text("could not be reached")


def test_a_reply_that_a_crash_cuts_short_is_kept(visit):
    # This model's context is long enough that an endless reply cannot end first.
    with process(TINY / "parrot") as server, visit(ready_url(server)) as page:
        wait_until_ready(page)
        make_replies_endless(page)
        say(page, "Go on.")
        expect(page.locator(".timings")).to_contain_text(re.compile(r"\d\d output"))
        server.kill()
        expect(last_reply(page)).to_contain_text("The connection to the server was lost before the reply ended.")
        expect(page.locator(".timings")).to_contain_text(re.compile(r"\d\d output"))
        expect(button(page, "Stop")).to_be_hidden()


def test_a_server_that_is_finishing_its_replies_is_shown_as_stopping(visit):
    with process(TINY / "parrot") as server, visit(ready_url(server)) as page:
        wait_until_ready(page)
        make_replies_endless(page)
        say(page, "Go on.")
        expect(page.locator(".timings")).to_contain_text("output")
        server.terminate()
        expect(page.locator("#health")).to_have_text("Stopping")
        button(page, "New chat").click()
        expect(page.locator(".turn")).to_have_count(0)
        say(page, "Hello?")
        expect(page.locator("#complaint")).to_have_text("Nothing was sent. The server is shutting down.")


def test_the_console_works_under_a_proxys_prefix_and_keeps_each_prefixs_key_apart(visit):
    with serving("--api-key", "sesame", replies=["Hello"]) as url, visit(url, "version") as page:
        prefix = re.compile(f"^{url}/(one|two)/")
        page.route(prefix, lambda route: route.fallback(url=prefix.sub(f"{url}/", route.request.url)))
        page.route(lambda asked: not prefix.match(asked), lambda route: route.abort())
        page.goto(f"{url}/one/")
        field(page, "API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(field(page, "Model")).to_be_enabled()
        ask(page, "Hi")
        expect(page.locator(".markdown")).to_have_text("Hello")
        expect(page.locator("#charts")).to_contain_text("0 running")
        page.goto(f"{url}/two/")
        expect(field(page, "Model")).to_have_text("Needs an API key")


def test_a_failed_server_is_shown_with_its_cause(visit, url):
    with visit(url) as page:
        failure = {"state": "failed", "instance": "one", "cause": "the GPU fell off the bus", "progress": None}
        page.route("**/console/status", lambda route: route.fulfill(json=failure))
        expect(page.locator("#health")).to_have_text("Failed")
        expect(page.locator("#server-notice")).to_contain_text(failure["cause"])


class SlowHub(BaseHTTPRequestHandler):
    """Serves a tiny checkpoint as a hub does, and holds back half of its weights until the server's `resume` is set."""

    def do_HEAD(self):
        file = TINY / "parrot" / self.path.rsplit("/")[-1]
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if file.is_file() else 404)
        self.send_header("x-repo-commit", "0" * 40)
        if not file.is_file():
            self.send_header("x-error-code", "EntryNotFound")
        self.send_header("etag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        half = len(content) // 2
        self.wfile.write(content[:half])
        if self.path.endswith(".safetensors"):
            self.server.resume.wait(60)
        self.wfile.write(content[half:])


def test_the_page_shows_a_models_download_and_then_chats(visit, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        hub.resume = threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        with process("tiny/parrot", "--max-seq-len", "512", port=port, env=env):
            wait_for_port(port)
            with visit(f"http://127.0.0.1:{port}") as page:
                expect(page.locator("#health")).to_have_text("Loading")
                progress = re.compile(r"Downloading model.safetensors: [\d.]+ .B of [\d.]+ .B")
                expect(page.locator("#progress-text")).to_have_text(progress)
                expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"^0\.(49|5)"))
                say(page, "Hello")
                expect(page.locator("#complaint")).to_contain_text("still loading")
                screenshot(page, "loading")

                hub.resume.set()
                wait_until_ready(page)
                expect(field(page, "Model")).to_have_value("tiny/parrot")
                page.keyboard.press("Enter")
                wait_for_reply(page)
                expect(page.locator(".timings")).to_contain_text("tiny/parrot")
        hub.shutdown()


def wait_for_port(port):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port}")
