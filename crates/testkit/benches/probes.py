"""How long the probes take under long prefills and a full queue. Usage: probes.py BINARY [MODEL]"""

import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from server import serving

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CONFIG = "max_batch_size: 4\nmax_num_tokens: 4096\nkv_cache_config: {max_tokens: 12288}"
PROMPTS, PROMPT_TOKENS, SECONDS = 64, 3000, 120


def latencies(url: str) -> list[float]:
    """Any status but 200 raises. Pauses are random, so that probes meet every part of a step."""
    taken, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        urllib.request.urlopen(url).close()
        taken.append(time.perf_counter() - start)
        time.sleep(random.random())
    return taken


def main() -> None:
    prompts = [random.choices(range(300, 30_000), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    load = json.dumps({"prompt": prompts, "max_tokens": 500, "ignore_eos": True, "stream": True}).encode()
    paths = ["/health", "/health_generate"]
    with (
        serving(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else MODEL, CONFIG) as url,
        urllib.request.urlopen(f"{url}/v1/completions", load),
        ThreadPoolExecutor() as pool,
    ):
        print(f"{'ms':18}{'probes':>8}{'median':>10}{'longest':>10}")
        for path, taken in zip(paths, pool.map(latencies, [url + path for path in paths]), strict=True):
            print(f"{path:18}{len(taken):8}{1e3 * statistics.median(taken):10.1f}{1e3 * max(taken):10.1f}")


if __name__ == "__main__":
    main()
