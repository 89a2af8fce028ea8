"""Replies and events against OpenAI's own OpenAPI document."""

import json
import os
import urllib.request
from pathlib import Path

import jsonschema
import pytest
import yaml
from conftest import TINY, post, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "get_weather", "parameters": CITY}
QUESTIONS = ["What is 2 + 2?", "Plan my trip to Rome."]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def modernize(schema):
    """The document says 3.1, but has 3.0's `nullable`."""
    if isinstance(schema, list):
        return [modernize(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: modernize(value) for key, value in schema.items()}
    return {"anyOf": [inner, {"type": "null"}]} if schema.get("nullable") is True else inner


@pytest.fixture(scope="module")
def check():
    if "HILT_PUBLIC_DATA" not in os.environ:
        pytest.skip("HILT_PUBLIC_DATA is not set")
    text = (Path(os.environ["HILT_PUBLIC_DATA"]) / "openapi/openai-openapi.yaml").read_text()
    components = modernize(yaml.load(text, yaml.CSafeLoader)["components"])

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return check


@pytest.fixture(scope="module")
def parrot():
    with serving(TINY / "parrot") as url:
        yield f"{url}/v1"


def events(url, body):
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        found = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert found
    return found


def test_the_check_can_fail(check, parrot):
    response = post(f"{parrot}/responses", {"input": "Hi", "max_output_tokens": 9})
    del response["output"][0]["summary"]
    with pytest.raises(jsonschema.ValidationError):
        check("Response", response)


@pytest.mark.parametrize("question", QUESTIONS)
def test_chat(check, parrot, question):
    messages, tools = [{"role": "user", "content": question}], [{"type": "function", "function": FUNCTION}]
    body = {"messages": messages, "tools": tools, "temperature": 0, "logprobs": True, "top_logprobs": 1}
    check("CreateChatCompletionResponse", post(f"{parrot}/chat/completions", body))
    for event in events(f"{parrot}/chat/completions", {**body, **STREAM}):
        check("CreateChatCompletionStreamResponse", event)


def test_completions(check, parrot):
    body = {"prompt": "Hi", "max_tokens": 5, "logprobs": 1, "n": 2}
    check("CreateCompletionResponse", post(f"{parrot}/completions", body))
    for event in events(f"{parrot}/completions", {**body, **STREAM}):
        # The document uses one schema for both, and so forbids the null that OpenAI's own unfinished chunks have.
        choices = [{**choice, "finish_reason": choice["finish_reason"] or "stop"} for choice in event["choices"]]
        check("CreateCompletionResponse", {**event, "choices": choices})


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("tool", [{"type": "function", **FUNCTION}, {"type": "custom", "name": "get_weather"}])
@pytest.mark.parametrize("max_output_tokens", [20, 200])
def test_responses(check, parrot, question, tool, max_output_tokens):
    tools = [tool, {"type": "namespace", "name": "more", "tools": [tool]}]
    body = {
        "input": question,
        "tools": tools,
        "temperature": 0,
        "max_output_tokens": max_output_tokens,
        "top_logprobs": 1,
    }
    response = post(f"{parrot}/responses", body)
    check("Response", response)
    for event in events(f"{parrot}/responses", {**body, "stream": True}):
        check("ResponseStreamEvent", event)

    later = post(f"{parrot}/responses", {**body, "previous_response_id": response["id"], "background": True})
    check("Response", later)
    with urllib.request.urlopen(f"{parrot}/responses/{later['id']}/input_items") as items:
        check("ResponseItemList", json.load(items))
