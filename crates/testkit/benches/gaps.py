"""A stream's gaps while other prompts are read, and what short steps cost those prompts. Usage: gaps.py BINARY [MODEL]

Servers with the default step time and with one second take turns at reading a prompt beside a stream.
"""

import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from server import DEFAULT_MODEL, post, serving

ROUNDS, PROMPT_TOKENS = 5, 2048


def request(prompt_tokens: int, max_tokens: int) -> dict[str, Any]:
    prompt = [random.randrange(300, 30_000) for _ in range(prompt_tokens)]
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "detokenize": False}


def read_prompt(url: str) -> float:
    """Tokens a second."""
    start = time.perf_counter()
    post(f"{url}/v1/completions", request(PROMPT_TOKENS, 1))
    return PROMPT_TOKENS / (time.perf_counter() - start)


def beside_a_stream(url: str) -> tuple[float, list[float]]:
    """The prompt's speed, and the stream's gaps meanwhile."""
    body = json.dumps({**request(16, 4000), "stream": True}).encode()
    with urllib.request.urlopen(f"{url}/v1/completions", body) as stream, ThreadPoolExecutor() as pool:
        stream.readline()
        times = [time.perf_counter()]
        prompt = pool.submit(read_prompt, url)
        for line in stream:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
            if prompt.done():
                break
    return prompt.result(), [later - earlier for earlier, later in pairwise(times)]


def main(binary: str, model: str = DEFAULT_MODEL) -> None:
    with serving(binary, model) as default, serving(binary, model, "step_time_s: 1") as long:
        servers = {"the default": default, "one second": long}
        for url in servers.values():
            read_prompt(url)
        rounds = [{name: beside_a_stream(url) for name, url in servers.items()} for _ in range(ROUNDS)]
    for name in servers:
        gaps = [gap for runs in rounds for gap in runs[name][1]]
        speed = statistics.median(runs[name][0] for runs in rounds)
        share = statistics.median(runs[name][0] / runs["one second"][0] for runs in rounds)
        print(
            f"{name:12} gaps: median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f}; "
            f"the prompt: {speed:.0f} tokens/s, {share:.2f} of that with one second"
        )


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
