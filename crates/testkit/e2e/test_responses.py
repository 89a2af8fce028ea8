"""The Responses API through the official client and the Agents SDK, on a real model."""

import json
import time
from typing import Literal

import agents
import openai
import pydantic
import pytest
from conftest import serving

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "Get the weather.", "parameters": CITY}
GREEDY = dict(model="any", temperature=0, max_output_tokens=80)


def test_the_stream_helper_gives_what_is_stored(strict):
    with strict.responses.stream(**GREEDY, input="What is the capital of France?") as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert "Paris" in text and text == response.output_text == strict.responses.retrieve(response.id).output_text
    assert [item.role for item in strict.responses.input_items.list(response.id)] == ["user"]
    strict.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        strict.responses.retrieve(response.id)


@pytest.mark.parametrize("by_id", [True, False])
def test_a_tool_loop(strict, by_id):
    request = dict(GREEDY, tools=[WEATHER], parallel_tool_calls=False)
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    with strict.responses.stream(**request, input=question, tool_choice="required") as stream:
        arguments = "".join(event.delta for event in stream if event.type == "response.function_call_arguments.delta")
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads(arguments) == json.loads(call.arguments) == {"city": "Paris"}

    result = [{"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17, "sky": "sunny"}'}]
    history = dict(previous_response_id=first.id, input=result) if by_id else dict(input=[*question, call, *result])
    answer = strict.responses.create(**request, **history, tool_choice="none")
    assert "17" in answer.output_text and answer.usage.input_tokens_details.cached_tokens > 0
    kinds = [item.type for item in strict.responses.input_items.list(answer.id, order="asc", limit=2)]
    assert kinds == ["message", "function_call", "function_call_output"]


def test_a_custom_tool_keeps_to_its_grammar(strict):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "say \\"" /[a-z]{1,9}/ "\\"\\n"'}
    tools = [{"type": "custom", "name": "speak", "format": grammar}]
    (call,) = strict.responses.create(
        **GREEDY, input="Hi.", tools=tools, tool_choice={"type": "custom", "name": "speak"}
    ).output
    assert call.input.startswith('say "') and call.input.endswith('"\n') and call.input[5:-2].islower()


class Country(pydantic.BaseModel):
    capital: str = pydantic.Field(max_length=30)
    continent: Literal["Africa", "Asia", "Europe"]


def test_parse(strict):
    response = strict.responses.parse(**GREEDY, input="Describe France in JSON.", text_format=Country)
    assert response.output_parsed.capital == "Paris"


def test_background(strict):
    response = strict.responses.create(**GREEDY, input="What is the capital of France?", background=True)
    while response.status == "in_progress":
        time.sleep(0.1)
        response = strict.responses.retrieve(response.id)
    assert "Paris" in response.output_text
    endless = strict.responses.create(model="any", input="Count.", background=True, extra_body={"ignore_eos": True})
    assert strict.responses.cancel(endless.id).status == "cancelled"


def test_the_agents_sdk_finishes_a_run_with_a_tool(url):
    asked = []

    @agents.function_tool
    def get_weather(city: Literal["Paris", "Oslo"]) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return '{"celsius": 17, "sky": "sunny"}'

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", _strict_response_validation=True)
    # The SDK lifts `required` after the first call.
    settings = agents.ModelSettings(temperature=0, max_tokens=80, tool_choice="required", parallel_tool_calls=False)
    model = agents.OpenAIResponsesModel("any", client)
    agent = agents.Agent(name="Forecaster", model=model, tools=[get_weather], model_settings=settings)
    result = agents.Runner.run_sync(agent, "What is the weather in Paris?")
    assert asked[0] == "Paris" and "17" in result.final_output


def test_a_conversation_holds_its_turns(strict):
    opening = {"type": "message", "role": "system", "content": "Answer briefly."}
    conversation = strict.conversations.create(items=[opening], metadata={"topic": "names"})
    strict.responses.create(**GREEDY, conversation=conversation.id, input="My name is Zorblat.")
    question = dict(conversation={"id": conversation.id}, input="What is my name?")
    count = strict.responses.input_tokens.count(model="any", **question)
    answer = strict.responses.create(**GREEDY, **question)
    assert "Zorblat" in answer.output_text and answer.usage.input_tokens == count.input_tokens

    items = list(strict.conversations.items.list(conversation.id, order="asc", limit=2))
    assert [item.role for item in items] == ["system", "user", "assistant", "user", "assistant"]
    assert strict.conversations.items.retrieve(items[1].id, conversation_id=conversation.id) == items[1]
    assert strict.conversations.update(conversation.id, metadata={"a": "b"}).metadata == {"a": "b"}
    assert strict.conversations.delete(conversation.id).deleted


def test_the_agents_sdk_keeps_a_session_in_a_conversation():
    with serving(replies=["Noted.", "Zorblat."]) as url:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        agent = agents.Agent("assistant", model=agents.OpenAIResponsesModel("any", client))
        session = agents.OpenAIConversationsSession(openai_client=client)
        options = dict(session=session, run_config=agents.RunConfig(tracing_disabled=True))
        agents.Runner.run_sync(agent, "My name is Zorblat.", **options)
        history = agents.Runner.run_sync(agent, "What is my name?", **options).last_response_id
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as reader:
            given = reader.responses.input_items.list(history, order="asc")
            assert [item.content[0].text for item in given] == ["My name is Zorblat.", "Noted.", "What is my name?"]


def test_a_background_stream_is_resumed_where_it_was_left(strict):
    with strict.responses.create(**GREEDY, input="Count to ten.", background=True, stream=True) as stream:
        events = [next(stream) for _ in range(6)]
    response_id = events[0].response.id
    events += strict.responses.retrieve(response_id, stream=True, starting_after=events[-1].sequence_number)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text and text == strict.responses.retrieve(response_id).output_text
