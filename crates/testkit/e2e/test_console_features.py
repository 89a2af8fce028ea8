"""What the console renders and sends, and that it works by keyboard, on a phone and for a screen reader."""

import base64
import hashlib
import json
import math
import os
import subprocess
import sys

import openai
import pytest
from browser import (
    CHAT,
    DESKTOP,
    PHONE,
    ask,
    button,
    clipboard,
    field,
    last_reply,
    paste_file,
    say,
    screenshot,
    sent_by,
    wait_for_reply,
    wait_until_ready,
)
from conftest import TINY, post, serving
from playwright.sync_api import expect

pytest_plugins = ["browser"]

AXE = "axe-core@4.14.1"
PICTURE = (TINY / "vision/pictures/landscape.png").read_bytes()
CODE = f'def greet(name):\n    return "Hello, " + name  # {"a long line " * 12}'
MARKDOWN = f"""### A heading

Some **bold** text, `code` and [a link](https://example.com/).

if unfenced:
    keep_the_indent()

1. First
2. Second

| Name | Size |
|---|--:|
| {"wide" * 20} | 12 |

```python
{CODE}
```
"""
HOSTILE = [
    '<img src=x onerror="document.title=1"><script>document.title=1</script>',
    '<div style="position:fixed">block</div>',
    "inline <b>bold</b> <!-- comment -->",
    "![tracker](http://127.0.0.1:9/pixel.png)",
]


@pytest.fixture(scope="module")
def writer():
    with serving(replies=[MARKDOWN]) as url:
        yield url


@pytest.fixture(scope="module")
def several():
    """A text model with an adapter, an embedding model and a model that sees, all on the real engine."""
    models = [TINY / "llama3", TINY / "pooling/bert_mean", TINY / "vision/smolvlm"]
    with serving(*models, "--lora-modules", f"sql={TINY / 'adapters/all_linear'}") as url:
        yield url


@pytest.fixture(scope="module")
def axe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axe")
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, AXE], check=True)
    return (folder / "node_modules/axe-core/axe.min.js").read_text()


def test_markdown_is_rendered_and_code_is_highlighted(visit, writer):
    with visit(writer) as page:
        ask(page, "Show me")
        reply = last_reply(page)
        expect(reply.get_by_role("heading")).to_have_text("A heading")
        expect(reply.locator("strong")).to_have_text("bold")
        expect(reply.get_by_role("listitem")).to_have_text(["First", "Second"])
        expect(reply.get_by_role("cell").last).to_have_text("12")
        expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.com/")
        expect(reply.locator(".hljs-keyword")).to_have_text(["def", "return"])
        assert "if unfenced:\n    keep_the_indent()" in reply.inner_text()
        button(reply, "Copy code").click()
        assert clipboard(page) == CODE


def test_a_models_html_stays_text(visit):
    text = "\n\n".join([*HOSTILE, "[run](javascript:document.title=1) [data](data:text/html,x) [local](admin/usage)"])
    with serving(replies=[text]) as url, visit(url) as page:
        ask(page, HOSTILE[0])
        expect(page.locator(".bubble")).to_have_text(HOSTILE[0])
        expect(page.locator(".markdown p")).to_have_text([*HOSTILE, "run data local"])
        expect(page.locator(".markdown p *, .bubble *")).to_have_count(0)


def test_the_picker_offers_models_and_adapters_that_chat(visit, several):
    with visit(several) as page:
        picker = field(page, "Model")
        expect(picker.locator("option")).to_have_text(["llama3", "sql (adapter of llama3)", "smolvlm"])
        picker.select_option("sql")
        field(page, "Max tokens").fill("4")
        page.reload()
        assert ask(page, "Hi")["model"] == "sql"
        expect(page.locator(".timings")).to_contain_text("sql · ")


def test_a_pasted_image_is_kept_and_sent_to_a_model_that_sees(visit, several):
    with visit(several) as page:
        wait_until_ready(page)
        complaint = page.locator("#complaint")
        paste_file(page, "notes.pdf", "application/pdf", b"%PDF")
        expect(complaint).to_have_text("notes.pdf is not a PNG, JPEG, WebP or GIF image.")
        paste_file(page, "cut.png", "image/png", PICTURE[:20])
        expect(complaint).to_have_text("cut.png is damaged, or is not an image.")
        # This one goes through the browser's real clipboard.
        copy = """bytes => navigator.clipboard.write([
            new ClipboardItem({"image/png": new Blob([Uint8Array.from(bytes)], {type: "image/png"})}),
        ])"""
        page.evaluate(copy, list(PICTURE))
        page.keyboard.press("ControlOrMeta+V")
        button(page, "Remove image").click()
        paste_file(page, "whole.png", "image/png", PICTURE)
        expect(page.locator("#attachments img")).to_have_count(1)
        say(page, "What is this?")
        expect(complaint).to_contain_text("llama3 reads only text")

        field(page, "Model").select_option("smolvlm")
        field(page, "Max tokens").fill("4")
        page.reload()
        image, text = ask(page, "What is this?")["messages"][0]["content"]
        assert image["image_url"]["url"] == "data:image/png;base64," + base64.b64encode(PICTURE).decode()
        assert text["text"] == "What is this?"
        expect(page.locator(".timings")).to_contain_text("smolvlm · ")
        page.reload()
        expect(page.locator(".user img")).to_have_attribute("src", image["image_url"]["url"])


def test_picked_and_dropped_images_are_sent_and_outlive_another_tabs_draft(visit, several):
    with visit(several) as page:
        field(page, "Model").select_option("smolvlm")
        field(page, "Max tokens").fill("1")
        with page.expect_file_chooser() as picker:
            button(page, "Attach images").click()
        picker.value.set_files(TINY / "vision/pictures/square.png")
        drag = {"items": [], "files": [str(TINY / "vision/pictures/landscape.png")], "dragOperationsMask": 1}
        devtools = page.context.new_cdp_session(page)
        # The file is let go just as it enters another element.
        for step, x in [("dragEnter", 100), ("dragOver", 100), ("drop", 600)]:
            devtools.send("Input.dispatchDragEvent", {"type": step, "x": x, "y": 300, "data": drag})
        expect(page.locator("#attachments img")).to_have_count(2)

        other = page.context.new_page()
        other.goto(several)
        expect(other.locator("#attachments img")).to_have_count(2)
        assert len(ask(page, "Compare")["messages"][0]["content"]) == 3
        expect(other.locator("#chats a")).to_have_count(1)
        button(other, "Remove image").first.click()
        other.get_by_role("link", name="Compare").click()
        expect(other.locator(".user img")).to_have_count(2)


def test_growing_markdown_parses_only_its_end_and_looks_like_the_whole(visit, writer):
    grow = """async text => {
        const { MarkdownView } = await import("./console/markdown.js");
        const { Lexer } = await import("./console/vendor/marked.esm.js");
        const lex = Lexer.prototype.lex;
        let longest = 0;
        Lexer.prototype.lex = function (source) {
            longest = Math.max(longest, source.length);
            return lex.call(this, source);
        };
        const [grown, whole] = [new MarkdownView(), new MarkdownView()];
        for (let end = 0; end < text.length + 7; end += 7) grown.show(text.slice(0, end), true);
        Lexer.prototype.lex = lex;
        whole.show(text, false);
        return [longest, grown.element.innerHTML, whole.element.innerHTML];
    }"""
    text = f"{MARKDOWN}\n1. Loose\n\n2. list\n\n   and more\n\n"
    with visit(writer) as page:
        longest, grown, whole = page.evaluate(grow, text * 5)
        assert grown == whole
        assert longest < len(text)


def test_a_schema_constrains_the_reply_and_a_wrong_one_is_explained_at_its_field(visit, several):
    schema = {"type": "object", "properties": {"size": {"enum": ["S", "L"]}}, "required": ["size"]}
    with visit(several) as page:
        setting = field(page, "JSON schema for the reply")
        setting.fill('{"type": "nope"}')
        ask(page, "Which size?")
        expect(setting).to_be_focused()
        expect(page.locator("#response_format-problem")).to_contain_text("must be one of JSON's types")
        setting.fill(json.dumps({**schema, "additionalProperties": False}))
        sent_by(page, button(page, "Try again").click)
        assert json.loads(page.locator("code.language-json").text_content()) in [{"size": "S"}, {"size": "L"}]


def test_tokens_are_coloured_by_the_models_logprobs(visit, url):
    with visit(url) as page:
        field(page, "Colour tokens by logprob").check()
        field(page, "Temperature").fill("0")
        field(page, "Max tokens").fill("16")
        request = ask(page, "Tell me a story.")
        reply = post(f"{url}/v1/chat/completions", {**request, "stream": False, "stream_options": None})
        expected = reply["choices"][0]["logprobs"]["content"]
        tokens = page.get_by_role("listbox", name="Tokens").get_by_role("option")
        assert tokens.all_text_contents() == [token["token"] for token in expected]
        bands = [sum(math.exp(token["logprob"]) < least for least in [0.9, 0.5, 0.1]) for token in expected]
        colours = tokens.evaluate_all("all => all.map(token => getComputedStyle(token).backgroundColor)")
        expect(tokens).to_have_class([f"band-{band}" for band in bands])
        assert len(set(colours)) == len(set(bands)) > 1

        page.get_by_role("listbox", name="Tokens").focus()
        page.keyboard.press("ArrowRight")
        rivals = [json.dumps(rival["token"], ensure_ascii=False) for rival in expected[1]["top_logprobs"]]
        expect(page.locator(".token-details li code")).to_have_text(rivals)
        screenshot(page, "tokens")
        button(page, "Show token probabilities").click()
        expect(page.locator(".markdown")).to_be_visible()


def test_the_copied_curl_and_python_give_the_consoles_reply_and_hold_no_key(visit):
    awkward = 'It\'s "true" $HOME `id` \\ null é\nJSON'
    with serving(TINY / "llama3", "--api-key", "sesame") as url, visit(url) as page:
        field(page, "API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(field(page, "Model")).to_have_value("llama3")
        for label, text in {"Seed": "7", "Top k": "20", "Max tokens": "12"}.items():
            field(page, label).fill(text)
        field(page, "Colour tokens by logprob").check()
        ask(page, awkward)
        button(page, "Copy reply").click()
        reply = clipboard(page)

        def run(language, *program):
            field(page, language).check()
            button(page.get_by_role("dialog"), "Copy code").click()
            code = clipboard(page)
            assert "sesame" not in code
            env = {**os.environ, "HILT_API_KEY": "sesame"}
            return subprocess.run(program, input=code.encode(), env=env, check=True, capture_output=True).stdout

        button(page, "Code").click()
        assert json.loads(run("curl", "sh"))["choices"][0]["message"]["content"] == reply
        assert run("Python", sys.executable).decode() == f"{reply}\n"


def test_usage_is_shown_for_the_keys_tenant_and_for_all_with_the_admin_key(visit, tmp_path):
    names = ["search", "support"]
    tenants = [{"name": name, "api_key_sha256": hashlib.sha256(f"{name}-key".encode()).hexdigest()} for name in names]
    tenants[1]["requests_per_minute"] = 1
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"tenants": tenants}))
    with serving("--config", config, "--admin-key", "root-key", replies=["Hello"]) as url, visit(url) as page:
        with openai.OpenAI(base_url=f"{url}/v1", api_key="search-key") as client:
            usage = client.chat.completions.create(
                model="llama3", messages=[{"role": "user", "content": "x " * 90}]
            ).usage
        field(page, "API key").fill("support-key")
        page.keyboard.press("Enter")
        expect(field(page, "Model")).to_have_value("llama3")
        ask(page, "Hi")
        ask(page, "Too soon")
        expect(last_reply(page)).to_contain_text("Try again in")

        button(page, "Usage").click()
        expect(page.locator(".tenant th")).to_have_text(["support"])
        field(page, "Admin key").fill("support-key")
        page.keyboard.press("Enter")
        expect(field(page, "Admin key")).to_have_accessible_description("That key was refused.")
        field(page, "Admin key").fill("root-key")
        page.keyboard.press("Enter")
        expect(page.locator(".tenant th")).to_have_text(["search", "support", "All tenants"])
        figures = ["1", str(usage.prompt_tokens), "0", str(usage.completion_tokens), "0", ""]
        expect(page.locator(".tenant").first.locator("td")).to_have_text(figures)


def tab_to(page, target, key="Tab"):
    for _ in range(40):
        page.keyboard.press(key)
        if target.evaluate("target => target === document.activeElement"):
            expect(target).to_be_in_viewport()
            return
    pytest.fail(f"{key} never reaches {target}")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_keyboard_alone_is_enough_and_the_focus_is_kept(visit, writer, viewport):
    with visit(writer, viewport=viewport) as page:
        keys = page.keyboard
        message = field(page, "Message")
        wait_until_ready(page)
        expect(message).to_be_focused()
        keys.type("Two")
        keys.press("Shift+Enter")
        keys.type("lines")
        assert sent_by(page, lambda: keys.press("Enter"))["messages"][0]["content"] == "Two\nlines"

        tab_to(page, button(page, "Regenerate"), "Shift+Tab")
        sent_by(page, lambda: keys.press("Enter"))
        expect(message).to_be_focused()
        tab_to(page, button(page, "Edit"), "Shift+Tab")
        keys.press("Enter")
        expect(page.get_by_role("textbox", name="Edited message")).to_be_focused()
        keys.press("Escape")
        expect(button(page, "Edit")).to_be_focused()
        tab_to(page, button(page, "Code"))
        keys.press("Enter")
        expect(page.get_by_role("dialog")).to_be_visible()
        keys.press("Escape")
        expect(button(page, "Code")).to_be_focused()

        # A reply that arrives while the user is elsewhere must leave the focus there.
        held = []
        page.route(CHAT, lambda route: held.append(route))
        tab_to(page, message, "Shift+Tab")
        keys.type("More")
        keys.press("Enter")
        if viewport == PHONE:
            tab_to(page, button(page, "Settings and load"), "Shift+Tab")
            keys.press("Enter")
        tab_to(page, field(page, "Seed"))
        held[0].continue_()
        wait_for_reply(page)
        expect(field(page, "Seed")).to_be_focused()

        if viewport == PHONE:
            keys.press("Escape")
            tab_to(page, button(page, "Chats"), "Shift+Tab")
            keys.press("Enter")
        tab_to(page, button(page, "New chat"), "Tab" if viewport == PHONE else "Shift+Tab")
        keys.press("Enter")
        expect(page.locator(".turn")).to_have_count(0)
        expect(message).to_be_focused()
        expect(page.locator(":popover-open")).to_have_count(0)


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_view_passes_axe_in_light_and_dark_and_fits_the_width(visit, axe, viewport):
    call = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Paris"}'
    replies = [
        f"<|channel|>final<|message|>{MARKDOWN}",
        f"<|channel|>analysis<|message|>Need the tool.<|end|><|start|>assistant{call}",
    ]
    server = serving(TINY / "parrot", "--max-seq-len", "4096", "--api-key", "sesame", replies=replies)
    with server as url, visit(url, viewport=viewport) as page:
        page.evaluate(axe)

        def check(view):
            for scheme in ["light", "dark"]:
                page.emulate_media(color_scheme=scheme)
                screenshot(page, f"{view}-{viewport['width']}-{scheme}")
                # Only the contrast differs between the two schemes.
                options = {"runOnly": ["color-contrast"]} if scheme == "dark" else {}
                found = page.evaluate("async options => (await axe.run(options)).violations", options)
                assert [(rule["id"], node["html"]) for rule in found for node in rule["nodes"]] == [], (view, scheme)
            too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).map(box => box.id || box.tagName)"
            assert page.locator("html, header, #transcript, .dock, aside, nav, dialog").evaluate_all(too_wide) == []

        def open_panel(name):
            if viewport == PHONE:
                button(page, name).click()

        field(page, "API key").fill("barley")
        page.keyboard.press("Enter")
        expect(page.locator("#key-problem")).not_to_be_empty()
        check("key")
        field(page, "API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(field(page, "Model")).to_have_value("parrot")
        ask(page, "Show me some Markdown.")
        check("markdown")

        open_panel("Settings and load")
        field(page, "Colour tokens by logprob").check()
        button(page, "Add an example tool").click()
        field(page, "Seed").fill("x")
        check("settings")
        field(page, "Seed").fill("")
        ask(page, "What is the weather in Paris?")
        page.get_by_role("listbox", name="Tokens").hover()
        check("call")

        button(page, "Code").click()
        expect(page.locator("#snippet")).to_be_visible()
        check("code")
        page.keyboard.press("Escape")
        open_panel("Chats")
        if viewport == PHONE:
            check("chats")
        button(page, "Usage").click()
        expect(page.locator("#usage")).to_be_visible()
        check("usage")
