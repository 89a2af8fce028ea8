"""Real chat templates, from HILT_PUBLIC_DATA, against `transformers`."""

import copy
import json
import os
import re
import shutil
import urllib.error
from pathlib import Path

import jinja2
import pytest
import transformers
from conftest import DEV_BINARY, TINY, post, prompt_text, serving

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


THOUGHT = {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."}
BY_ID = {
    **CONVERSATIONS,
    "tags in history": {"messages": [USER, {"role": "assistant", "content": "<think>\nDry.\n</think>\n\nNo."}, USER]},
    "tags from the user": {"messages": [{"role": "user", "content": "Use <think> and <tool_call>,    please."}]},
    "reasoning": {"messages": [USER, THOUGHT, USER]},
    "continued": {"messages": [USER, {"role": "assistant", "content": "It is "}], "continue_final_message": True},
    "continued after reasoning": {"messages": [USER, THOUGHT], "continue_final_message": True},
    "continued by the user": {"messages": [USER], "continue_final_message": True},
}


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.stem)
def test_a_template_gives_the_ids_of_transformers_when_its_markers_are_not_special(template, tmp_path):
    source = template.read_text()
    markers = sorted(set(re.findall(r"<[|｜][^<>'\"\s]+>|</?[a-z_]+>|\[/?[A-Z_]+\]", source)))
    folder = shutil.copytree(TINY / "llama3", tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>")
    tokenizer.add_tokens([*markers, "    "])
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(tokenizer)}))

    compared = 0
    with serving(folder, "--backend", "fake", "--tool-parser", "none", program=DEV_BINARY) as url:
        for name, request in BY_ID.items():
            continues = request.get("continue_final_message", False)
            options = {"continue_final_message": continues, "add_generation_prompt": not continues}
            try:
                expected = tokenizer.apply_chat_template(request["messages"], tools=request.get("tools"), **options)
            except jinja2.TemplateError:
                continue
            assert post(f"{url}/tokenize", on_the_wire(request))["tokens"] == expected["input_ids"], name
            compared += 1

        inside_turns = re.compile("think|tool_call>|tool_response>|^</?code>$")
        turn_markers = [marker for marker in markers if not inside_turns.search(marker)]
        added = set(tokenizer.convert_tokens_to_ids(turn_markers))
        plain, typed = (
            post(f"{url}/tokenize", {"messages": [{"role": "user", "content": text}]})["tokens"]
            for text in ["Hi", "".join(turn_markers)]
        )
    assert [id for id in typed if id in added] == [id for id in plain if id in added]
    assert compared >= 8
