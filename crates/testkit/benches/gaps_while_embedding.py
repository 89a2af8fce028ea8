"""A chat stream's gaps while 10,000 passages are embedded by the same server. Usage: gaps_while_embedding.py BINARY

Each is first timed alone, and then they run together, with the passages at a low priority and at the default one.
"""

import json
import random
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from passages import PASSAGE_TOKENS, text
from server import DEFAULT_MODEL, post, serving

MORE_MODELS = "models: [sentence-transformers/all-MiniLM-L6-v2, cross-encoder/ms-marco-MiniLM-L6-v2]"
PASSAGES, PER_REQUEST, CLIENTS = 10_000, 500, 4
REPLY_TOKENS = 200
SECONDS_ALONE = 15


def embed(url: str, priority: float) -> float:
    """Passages a second."""
    rng = random.Random(0)
    passages = [text(rng, rng.randint(*PASSAGE_TOKENS)) for _ in range(PASSAGES)]

    def send(first: int) -> int:
        body = {"input": passages[first : first + PER_REQUEST], "priority": priority, "encoding_format": "base64"}
        return len(post(f"{url}/v1/embeddings", body)["data"])

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        count = sum(pool.map(send, range(0, PASSAGES, PER_REQUEST)))
    return count / (time.perf_counter() - start)


def chat(url: str, is_done: Callable[[], bool], pause: float) -> list[float]:
    """The gaps between the chunks of streams that follow one another, with this many seconds between two."""
    messages = [{"role": "user", "content": "Tell me a long story."}]
    body = json.dumps({"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "stream": True}).encode()
    gaps: list[float] = []
    while not is_done():
        # The wait for the first chunk counts too.
        times = [time.perf_counter()]
        with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as stream:
            times.extend(time.perf_counter() for line in stream if line.startswith(b"data: {"))
        gaps.extend(later - earlier for earlier, later in pairwise(times))
        time.sleep(pause)
    return gaps


def describe(gaps: list[float]) -> str:
    speed = len(gaps) / sum(gaps)
    return f"chat {speed:.1f} chunks/s, median gap {statistics.median(gaps):.3f} s, worst {max(gaps):.3f} s"


def main(binary: str) -> None:
    with serving(binary, DEFAULT_MODEL, MORE_MODELS) as url, ThreadPoolExecutor() as pool:
        end = time.perf_counter() + SECONDS_ALONE
        print(f"alone: {describe(chat(url, lambda: time.perf_counter() > end, 0))}", flush=True)
        print(f"alone: {embed(url, 0.5):.0f} passages/s", flush=True)
        for priority in [0.1, 0.5]:
            speed = pool.submit(embed, url, priority)
            # The pauses stand for a reader, and keep the run to minutes.
            gaps = chat(url, speed.done, 5)
            print(f"priority {priority}: {describe(gaps)}; {speed.result():.0f} passages/s", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
