"""The console's chats and settings: nothing that the user typed is lost, and nothing wrong is sent."""

import json

import pytest
from browser import (
    CHAT,
    PHONE,
    ask,
    button,
    clipboard,
    field,
    last_reply,
    paste_file,
    record_requests,
    say,
    sent_by,
    wait_for_reply,
    wait_until_ready,
)
from conftest import TINY, serving
from playwright.sync_api import expect

pytest_plugins = ["browser"]


@pytest.fixture(scope="module")
def fake():
    with serving(replies=["Hello **there**."]) as url:
        yield url


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_chats_settings_and_drafts_outlive_a_reload_back_and_the_tab(visit, fake):
    typed = {"Temperature": "0.25", "System prompt": "Be brief.", "Message": "Half a thought"}
    with visit(fake) as page:
        ask(page, "First question")
        for label, text in typed.items():
            field(page, label).fill(text)

        def check(page):
            expect(page.locator(".bubble")).to_have_text("First question")
            expect(page.locator(".markdown")).to_have_text("Hello there.")
            for label, text in typed.items():
                expect(field(page, label)).to_have_value(text)

        page.reload()
        check(page)
        page.goto(f"{fake}/version")
        page.go_back()
        check(page)
        other = page.context.new_page()
        other.goto(fake)
        other.get_by_role("link", name="First question").click()
        check(other)
        request = ask(other, "Second")
        assert contents(request) == ["Be brief.", "First question", "Hello **there**.", "Second"]
        assert request["temperature"] == 0.25


def test_chats_are_listed_searched_renamed_and_deleted(visit, fake):
    with visit(fake) as page:
        titles = page.locator("#chats a")
        ask(page, "About apples")
        field(page, "Message").fill("A draft on apples")
        button(page, "New chat").click()
        expect(field(page, "Message")).to_have_value("")
        assert contents(ask(page, "About pears")) == ["About pears"]
        button(page, "New chat").click()
        expect(page.locator(".turn")).to_have_count(0)
        field(page, "Message").fill("A new draft")
        expect(titles).to_have_text(["About pears", "About apples"])
        field(page, "Search chats").fill("APPLE")
        expect(titles).to_have_text(["About apples"])
        titles.click()
        expect(field(page, "Message")).to_have_value("A draft on apples")
        field(page, "Search chats").fill("")

        page.on("dialog", lambda dialog: dialog.accept("Fruit"))
        button(page, "Rename chat").click()
        expect(titles).to_have_text(["About pears", "Fruit"])
        expect(button(page, "Rename chat")).to_be_focused()
        button(page, "Delete chat").click()
        expect(page.locator(".turn")).to_have_count(0)
        expect(button(page, "New chat")).to_be_focused()
        expect(field(page, "Message")).to_have_value("A new draft\n\nA draft on apples")
        page.reload()
        expect(titles).to_have_text(["About pears"])


def test_two_tabs_see_each_others_chats_and_overwrite_nothing(visit, fake):
    with visit(fake) as page:
        ask(page, "Shared")
        other = page.context.new_page()
        other.goto(page.url)
        ask(other, "From the second tab")
        expect(page.locator(".bubble")).to_have_text(["Shared", "From the second tab"])

        # The first tab's request is held, so that both tabs add to the chat at once.
        held = []
        page.route(CHAT, lambda route: held.append(route))
        say(page, "Slow")
        expect(other.locator(".bubble").last).to_have_text("Slow")
        ask(other, "Quick")
        field(page, "Message").fill("First tab's draft")
        field(other, "Message").fill("Second tab's draft")
        held[0].continue_()
        wait_for_reply(page)
        for tab, last, draft in [(page, "Slow", "First tab's draft"), (other, "Quick", "Second tab's draft")]:
            expect(tab.locator("#chats a")).to_have_count(2)
            tab.reload()
            expect(tab.locator(".bubble").last).to_have_text(last)
            expect(last_reply(tab)).to_contain_text("Hello there.")
            expect(field(tab, "Message")).to_have_value(draft)


def test_full_storage_is_reported_and_the_message_is_kept(visit, fake):
    with visit(fake) as page:
        quota = {"origin": fake, "quotaSize": 1}
        devtools = page.context.new_cdp_session(page)
        devtools.send("Storage.overrideQuotaForOrigin", quota)
        page.on("dialog", lambda dialog: dialog.accept())
        paste_file(page, "a.png", "image/png", (TINY / "vision/pictures/square.png").read_bytes())
        expect(page.locator("#storage-warning")).to_contain_text("An image could not be saved")
        button(page, "Remove image").click()
        ask(page, "Do not lose this")
        expect(page.locator("#storage-warning")).to_contain_text("the browser's storage is full")
        page.reload()
        expect(field(page, "Message")).to_have_value("Do not lose this")


def test_the_console_chats_in_a_browser_that_blocks_storage(visit, fake):
    block = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
        Object.defineProperty(window, name, {get() { throw new DOMException("denied", "SecurityError"); }});
    }"""
    with visit(fake, script=block) as page:
        ask(page, "Hi")
        expect(page.locator(".markdown")).to_have_text("Hello there.")
        expect(page.locator("#storage-warning")).to_contain_text("the browser's storage cannot be used")


def test_a_wrong_key_is_refused_at_its_field_on_a_phone(visit):
    with serving("--api-key", "sesame", replies=["Hello"]) as url, visit(url, viewport=PHONE) as page:
        key = field(page, "API key")
        expect(key).to_be_focused()
        say(page, "Hi")
        expect(key).to_be_focused()
        for wrong in ["barley", "sésame✓"]:
            key.fill(wrong)
            button(page, "Use key").click()
            expect(key).to_be_focused()
            expect(key).to_have_accessible_description("That key was refused.")
            expect(key).to_be_in_viewport(ratio=1)
        key.fill("sesame")
        page.keyboard.press("Enter")
        expect(field(page, "Message")).to_be_focused()
        assert contents(sent_by(page, lambda: page.keyboard.press("Enter"))) == ["Hi"]
        page.reload()
        ask(page, "Again")
        expect(last_reply(page).locator(".markdown")).to_have_text("Hello")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")

        for choice in ["Cancel", "Forget key"]:
            button(page, "Chats").click()
            button(page, "Change API key").click()
            button(page, choice).click()
            expect(key).to_be_visible(visible=choice == "Forget key")
        expect(field(page, "Model")).to_have_text("Needs an API key")
        assert "sesame" not in page.evaluate("JSON.stringify(sessionStorage)")


WRONG_SETTINGS = [
    ("Max tokens", "0", "Enter a whole number of 1 or more."),
    ("Max tokens", "ten", "Enter a whole number of 1 or more."),
    ("Temperature", "0,2", "Use a point, not a comma: 0.2"),
    ("Seed", "1234567890123456789", "The browser would round this number."),
    ("Top p", "7", "Enter a number from 0 to 1"),
    ("Tools", "[{}]", 'Tool 1 needs a "function"'),
    ("JSON schema for the reply", "{type: 1}", "This is not valid JSON."),
]


def test_a_wrong_setting_gets_a_message_at_its_field_and_nothing_is_sent(visit, fake):
    with visit(fake, viewport=PHONE) as page:
        requests = record_requests(page)
        wait_until_ready(page)
        button(page, "Settings and load").click()
        for label, text, message in WRONG_SETTINGS:
            setting = field(page, label)
            setting.fill(text)
            say(page, "Hi")
            expect(setting).to_be_focused()
            expect(setting).to_be_in_viewport()
            expect(page.locator(f"#{setting.get_attribute('aria-describedby')}")).to_contain_text(message)
            setting.fill("")
        assert requests == []
        expect(field(page, "Message")).to_have_value("Hi")
        field(page, "Seed").fill("9007199254740991")
        assert ask(page, "Hi")["seed"] == 9007199254740991


def test_a_double_click_on_send_sends_once_and_an_early_stop_keeps_the_message(visit, fake):
    with visit(fake) as page:
        wait_until_ready(page)
        held = []
        page.route(CHAT, lambda route: held.append(route))
        field(page, "Message").fill("Once")
        button(page, "Send").dblclick(delay=60)
        expect(last_reply(page)).to_contain_text("Waiting for the first token")
        assert len(held) == 1
        held[0].continue_()
        expect(page.locator(".markdown")).to_have_text("Hello there.")

        say(page, "Keep me")
        field(page, "Message").fill("And me")
        button(page, "Stop").click()
        expect(last_reply(page)).to_contain_text("Stopped before the first token.")
        expect(page.locator(".bubble")).to_have_text(["Once", "Keep me"])
        page.unroute(CHAT)
        assert contents(sent_by(page, button(page, "Send").click))[-1] == "Keep me\n\nAnd me"


def test_the_example_tool_is_added_to_the_typed_ones(visit, fake):
    with visit(fake) as page:
        tools = field(page, "Tools")
        tools.fill('[{"unfinished')
        button(page, "Add an example tool").click()
        expect(tools).to_have_value('[{"unfinished')
        tools.fill('[{"type": "function", "function": {"name": "mine"}}]')
        button(page, "Add an example tool").click()
        button(page, "Add an example tool").click()
        assert [tool["function"]["name"] for tool in json.loads(tools.input_value())] == ["mine", "get_weather"]


def test_a_tools_result_cannot_be_empty_or_changed_once_sent(visit):
    call = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Paris"}'
    replies = [
        f"<|channel|>analysis<|message|>Need the weather tool.<|end|><|start|>assistant{call}",
        "<|channel|>final<|message|>It is 21 degrees.",
    ]
    with serving(TINY / "parrot", "--max-seq-len", "4096", replies=replies) as url, visit(url) as page:
        button(page, "Add an example tool").click()
        ask(page, "What is the weather in Paris?")
        expect(page.locator(".reasoning")).to_contain_text("Need the weather tool.")
        expect(page.locator(".arguments")).to_have_text('{"city":"Paris"}')
        result = page.get_by_role("textbox", name="Result of get_weather")
        expect(result).to_be_focused()

        requests = record_requests(page)
        page.keyboard.press("Enter")
        expect(result).to_have_accessible_description("Type the tool's result first.")
        say(page, "Never mind")
        expect(result).to_be_focused()
        page.keyboard.type("21")
        page.reload()
        expect(result).to_have_value("21")
        assert requests == []

        _, asked, sent = sent_by(page, button(page, "Send result").click)["messages"]
        assert sent == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "21"}
        expect(last_reply(page)).to_contain_text("It is 21 degrees.")
        expect(page.locator(".result")).to_have_text("21")
        expect(page.locator("#turns").get_by_role("textbox")).to_have_count(0)


def test_copy_regenerate_and_edit(visit):
    with serving(replies=["**One**", "Two", "Three", "Four", "Five"]) as url, visit(url) as page:
        ask(page, "First")
        button(page, "Copy reply").click()
        assert clipboard(page) == "**One**"
        # A page that another machine serves over plain HTTP has no clipboard API.
        page.evaluate("navigator.clipboard.writeText = undefined")
        button(page, "Copy message").click()
        assert clipboard(page) == "First"

        assert contents(sent_by(page, button(page, "Regenerate").click)) == ["First"]
        expect(page.locator(".markdown")).to_have_text(["Two"])
        ask(page, "Secnod")
        button(page, "Edit").last.click()
        page.locator(":focus").fill("Second")
        page.reload()
        assert contents(sent_by(page, button(page, "Save and send").click)) == ["First", "Two", "Second"]
        expect(page.locator("#chats a")).to_have_text(["First"])

        # Editing an earlier message would drop a later one, so it makes a branch.
        button(page, "Edit").first.click()
        page.locator(":focus").fill("Changed")
        assert contents(sent_by(page, lambda: page.keyboard.press("Enter"))) == ["Changed"]
        expect(page.locator("#chats a")).to_have_text(["First (branch)", "First"])
        page.go_back()
        expect(page.locator(".bubble")).to_have_text(["First", "Second"])


def test_a_reply_comes_back_if_its_regeneration_is_refused(visit, fake):
    with visit(fake) as page:
        ask(page, "Hi")
        page.route(CHAT, lambda route: route.fulfill(status=429, json={"error": {"message": "Too many."}}))
        button(page, "Regenerate").click()
        expect(page.locator("#complaint")).to_have_text("The earlier reply was kept. Too many.")
        other = page.context.new_page()
        other.goto(page.url)
        for tab in [page, other]:
            expect(tab.locator(".markdown")).to_have_text("Hello there.")


def test_an_input_methods_enter_and_escape_send_and_discard_nothing(visit, fake):
    with visit(fake) as page:
        ask(page, "Hi")
        button(page, "Edit").click()
        for box in [page.get_by_role("textbox", name="Edited message"), field(page, "Message")]:
            box.fill("日本")
            # The second is how Safari marks the key that ends a composition.
            for mark in [{"isComposing": True}, {"keyCode": 229}]:
                for key in ["Enter", "Escape"]:
                    box.dispatch_event("keydown", {"key": key, **mark})
            expect(box).to_have_value("日本")
        expect(page.locator(".bubble")).to_have_text(["Hi"])


def test_a_change_redraws_only_the_last_reply_and_less_often_if_that_is_slow(visit, fake):
    redrawn = """async () => {
        const chats = await import("./console/chats.js");
        const { ReplyView } = await import("./console/reply-view.js");
        const ids = [];
        ReplyView.prototype.update = (reply) => {
            ids.push(reply.id);
            for (const end = performance.now() + 60; performance.now() < end; );
        };
        const timer = setInterval(chats.notify, 10);
        for (const end = performance.now() + 700; performance.now() < end || !ids.length; ) {
            await new Promise((resolve) => setTimeout(resolve, 10));
        }
        clearInterval(timer);
        return ids;
    }"""
    with visit(fake) as page:
        ask(page, "One")
        ask(page, "Two")
        ids = page.evaluate(redrawn)
        assert len(set(ids)) == 1
        assert len(ids) <= 3
