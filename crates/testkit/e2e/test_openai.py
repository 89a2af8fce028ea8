"""Chat and completions through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_the_model_is_listed(client, model):
    assert [listed.id for listed in client.models.list()] == [model]


def test_chat_answers_and_its_stream_says_the_same(client, model):
    request = dict(model=model, messages=QUESTION, temperature=0, max_tokens=100, logprobs=True, top_logprobs=2)
    whole = client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    assert "Paris" in whole.choices[0].message.content

    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    deltas = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in deltas) == whole.choices[0].message.content
    scores = [entry for choice in deltas if choice.logprobs for entry in choice.logprobs.content]
    assert scores == whole.choices[0].logprobs.content
    assert deltas[-1].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_a_second_turn_reuses_the_first(client, model):
    messages = [{"role": "user", "content": "Name three large rivers, and say where each of them flows."}]
    first = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=40)
    messages += [first.choices[0].message, {"role": "user", "content": "Thanks."}]
    second = client.chat.completions.create(model=model, messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_a_seed_repeats_under_load(client, model):
    def sample(seed):
        reply = client.completions.create(model=model, prompt="Once upon a time", max_tokens=24, seed=seed, n=2)
        return [choice.text for choice in reply.choices]

    alone = sample(0)
    with ThreadPoolExecutor(8) as pool:
        crowded = list(pool.map(sample, range(8)))
    assert crowded[0] == alone
    assert alone[0] != alone[1] and crowded[1] != alone


def test_completions_stop_and_echo(client, model):
    reply = client.completions.create(model=model, prompt="1, 2, 3, 4,", temperature=0, max_tokens=30, stop=[" 7"])
    Completion.model_validate(reply.to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 5, 6,", "stop")

    prompt = "The sky is blue."
    scores = client.completions.create(model=model, prompt=prompt, max_tokens=0, echo=True, logprobs=1).choices[0]
    assert "".join(scores.logprobs.tokens) == scores.text == prompt
    assert scores.logprobs.token_logprobs[0] is None and max(scores.logprobs.token_logprobs[1:]) < 0


def test_errors_name_their_field(client, model):
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(model=model, messages=QUESTION, top_p=2)
    assert error.value.param == "top_p"
    with pytest.raises(openai.BadRequestError) as error:
        client.completions.create(model=model, prompt="word " * 20_000)
    assert error.value.code == "context_length_exceeded"


def test_the_model_is_retrieved_by_its_name(client, model):
    assert client.models.retrieve(model).id == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/another")


def test_a_bad_word_is_kept_out_of_an_answer_that_wants_it(client, model):
    reply = client.chat.completions.create(
        model=model, messages=QUESTION, temperature=0, max_tokens=30, extra_body={"bad_words": ["Paris"]}
    )
    assert "capital" in reply.choices[0].message.content and "Paris" not in reply.choices[0].message.content
