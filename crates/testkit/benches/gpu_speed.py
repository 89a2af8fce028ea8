"""Prefill and decoding on a GPU, over HTTP, with random weights."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gpu_server
import random_model
from server import post

GREEDY = {"temperature": 0.0}
NUCLEUS = {"temperature": 0.7, "top_p": 0.9}
# A piece of work's name, its seconds, and its tokens.
Measurement = tuple[str, float, int]


@dataclass(frozen=True)
class Setup:
    """A model's shape, and how it is served."""

    shape: str
    # How many requests run together for the throughput. The KV of that many fits an H100.
    concurrency: int
    flags: tuple[str, ...] = ()


FP8_KV = ("--kv-cache-dtype", "fp8")
SETUPS = {
    "llama-3.1-8b": Setup("llama-3.1-8b", 224),
    "llama-3.1-8b-fp8": Setup("llama-3.1-8b", 512, ("--quantization", "fp8", *FP8_KV)),
    "llama-3.1-8b-int4": Setup("llama-3.1-8b", 256, ("--quantization", "int4")),
    "gpt-oss-20b": Setup("gpt-oss-20b", 512),
}


@dataclass(frozen=True)
class Workload:
    context: int
    steps: int
    rounds: int
    small_batch: int
    vocabulary: int

    def prompts(self, count: int, length: int) -> list[list[int]]:
        return [random.choices(range(self.vocabulary), k=length) for _ in range(count)]

    def prefill_seconds(self, url: str, count: int, length: int) -> float:
        return statistics.median(seconds(url, self.prompts(count, length), 1, GREEDY) for _ in range(self.rounds))

    def step_seconds(self, url: str, count: int, length: int, sampling: dict[str, float]) -> float:
        """The prompts are cached by the first request, and the rest of a request's cost is subtracted."""
        batch = self.prompts(count, length)
        seconds(url, batch, 1, sampling)
        runs = [
            seconds(url, batch, self.steps + 1, sampling) - seconds(url, batch, 1, sampling) for _ in range(self.rounds)
        ]
        return statistics.median(runs) / self.steps


REAL = Workload(context=1000, steps=64, rounds=3, small_batch=32, vocabulary=100_000)
TINY = Workload(context=4, steps=3, rounds=1, small_batch=2, vocabulary=900)


def seconds(url: str, batch: list[list[int]], max_tokens: int, sampling: dict[str, float]) -> float:
    """How long it takes, with 32 prompts to a request."""
    body = {"max_tokens": max_tokens, "ignore_eos": True, "detokenize": False, **sampling}
    bodies = [{**body, "prompt": batch[first : first + 32]} for first in range(0, len(batch), 32)]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(post, [f"{url}/v1/completions"] * len(bodies), bodies))
    assert sum(reply["usage"]["completion_tokens"] for reply in replies) == len(batch) * max_tokens
    return time.perf_counter() - start


def latencies(url: str, workload: Workload) -> Iterator[Measurement]:
    context = workload.context
    for count, length in [(1, context), (8, context), (1, 16 * context)]:
        yield f"prefill {count} of {length}", workload.prefill_seconds(url, count, length), count * length
    for count, length, sampling in [
        (1, context, GREEDY),
        (1, context, NUCLEUS),
        (1, 16 * context, GREEDY),
        (workload.small_batch, context, GREEDY),
    ]:
        name = f"decode {count} at {length}{'' if sampling == GREEDY else ', top-p'}"
        yield name, workload.step_seconds(url, count, length, sampling), count


def throughput(url: str, workload: Workload, concurrency: int) -> Measurement:
    """The requests are sent at once, and their prompts' time counts."""
    context = workload.context
    taken = seconds(url, workload.prompts(concurrency, context), context, GREEDY)
    return f"{concurrency} of {context} in and out", taken, concurrency * context


def measure(arguments: argparse.Namespace, setup: Setup, model: Path) -> Iterator[Measurement]:
    workload = TINY if arguments.tiny else REAL
    concurrency = arguments.concurrency or (3 if arguments.tiny else setup.concurrency)
    flags = [*setup.flags, "--max-batch-size", str(max(concurrency, workload.small_batch))]
    flags += ["--free-gpu-memory-fraction", "0.01" if arguments.tiny else "0.95"]
    flags += ["--deterministic"] if arguments.deterministic else []
    start = time.perf_counter()
    with gpu_server.serving_on_gpu(arguments, model, "", *flags) as url:
        yield "start", time.perf_counter() - start, 0
        if arguments.only != "throughput":
            yield from latencies(url, workload)
        if arguments.only != "latencies":
            yield throughput(url, workload, concurrency)


def main() -> None:
    parser = gpu_server.parser(__doc__)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=f"by default, all of {', '.join(SETUPS)}")
    parser.add_argument("--only", choices=["latencies", "throughput"])
    parser.add_argument("--concurrency", type=int, help="by default, the setup's own")
    parser.add_argument("--deterministic", action="store_true", help="serve with --deterministic")
    parser.add_argument("--models", type=Path, help="a folder in which the models are kept from run to run")
    arguments = parser.parse_intermixed_args()
    results = []
    for name in arguments.setups or SETUPS:
        setup = SETUPS[name]
        with tempfile.TemporaryDirectory() as scratch:
            model = (arguments.models or Path(scratch)) / setup.shape
            if not model.exists():
                random_model.write(random_model.shape(setup.shape, arguments.tiny), model)
            print(f"{name:30}{'ms':>10}{'tokens/s':>10}")
            for work, taken, tokens in measure(arguments, setup, model):
                print(f"  {work:28}{1e3 * taken:10.2f}{tokens / taken:10.0f}", flush=True)
                results.append({"name": f"{name} {work}", "seconds": taken, "tokens_per_second": tokens / taken})
                gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
