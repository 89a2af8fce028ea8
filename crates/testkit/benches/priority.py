"""Time to first token by priority, under saturation. Usage: priority.py BINARY"""

import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from server import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = "max_batch_size: 8\nscheduler_config: {waiting_queue_policy: priority}\n"
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 160, 32, 16


def first_token_seconds(url: str, priority: float) -> float:
    prompt = [random.randrange(300, 30_000) for _ in range(PROMPT_TOKENS)]
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True, "priority": priority}
    start = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        return [time.perf_counter() - start for line in response if line.startswith(b"data: {")][0]


def compare(url: str, name: str, favoured: float) -> None:
    """One request in eight has the priority `favoured`, and the rest have 0."""
    priorities = [favoured if index % 8 == 4 else 0.0 for index in range(REQUESTS)]
    with ThreadPoolExecutor(REQUESTS) as pool:
        seconds = list(pool.map(first_token_seconds, [url] * REQUESTS, priorities))
    few = statistics.median(seconds[4::8])
    rest = statistics.median(each for index, each in enumerate(seconds) if index % 8 != 4)
    print(f"{name:20}{few:14.2f}{rest:10.2f}{rest / few:8.1f}")


def main() -> None:
    with serving(sys.argv[1], MODEL, CONFIG) as url:
        print(f"{'median seconds':20}{'one in eight':>14}{'the rest':>10}{'ratio':>8}")
        compare(url, "1.0 against 0.0", 1.0)
        compare(url, "all equal", 0.0)


if __name__ == "__main__":
    main()
