"""Hilt's Harmony prompts against `openai-harmony`, on generated conversations.

The differences that docs/tools.md lists are kept out of them: old reasoning is dropped here by hand, and no schema
has `anyOf` or `$ref`.
"""

import datetime
import json
import random
import subprocess
from pathlib import Path

import openai_harmony as harmony
import pytest
from conftest import ROOT, TINY, prompt_text, serving

WORDS = ["rain", "Zürich", "a  b", "x\ny", '"q"', "🦜", "null", "<b>", "12"]


@pytest.fixture(scope="module")
def oracle():
    """The oracle would download its vocabulary. The tiktoken-rs crate has the same file."""
    command = ["cargo", "metadata", "--format-version", "1", "--locked", "--filter-platform", "host-tuple"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    (manifest,) = (package["manifest_path"] for package in packages if package["name"] == "tiktoken-rs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(Path(manifest).parent / "assets"))
        return harmony.load_harmony_encoding("HarmonyGptOss")


def text(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def schema(rng, depth, kind=None):
    kinds = ["string", "integer", "number", "boolean", "null", "enum", "types", "any"]
    kind = kind or rng.choice(kinds + ["object", "array", "oneOf"] * 2 * (depth > 0))
    if kind == "object":
        properties = {f"p{index}": schema(rng, depth - 1) for index in range(rng.randint(0, 4))}
        node = {"type": kind, "properties": properties, "required": [key for key in properties if rng.random() < 0.5]}
    elif kind == "array":
        node = {"type": kind} | ({"items": schema(rng, depth - 1)} if rng.random() < 0.8 else {})
    elif kind == "oneOf":
        node = {"oneOf": [schema(rng, depth - 1) for _ in range(rng.randint(0, 3))]}
    else:
        odd = {"enum": {"type": "string", "enum": ["a", "b", 1]}, "types": {"type": ["integer", "null"]}, "any": {}}
        node = odd.get(kind, {"type": kind})
    extras = {
        "description": rng.choice(["same", text(rng)]),
        "title": text(rng),
        "default": rng.choice(["a", 1.5, None, [True]]),
        "examples": rng.choice([[], [1], [text(rng), "e"]]),
        "nullable": True,
    }
    return node | {key: value for key, value in extras.items() if rng.random() < 0.35}


def conversation(rng):
    """A chat request, and the same as the oracle's messages."""
    effort = rng.choice(["low", "medium", "high"])
    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort(effort.title()))
    system = system.with_conversation_start_date(datetime.date.today().isoformat())
    messages, expected = [], [harmony.Message.from_role_and_content("system", system)]

    def expect(role, content, channel=None, recipient=None, name=None, content_type=None):
        author, content = harmony.Author(role=role, name=name), [harmony.TextContent(text=content)]
        fields = dict(channel=channel, recipient=recipient, content_type=content_type)
        expected.append(harmony.Message(author=author, content=content, **fields))

    functions = [
        {"name": f"f{index}", "description": text(rng), "parameters": rng.choice([None, schema(rng, 3, "object")])}
        for index in range(rng.randint(0, 3))
    ]
    developer = harmony.DeveloperContent.new()
    if rng.random() < 0.5:
        messages.append({"role": rng.choice(["system", "developer"]), "content": text(rng)})
        developer = developer.with_instructions(messages[0]["content"])
    if functions:
        developer = developer.with_function_tools([harmony.ToolDescription(**function) for function in functions])
    if messages or functions:
        expected.append(harmony.Message.from_role_and_content("developer", developer))

    for turns_left in reversed(range(rng.randint(1, 3))):
        messages.append({"role": "user", "content": text(rng), "name": rng.choice([None, "ada"])})
        expect("user", messages[-1]["content"], name=messages[-1]["name"])
        for _ in range(rng.randint(0, 2) if functions else 0):
            name, reasoning, preamble = rng.choice(functions)["name"], text(rng), rng.choice([None, text(rng)])
            call = {"id": "id", "function": {"name": name, "arguments": json.dumps({"a": text(rng)})}}
            messages.append({"role": "assistant", "reasoning": reasoning, "content": preamble, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "id", "content": text(rng)})
            if not turns_left:
                expect("assistant", reasoning, "analysis")
            if preamble:
                expect("assistant", preamble, "commentary")
            arguments = call["function"]["arguments"]
            expect("assistant", arguments, "commentary", f"functions.{name}", content_type="<|constrain|>json")
            expect("tool", messages[-1]["content"], "commentary", "assistant", f"functions.{name}")
        if turns_left:
            messages.append({"role": "assistant", "reasoning": text(rng), "content": text(rng)})
            expect("assistant", messages[-1]["content"], "final")

    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools, "reasoning_effort": effort}, expected


def test_generated_conversations(oracle):
    with serving(TINY / "parrot") as url:
        for seed in range(300):
            request, messages = conversation(random.Random(seed))
            ids = oracle.render_conversation_for_completion(
                harmony.Conversation(messages=messages), harmony.Role.ASSISTANT
            )
            prompt = prompt_text(url, request)
            assert prompt == oracle.decode(ids), seed
            # Hilt tokenizes the text between control tokens whole, and the oracle in pieces.
            assert oracle.encode(prompt, allowed_special="all") == ids, seed
