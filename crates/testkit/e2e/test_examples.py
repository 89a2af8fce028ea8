"""The programs in `crates/serve/examples`, run as their headers say."""

import urllib.request

import pytest
from conftest import ROOT, TINY, post, serving

EXAMPLES = ROOT / "target/debug/examples"


def builds_of(name):
    """Today's example, and those of the releases that `cargo xtask released` has built on today's crates."""
    return [name, *sorted(program.name for program in EXAMPLES.glob(f"released_*_{name}"))]


@pytest.mark.parametrize("program", builds_of("custom_executor"))
def test_the_custom_executor(program):
    with serving(TINY / "llama3", "--backend", "echo", program=EXAMPLES / program) as url:
        reply = post(f"{url}/v1/completions", {"prompt": "Again. ", "max_tokens": 30})
        assert reply["choices"][0]["text"].startswith("Again. Again. ")


@pytest.mark.parametrize("program", builds_of("custom_route"))
def test_the_custom_route(program):
    with serving(TINY / "llama3", program=EXAMPLES / program) as url:
        messages = [
            {"role": "system", "content": "Summarize the user's text in one sentence."},
            {"role": "user", "content": "A text."},
        ]
        chat = post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 64, "temperature": 0})
        with urllib.request.urlopen(f"{url}/summarize", b"A text.") as response:
            assert response.read().decode() == chat["choices"][0]["message"]["content"] != ""
