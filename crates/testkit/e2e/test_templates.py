"""Real chat templates, from HILT_PUBLIC_DATA, against `transformers`."""

import copy
import json
import os
import urllib.error
from pathlib import Path

import jinja2
import pytest
import transformers
from conftest import TINY, prompt_text, serving

if "HILT_PUBLIC_DATA" not in os.environ:
    pytest.skip("the real templates need HILT_PUBLIC_DATA", allow_module_level=True)

TEMPLATES = sorted(Path(os.environ["HILT_PUBLIC_DATA"], "chat-templates").glob("*.jinja"))
assert TEMPLATES

PROPERTIES = {
    "city": {"type": "string", "description": "A <city> & its 'région'"},
    "days": {"type": ["integer", "null"], "minimum": 0.5, "default": None},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "exact": {"type": "boolean", "default": True},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky.", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "Zürich <N>", "days": 2, "exact": True, "tags": ["a", None], "scale": 1.0}
USER = {"role": "user", "content": " Rain?\n"}
ANSWER = {"role": "assistant", "content": "No."}


def exchange(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "name": "weather", "content": f"dry {id}"} for id in ids]
    return [USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


CONVERSATIONS = {
    "plain": {"messages": [USER, ANSWER, USER]},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, USER]},
    "tools": {"messages": [USER], "tools": TOOLS},
    "call": {"messages": exchange("abcdefgh1")[:2], "tools": TOOLS},
    "result": {"messages": exchange("abcdefgh1"), "tools": TOOLS},
    "later": {"messages": [*exchange("abcdefgh1"), ANSWER, USER], "tools": TOOLS},
}
# Hilt reads these templates' calls, so with its default settings it gives them the tools as they are.
NATIVE = ("Qwen-", "Qwen3-", "meta-llama", "Mistral", "mistralai")


def on_the_wire(request):
    request = copy.deepcopy(request)
    for message in request["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = None
    return request


def rendered(url, request):
    try:
        return prompt_text(url, on_the_wire(request))
    except urllib.error.HTTPError as error:
        assert error.code == 400
        return "refused"


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY / "parrot")

    def render(template, request):
        options = dict(chat_template=template.read_text(), add_generation_prompt=True, tokenize=False)
        try:
            return tokenizer.apply_chat_template(request["messages"], tools=request.get("tools"), **options)
        except jinja2.TemplateError as error:
            if "System role not supported" in str(error):
                # Agents always send instructions, so Hilt puts them in the user's turn.
                system, user = request["messages"]
                return render(
                    template, {"messages": [{**user, "content": f"{system['content']}\n\n{user['content']}"}]}
                )
            return "refused"

    return render


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.stem)
def test_a_template_renders_as_in_transformers(template, reference):
    with serving(TINY / "parrot", "--chat-template", template, "--tool-parser", "none") as url:
        for name, request in CONVERSATIONS.items():
            assert rendered(url, request) == reference(template, request), name


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.stem)
def test_by_default_no_tool_call_or_result_is_dropped(template, reference):
    with serving(TINY / "parrot", "--chat-template", template) as url:
        for name, request in CONVERSATIONS.items():
            if template.name.startswith(NATIVE) or "tools" not in request:
                assert rendered(url, request) == reference(template, request), name
        # As agents send it: with instructions, and a user's turn straight after the results.
        system, stop = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Stop."}
        text = rendered(url, {"messages": [system, *exchange("a-first-id", "a-second-id"), stop], "tools": TOOLS})
    assert all(part in text for part in ["Be brief.", "The sky.", "dry a-first-id", "dry a-second-id", "Stop."]), text
    assert text.count("Zürich") == 2, text
