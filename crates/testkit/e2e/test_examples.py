"""The programs in `crates/serve/examples`, run as their headers say."""

import urllib.request

from conftest import ROOT, TINY, post, serving

EXAMPLES = ROOT / "target/debug/examples"


def test_the_custom_executor():
    with serving(TINY / "llama3", "--backend", "echo", program=EXAMPLES / "custom_executor") as url:
        reply = post(f"{url}/v1/completions", {"prompt": "Again. ", "max_tokens": 30})
        assert reply["choices"][0]["text"].startswith("Again. Again. ")


def test_the_custom_route():
    with serving(TINY / "llama3", program=EXAMPLES / "custom_route") as url:
        messages = [
            {"role": "system", "content": "Summarize the user's text in one sentence."},
            {"role": "user", "content": "A text."},
        ]
        chat = post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 64, "temperature": 0})
        with urllib.request.urlopen(f"{url}/summarize", b"A text.") as response:
            assert response.read().decode() == chat["choices"][0]["message"]["content"] != ""
