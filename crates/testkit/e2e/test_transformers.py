"""A real model against `transformers` in float32. Run with `-s` to see the figures."""

from pathlib import Path

import pytest
from conftest import post

torch = pytest.importorskip("torch", reason="the comparison with transformers needs torch")
transformers = pytest.importorskip("transformers")

# Any English will do.
TEXT = (Path(__file__).parents[3] / "LICENSE").read_text()
CHATS = [
    [{"role": "user", "content": "Explain how a bicycle stays upright."}],
    [{"role": "system", "content": "You are terse."}, {"role": "user", "content": "Write a Python function to sort."}],
    [
        {"role": "user", "content": "Où est le café ? 🙂"},
        {"role": "assistant", "content": "À gauche."},
        {"role": "user", "content": "Now tell a short story about it."},
    ],
]


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def logprobs(model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.no_grad()(lambda ids: reference(torch.tensor([ids])).logits[0].log_softmax(-1))


def test_prompt_logprobs_are_no_worse_than_its_own_in_bf16(client, model, tokenizer, logprobs):
    ids = tokenizer(" ".join(TEXT.split())).input_ids[:1000]
    assert len(ids) == 1000
    reply = client.completions.create(model=model, prompt=ids, max_tokens=0, echo=True, logprobs=0)
    expected = logprobs(ids)[range(999), ids[1:]]
    errors = (torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]) - expected).abs()
    in_bf16 = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with torch.no_grad():
        own_errors = (
            in_bf16(torch.tensor([ids])).logits[0].float().log_softmax(-1)[range(999), ids[1:]] - expected
        ).abs()
    print(f"mean error {errors.mean():.5f}, largest {errors.max():.5f}; in bf16 its own is {own_errors.mean():.5f}")
    assert errors.mean() < min(0.01, own_errors.mean())


@pytest.mark.parametrize("messages", CHATS)
def test_greedy_chat_agrees_up_to_near_ties(client, url, model, tokenizer, logprobs, messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
    assert post(f"{url}/tokenize", {"messages": messages})["tokens"] == prompt

    request = dict(model=model, temperature=0, max_tokens=64)
    ids = client.completions.create(**request, prompt=prompt, extra_body={"detokenize": False}).choices[0].token_ids
    chat = client.chat.completions.create(**request, messages=messages)
    assert chat.choices[0].message.content == tokenizer.decode(ids, skip_special_tokens=True)

    scores = logprobs(prompt + ids)[len(prompt) - 1 : -1]
    behind_best = scores.max(-1).values - scores[range(len(ids)), ids]
    print(f"{int((behind_best > 0).sum())} of {len(ids)} tokens differ, by at most {behind_best.max():.5f}")
    assert behind_best.max() < 0.02
