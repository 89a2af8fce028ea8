"""Prefill and decoding on a GPU, over HTTP, with random weights."""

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


@dataclass(frozen=True)
class Workload:
    context: int
    steps: int
    rounds: int
    # A small batch and a full one.
    batches: tuple[int, int]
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


REAL = Workload(context=1000, steps=64, rounds=3, batches=(32, 256), vocabulary=100_000)
TINY = Workload(context=4, steps=3, rounds=1, batches=(2, 3), vocabulary=900)


def seconds(url: str, batch: list[list[int]], max_tokens: int, sampling: dict[str, float]) -> float:
    """How long it takes, with 32 prompts to a request."""
    body = {"max_tokens": max_tokens, "ignore_eos": True, "detokenize": False, **sampling}
    bodies = [{**body, "prompt": batch[first : first + 32]} for first in range(0, len(batch), 32)]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = list(pool.map(post, [f"{url}/v1/completions"] * len(bodies), bodies))
    assert sum(reply["usage"]["completion_tokens"] for reply in replies) == len(batch) * max_tokens
    return time.perf_counter() - start


def measure(url: str, workload: Workload) -> Iterator[tuple[str, float, int]]:
    """Each piece of work's name, its seconds, and its tokens."""
    context = workload.context
    small, full = workload.batches
    for count, length in [(1, context), (8, context), (1, 16 * context)]:
        yield f"prefill {count} of {length}", workload.prefill_seconds(url, count, length), count * length
    for count, length, sampling in [
        (1, context, GREEDY),
        (1, context, NUCLEUS),
        (1, 16 * context, GREEDY),
        (small, context, GREEDY),
        (full, context, GREEDY),
    ]:
        name = f"decode {count} at {length}{'' if sampling == GREEDY else ', top-p'}"
        yield name, workload.step_seconds(url, count, length, sampling), count
    taken = seconds(url, workload.prompts(full, context), context, GREEDY)
    yield f"{full} of {context} in and out", taken, full * context


def main() -> None:
    parser = gpu_server.parser(__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"by default, {' and '.join(random_model.SHAPES)}")
    arguments = parser.parse_intermixed_args()
    flags = ["--free-gpu-memory-fraction", "0.01"] if arguments.tiny else []
    results = []
    for shape in arguments.shapes or random_model.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            random_model.write(random_model.shape(shape, arguments.tiny), Path(folder))
            start = time.perf_counter()
            with gpu_server.serving_on_gpu(arguments, Path(folder), "", *flags) as url:
                print(f"{f'{shape}, up in {time.perf_counter() - start:.0f} s':30}{'ms':>10}{'tokens/s':>10}")
                for name, taken, tokens in measure(url, TINY if arguments.tiny else REAL):
                    print(f"  {name:28}{1e3 * taken:10.2f}{tokens / taken:10.0f}", flush=True)
                    results.append({"name": f"{shape} {name}", "seconds": taken, "tokens_per_second": tokens / taken})
                    gpu_server.save(results, arguments.json)


if __name__ == "__main__":
    main()
