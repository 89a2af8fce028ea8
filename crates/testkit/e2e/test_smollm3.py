"""SmolLM3-3B, which reasons and calls tools, against `transformers` and through the official clients.

It downloads 6 GB and needs torch and 14 GB of memory, so it runs only when asked for. `-s` shows the figures:

    HILT_E2E_SMOLLM3=1 pytest -s crates/testkit/e2e/test_smollm3.py
"""

import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import anthropic
import openai
import pytest
import transformers
from conftest import post, prompt_text, serving

if os.environ.get("HILT_E2E_SMOLLM3") != "1":
    pytest.skip("a model of 3B is slow on a CPU; set HILT_E2E_SMOLLM3=1 to run it", allow_module_level=True)

import torch

MODEL = "HuggingFaceTB/SmolLM3-3B"
TEXT = """The lighthouse keeper climbed the stairs each evening at dusk. He trimmed the wick, wound the clockwork that \
turned the lens, and wrote the wind and the weather in a ledger that nobody read. In thirty years he had seen two \
wrecks, and he blamed himself for both, although the inquiry had blamed the fog.

def merge(left: list[int], right: list[int]) -> list[int]:
    merged = []
    while left and right:
        merged.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
    return merged + left + right

Le marché ouvre à sept heures, et les pêcheurs y vendent ce qu'ils ont pris pendant la nuit. Am Nachmittag zog ein \
Gewitter über die Berge, und wir kehrten früher als geplant zur Hütte zurück. ¿Cuánto cuesta un billete de ida y \
vuelta a Sevilla? 今天天气很好，我们去公园散步吧。🙂

If x^2 - 5x + 6 = 0, then (x - 2)(x - 3) = 0, so the roots are 2 and 3. Their sum is 5 and their product is 6.

{"order": 48213, "items": [{"sku": "KB-204", "quantity": 2, "price": 39.95}], "paid": true, "coupon": null}

SELECT name, COUNT(*) AS visits FROM patients JOIN appointments USING (patient_id) GROUP BY name ORDER BY visits DESC;
"""

# There is no system message. With one in place of the template's own, the model often leaves its reasoning empty.
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
RESULT = '{"celsius": 17, "sky": "sunny"}'
MAX_TOKENS = 700
CLIENT_OPTIONS = dict(api_key="unused", max_retries=0, timeout=3600)


@dataclass
class Reply:
    """What any of the APIs answered. `calls` has a name and arguments for each call."""

    reasoning: str
    text: str
    calls: list


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def expected_logprobs(tokenizer):
    ids = tokenizer(TEXT).input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logprobs = reference(torch.tensor([ids])).logits[0].log_softmax(-1)
    del reference
    gc.collect()
    return logprobs[range(len(ids) - 1), ids[1:]]


@pytest.fixture(scope="module")
def url(expected_logprobs):
    """It waits for the reference, so that the two models are never in memory together."""
    with serving(MODEL, "--max-seq-len", "4096") as url:
        yield url


def test_prompt_logprobs(url, tokenizer, expected_logprobs):
    request = {"prompt": tokenizer(TEXT).input_ids, "max_tokens": 0, "echo": True, "logprobs": 0}
    logprobs = post(f"{url}/v1/completions", request)["choices"][0]["logprobs"]["token_logprobs"]
    errors = (torch.tensor(logprobs[1:]) - expected_logprobs).abs()
    print(f"{len(errors)} tokens: mean error {errors.mean():.5f}, largest {errors.max():.5f}")
    assert errors.mean() < 0.05


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("system", [None, "Be brief.", "Be brief. /think", "/no_think"])
def test_the_prompt_has_the_ids_of_transformers(url, tokenizer, system, tools, thinks):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "user", "content": "Is <code>x</code> HTML?"}, {"role": "assistant", "content": "Yes."}]
    messages += [QUESTION]
    expected = tokenizer.apply_chat_template(messages, tools=tools, enable_thinking=thinks, add_generation_prompt=True)
    request = {"messages": messages, "tools": tools, "chat_template_kwargs": {"enable_thinking": thinks}}
    assert post(f"{url}/tokenize", request)["tokens"] == expected["input_ids"]


def test_tools_reach_the_prompt_past_a_system_override(url):
    messages = [{"role": "system", "content": "Be brief. /system_override"}, QUESTION]
    assert WEATHER["description"] in prompt_text(url, {"messages": messages, "tools": TOOLS})


def ask_chat(url, streams, **request):
    """Gives the reply, and the message that stands for it in history."""
    request = dict(request, model=MODEL, temperature=0, max_tokens=MAX_TOKENS)
    with openai.OpenAI(base_url=f"{url}/v1", **CLIENT_OPTIONS) as client:
        if streams:
            with client.chat.completions.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**request).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return Reply(getattr(message, "reasoning_content", None) or "", message.content or "", calls), message


def chat_loop(url, thinks):
    request = dict(tools=TOOLS, extra_body={"chat_template_kwargs": {"enable_thinking": thinks}})
    first, message = ask_chat(url, thinks, **request, messages=[QUESTION])
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in message.tool_calls or []]
    second, _ = ask_chat(url, not thinks, **request, messages=[QUESTION, message, *results])
    return first, second


def ask_responses(url, streams, **request):
    request = dict(request, model=MODEL, temperature=0, max_output_tokens=MAX_TOKENS)
    with openai.OpenAI(base_url=f"{url}/v1", **CLIENT_OPTIONS) as client:
        if streams:
            with client.responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = client.responses.create(**request)
    reasoning = "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content)
    calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
    return Reply(reasoning, response.output_text, calls), response


def responses_loop(url, thinks):
    request = dict(tools=[{"type": "function", **WEATHER}], reasoning={"effort": "medium" if thinks else "none"})
    first, response = ask_responses(url, thinks, **request, input=[QUESTION])
    call_ids = [item.call_id for item in response.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call_id, "output": RESULT} for call_id in call_ids]
    second, _ = ask_responses(url, not thinks, **request, input=results, previous_response_id=response.id)
    return first, second


def ask_messages(url, streams, **request):
    request = dict(request, model=MODEL, max_tokens=MAX_TOKENS, extra_body={"temperature": 0})
    with anthropic.Anthropic(base_url=url, **CLIENT_OPTIONS) as client:
        if streams:
            with client.messages.stream(**request) as stream:
                blocks = stream.get_final_message().content
        else:
            blocks = client.messages.create(**request).content
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    text = "".join(block.text for block in blocks if block.type == "text")
    calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
    return Reply(reasoning, text, calls), blocks


def messages_loop(url, thinks):
    tool = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}
    thinking = {"type": "enabled", "budget_tokens": MAX_TOKENS - 100} if thinks else {"type": "disabled"}
    request = dict(tools=[tool], thinking=thinking)
    first, blocks = ask_messages(url, thinks, **request, messages=[QUESTION])
    call_ids = [block.id for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call_id, "content": RESULT} for call_id in call_ids]
    history = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    second, _ = ask_messages(url, not thinks, **request, messages=history)
    return first, second


# With thinking on, a loop streams its first turn. With thinking off, it streams its second.
LOOPS = {"chat": chat_loop, "responses": responses_loop, "messages": messages_loop}
CONSTRAINED = {
    "forced": dict(
        messages=[QUESTION],
        tools=[{"type": "function", "function": {**WEATHER, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
    ),
    "schema": dict(
        messages=[{"role": "user", "content": 'Give the capital of France as JSON, under the key "city".'}],
        response_format={"type": "json_schema", "json_schema": {"name": "capital", "schema": CITY, "strict": True}},
        extra_body={"thinking_token_budget": 48},
    ),
}


@pytest.fixture(scope="module")
def conversations(url):
    """Futures for all the conversations. They run together, since a batch takes little longer than one of them."""
    work = {(api, thinks): partial(loop, url, thinks) for api, loop in LOOPS.items() for thinks in [True, False]}
    for name, request in CONSTRAINED.items():
        for thinks in [True, False]:
            effort = "medium" if thinks else "none"
            work[name, thinks] = partial(ask_chat, url, False, **request, reasoning_effort=effort)
    with ThreadPoolExecutor(len(work)) as pool:
        yield {key: pool.submit(converse) for key, converse in work.items()}


def check_markup(reply):
    print(reply)
    for tag in ["think>", "tool_call>", "tool_response>", "<|im_"]:
        assert tag not in reply.text
    assert "think>" not in reply.reasoning


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("api", LOOPS)
def test_a_tool_loop(conversations, api, thinks):
    first, second = conversations[api, thinks].result()
    check_markup(first)
    assert first.calls == [("get_weather", {"city": "Paris"})]
    assert (bool(first.reasoning), first.text) == (thinks, "")
    if thinks:
        # After a result this model reasons well, and then often writes a stray tag or another turn. It does so with
        # the template's own form of a result too. So all that can be asked is that the result reached it.
        print(second)
        assert "17" in second.reasoning + second.text
    else:
        check_markup(second)
        assert "17" in second.text and not second.reasoning and not second.calls


@pytest.mark.parametrize("thinks", [True, False])
def test_a_forced_strict_call(conversations, thinks):
    reply, _ = conversations["forced", thinks].result()
    check_markup(reply)
    assert (bool(reply.reasoning), reply.text, reply.calls) == (thinks, "", [("get_weather", {"city": "Paris"})])


@pytest.mark.parametrize("thinks", [True, False])
def test_a_json_schema(conversations, thinks):
    reply, _ = conversations["schema", thinks].result()
    check_markup(reply)
    assert (bool(reply.reasoning), json.loads(reply.text)) == (thinks, {"city": "Paris"})
