# mypy: disable-error-code="import-not-found, no-untyped-call"
"""What LoRA adapters cost in throughput, and how close one is to `peft`. Usage: adapters.py BINARY [MODEL [FLAG...]]

It needs `torch`, `transformers` and `peft`, which writes adapters of random weights for every linear layer but
the head. A server without LoRA and one with the adapters take turns at the same workloads. The flags are for both.
"""

import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from server import DEFAULT_MODEL, post, serving

ADAPTERS, RANK, CLIENTS, ROUNDS = 8, 16, 16, 7
NAMES = [f"adapter-{index}" for index in range(ADAPTERS)]
# Each has the tokens of a prompt and of a reply.
WORKLOADS = {"batch": (64, 64), "mostly decoding": (8, 128)}


def random_prompt(tokens: int) -> list[int]:
    return [random.randrange(300, 30_000) for _ in range(tokens)]


def write_adapters(model: str, folder: Path, prompt: list[int]) -> list[float]:
    """Gives the logprobs of the prompt with the last of them, in float32."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for name in NAMES:
            for key, weights in adapted.named_parameters():
                if "lora_" in key:
                    weights.normal_(std=0.02)
            adapted.save_pretrained(folder / name)
        logprobs = adapted(torch.tensor([prompt])).logits[0].log_softmax(-1)
    return [logprobs[position, token].item() for position, token in enumerate(prompt[1:])]


def largest_error(url: str, name: str | None, prompt: list[int], expected: list[float]) -> float:
    body = {"model": name, "prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    scores: list[float] = post(f"{url}/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]
    return max(abs(score - wanted) for score, wanted in zip(scores, expected, strict=True))


def throughput(url: str, names: list[str | None], prompt_tokens: int, max_tokens: int) -> float:
    """Output tokens a second, when the clients are spread evenly over these models."""

    def ask(client: int) -> Any:
        body = {"model": names[client % len(names)], "prompt": random_prompt(prompt_tokens), "max_tokens": max_tokens}
        return post(f"{url}/v1/completions", {**body, "ignore_eos": True, "temperature": 0})

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        tokens: int = sum(reply["usage"]["completion_tokens"] for reply in pool.map(ask, range(CLIENTS)))
    return tokens / (time.perf_counter() - start)


def compare(plain: str, adapted: str) -> None:
    for workload, tokens in WORKLOADS.items():
        rounds = [(throughput(plain, [None], *tokens), throughput(adapted, [*NAMES], *tokens)) for _ in range(ROUNDS)]
        base_speed, adapted_speed = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
        shares = sorted(with_adapters / without for without, with_adapters in rounds)
        print(
            f"{workload:16} base {base_speed:.1f} tokens/s, {ADAPTERS} adapters {adapted_speed:.1f}: "
            f"{statistics.median(shares):.1%}, from {shares[0]:.1%} to {shares[-1]:.1%}"
        )


def main(binary: str, model: str = DEFAULT_MODEL, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        prompt = random_prompt(100)
        expected = write_adapters(model, Path(folder), prompt)
        modules = ["--lora-modules", *(f"{name}={folder}/{name}" for name in NAMES)]
        with serving(binary, model, "", "--kv-cache-dtype", "f32", *modules) as url:
            error, without = (largest_error(url, name, prompt, expected) for name in (NAMES[-1], None))
            print(f"in f32, logprobs are within {error:.5f} of peft's. Those of the base model are {without:.1f} away")
        with serving(binary, model, "", *flags) as plain, serving(binary, model, "", *flags, *modules) as adapted:
            compare(plain, adapted)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
