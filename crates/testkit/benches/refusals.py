"""What refusing prompts of 5 MB costs, and what it does to a stream and a probe beside them."""

import json
import statistics
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from server import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUGE = json.dumps({"messages": [{"role": "user", "content": "Some plain words of prose. " * 185_000}]}).encode()


def timed(url: str, body: bytes | None, expected: int) -> float:
    started = time.monotonic()
    try:
        status = urllib.request.urlopen(url, body).status
    except urllib.error.HTTPError as error:
        status = error.code
    assert status == expected, status
    return time.monotonic() - started


def gaps(url: str) -> list[float]:
    body = json.dumps({"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "stream": True, "logprobs": 0})
    with urllib.request.urlopen(f"{url}/v1/completions", body.encode()) as events:
        return [after - before for before, after in pairwise(time.monotonic() for line in events if line.strip())]


def show(what: str, times: list[float]) -> None:
    print(f"{what}: {len(times)}, median {statistics.median(times) * 1e3:.0f} ms, worst {max(times) * 1e3:.0f} ms")


def main() -> None:
    # One thread, so that the other core is the text workers' and the clients'.
    with serving(sys.argv[1], MODEL, "", "--threads", "1") as url, ThreadPoolExecutor(5) as pool:
        chat = f"{url}/v1/chat/completions"
        show("Refusals alone", [timed(chat, HUGE, 400) for _ in range(10)])
        show("A stream's gaps alone", gaps(url))

        stream, probes = pool.submit(gaps, url), []

        def flood() -> list[float]:
            return [timed(chat, HUGE, 400) for _ in iter(stream.done, True)]

        floods = [pool.submit(flood) for _ in range(4)]
        while not stream.done():
            probes.append(timed(f"{url}/health", None, 200))
            time.sleep(0.05)
        show("Refusals, four at a time", [took for each in floods for took in each.result()])
        show("A stream's gaps beside them", stream.result())
        show("/health beside them", probes)


if __name__ == "__main__":
    main()
