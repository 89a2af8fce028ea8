"""Prefill and decoding on a GPU, over HTTP, with random weights. Usage: gpu_speed.py BINARY [SHAPE...]"""

import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import random_model
from server import post, serving

CONTEXT, STEPS, ROUNDS = 1000, 64, 3
GREEDY = {"temperature": 0.0}
NUCLEUS = {"temperature": 0.7, "top_p": 0.9}


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(100_000), k=length) for _ in range(count)]


def seconds(url: str, batch: list[list[int]], max_tokens: int, sampling: dict[str, float]) -> float:
    """How long it takes, with 32 prompts to a request."""
    body = {"max_tokens": max_tokens, "ignore_eos": True, "detokenize": False, **sampling}
    bodies = [{**body, "prompt": batch[first : first + 32]} for first in range(0, len(batch), 32)]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(post, [f"{url}/v1/completions"] * len(bodies), bodies))
    assert sum(reply["usage"]["completion_tokens"] for reply in replies) == len(batch) * max_tokens
    return time.perf_counter() - start


def step_seconds(url: str, batch: list[list[int]], sampling: dict[str, float]) -> float:
    """The prompts are cached by the first request, and the rest of a request's cost is subtracted."""
    seconds(url, batch, 1, sampling)
    runs = [seconds(url, batch, STEPS + 1, sampling) - seconds(url, batch, 1, sampling) for _ in range(ROUNDS)]
    return statistics.median(runs) / STEPS


def measure(url: str) -> None:
    for count, length in [(1, CONTEXT), (8, CONTEXT), (1, 16 * CONTEXT)]:
        taken = statistics.median(seconds(url, prompts(count, length), 1, GREEDY) for _ in range(ROUNDS))
        print(f"  {f'prefill {count} of {length}':28}{1e3 * taken:10.2f}{count * length / taken:10.0f}", flush=True)
    for count, length, sampling in [
        (1, CONTEXT, GREEDY),
        (1, CONTEXT, NUCLEUS),
        (1, 16 * CONTEXT, GREEDY),
        (32, CONTEXT, GREEDY),
        (256, CONTEXT, GREEDY),
    ]:
        step = step_seconds(url, prompts(count, length), sampling)
        name = f"decode {count} at {length}{'' if sampling == GREEDY else ', top-p'}"
        print(f"  {name:28}{1e3 * step:10.2f}{count / step:10.0f}", flush=True)
    taken = seconds(url, prompts(256, CONTEXT), CONTEXT, GREEDY)
    print(f"  {f'256 of {CONTEXT} in and out':28}{1e3 * taken:10.2f}{256 * CONTEXT / taken:10.0f}", flush=True)


def main() -> None:
    for name in sys.argv[2:] or random_model.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            random_model.write(random_model.SHAPES[name], Path(folder))
            start = time.perf_counter()
            with serving(sys.argv[1], folder, "", "--backend", "cuda") as url:
                print(f"{f'{name}, up in {time.perf_counter() - start:.0f} s':30}{'ms':>10}{'tokens/s':>10}")
                measure(url)


if __name__ == "__main__":
    main()
