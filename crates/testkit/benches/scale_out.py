"""Split workers and replicas behind vllm-router, on two cores. Usage: scale_out.py BINARY [MODEL]"""

import json
import os
import random
import statistics
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from router import WORKER_CONFIG, routing
from server import post, serving

MODEL = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
CORES = sorted(os.sched_getaffinity(0))[:2]
ROUNDS = 3


def request(tokens: int, max_tokens: int) -> dict[str, Any]:
    prompt = random.choices(range(300, 30_000), k=tokens)
    return {"model": "any", "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}


def send(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers))


def seconds(url: str, body: dict[str, Any]) -> float:
    start = time.perf_counter()
    with send(url, body) as response:
        response.read()
    return time.perf_counter() - start


@contextmanager
def workers(cores: list[int | None], config: str = "") -> Iterator[list[str]]:
    with ExitStack() as stack:
        yield [stack.enter_context(serving(sys.argv[1], MODEL, config, core=core)) for core in cores]


def split(context: str, generation: str) -> Any:
    return routing("--policy", "round_robin", "--vllm-pd-disaggregation", "--prefill", context, "--decode", generation)


def handoff() -> None:
    """With the prompt cached on the context worker, a request through the router costs only what splitting adds.

    That is both workers' last block, the copies and the transfer. The generation worker has yet to see the prompt.
    """
    with workers([None, None], WORKER_CONFIG) as (context, generation), split(context, generation) as url:
        for _ in range(ROUNDS):
            body = request(4096, 1)
            prefill, added = seconds(context, body), seconds(url, body)
            # One of the two last blocks would have been computed anyway.
            added -= seconds(context, body)
            print(
                f"prefill of 4,096 {prefill:6.2f} s, hand-off {1e3 * added:5.0f} ms: {added / prefill:.1%}", flush=True
            )
        assert post(f"{generation}/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"] == 4064


def gaps(name: str, url: str) -> None:
    """One stream's gaps between tokens, while three long prompts arrive one after another."""
    with send(url, {**request(16, 8000), "stream": True, "detokenize": False}) as stream, ThreadPoolExecutor() as pool:
        stream.readline()
        prompts, times = pool.submit(lambda: sum(seconds(url, request(2048, 1)) for _ in range(ROUNDS))), []
        for line in stream:
            times += [time.perf_counter()] if line.startswith(b"data: {") else []
            if prompts.done():
                break
    between = [1e3 * (later - earlier) for earlier, later in pairwise(times)]
    median, worst, prompt = statistics.median(between), max(between), prompts.result() / ROUNDS
    print(f"{name:28} gaps: median {median:5.0f} ms, worst {worst:5.0f}; a prompt {prompt:.1f} s", flush=True)


def throughput(url: str) -> float:
    """Output tokens a second of 32 clients with a request each."""
    start = time.perf_counter()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(seconds, [url] * 32, [request(64, 64) for _ in range(32)]))
    return 32 * 64 / (time.perf_counter() - start)


def main() -> None:
    handoff()
    with workers([None]) as urls, routing("--worker-urls", *urls) as url:
        gaps("one server on two cores", url)
    with workers([*CORES], WORKER_CONFIG) as urls, split(*urls) as url:
        gaps("split, on a core each", url)
    with (
        workers([*CORES]) as urls,
        routing("--policy", "round_robin", "--worker-urls", urls[0]) as one,
        routing("--policy", "round_robin", "--worker-urls", *urls) as two,
    ):
        for _ in range(ROUNDS):
            alone, both = throughput(one), throughput(two)
            print(f"one-core replicas: one {alone:.0f} tokens/s, two {both:.0f}: {both / alone:.2f} times", flush=True)


if __name__ == "__main__":
    main()
