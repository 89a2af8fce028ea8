"""The Messages API through Anthropic's client, on a real model."""

import time

import anthropic
import pytest

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "Get the weather.", "input_schema": CITY}]
GREEDY = dict(model="any", max_tokens=80, extra_body={"temperature": 0})
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_the_stream_helper_gives_what_a_plain_call_does(claude):
    with claude.messages.stream(**GREEDY, messages=FRANCE) as stream:
        text = "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    assert "Paris" in text and text == claude.messages.create(**GREEDY, messages=FRANCE).content[0].text
    count = claude.messages.count_tokens(model="any", messages=FRANCE).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count


def test_the_model_is_listed_and_retrieved(claude, model):
    assert [listed.id for listed in claude.models.list()] == [model]
    assert claude.models.retrieve(model).display_name == model
    with pytest.raises(anthropic.NotFoundError):
        claude.models.retrieve("another")


def test_a_tool_loop(claude):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with claude.messages.stream(**GREEDY, messages=messages, tools=TOOLS, tool_choice=choice) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": '{"celsius": 17, "sky": "sunny"}'}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer = claude.messages.create(**GREEDY, messages=messages, tools=TOOLS, tool_choice={"type": "none"})
    assert "17" in answer.content[0].text and answer.usage.cache_read_input_tokens > 0


def test_a_batch(claude):
    good = dict(model="any", max_tokens=20, temperature=0, messages=FRANCE)
    requests = [{"custom_id": "good", "params": good}, {"custom_id": "bad", "params": {**good, "messages": []}}]
    batches = claude.messages.batches
    batch = batches.create(requests=requests)
    while batches.retrieve(batch.id).processing_status != "ended":
        time.sleep(0.1)
    results = {line.custom_id: line.result for line in batches.results(batch.id)}
    assert "Paris" in results["good"].message.content[0].text
    assert results["bad"].error.error.type == "invalid_request_error"

    other = batches.cancel(batches.create(requests=requests).id)
    assert [each.id for each in batches.list(limit=1)] == [other.id, batch.id]
    batches.delete(batch.id)
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(batch.id)
