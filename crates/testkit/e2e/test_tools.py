"""Tools and structured output through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion


class GetWeather(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str = pydantic.Field(max_length=30)


class Country(pydantic.BaseModel):
    capital: str = pydantic.Field(max_length=30)
    continent: Literal["Africa", "Asia", "Europe"]
    is_island: bool


TOOLS = [
    openai.pydantic_function_tool(GetWeather, name="get_weather"),
    {
        "type": "function",
        "function": {
            "name": "get_stock_price",
            "description": "Get the price of a stock.",
            "parameters": {
                "type": "object",
                "properties": {"symbol": {"type": "string", "maxLength": 5}},
                "required": ["symbol"],
            },
        },
    },
]
NAMED = {"type": "function", "function": {"name": "get_weather"}}


@pytest.mark.parametrize("choice", ["required", NAMED, "auto"], ids=["required", "named", "auto"])
def test_a_two_step_tool_loop(client, model, choice):
    is_small = "135M" in model or "360M" in model
    if choice == "auto" and is_small:
        pytest.skip("a model this small calls no tool unforced; try HILT_E2E_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct")
    # Under `auto`, no grammar is to help.
    tools = [{**tool, "function": {**tool["function"], "strict": False}} for tool in TOOLS]
    request = dict(model=model, tools=tools, temperature=0, max_tokens=120)
    if is_small:
        request["parallel_tool_calls"] = False
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]

    reply = client.chat.completions.create(**request, messages=messages, tool_choice=choice)
    ChatCompletion.model_validate(reply.to_dict())
    assert reply.choices[0].finish_reason == "tool_calls"
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "sunny"}'}
    messages += [reply.choices[0].message, result]
    answer = client.chat.completions.create(**request, messages=messages, tool_choice="none" if is_small else "auto")
    print(call.function, answer.choices[0].message.content)
    assert not answer.choices[0].message.tool_calls
    assert "17" in answer.choices[0].message.content


def test_the_client_assembles_a_streamed_strict_call(client, model):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    request = dict(model=model, messages=messages, tools=TOOLS[:1], tool_choice=NAMED, temperature=0)
    with client.chat.completions.stream(**request) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == GetWeather(city="Oslo")


def test_parse_into_a_pydantic_model(client, model):
    messages = [{"role": "user", "content": "Describe France in JSON."}]
    reply = client.chat.completions.parse(model=model, messages=messages, response_format=Country, temperature=0)
    print(reply.choices[0].message.parsed)
    assert reply.choices[0].message.parsed.capital == "Paris"
