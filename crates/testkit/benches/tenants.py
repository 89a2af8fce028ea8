"""How fairly tenants share a saturated server. Usage: tenants.py BINARY [MODEL]"""

import hashlib
import json
import random
import re
import statistics
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from server import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS, WAITING = 8, 200
WEIGHTS = {"heavy": 2, "light": 1}
SINGLE_REQUESTS = 12
SECONDS = 40
# The most prompt tokens and output tokens of each tenant's requests.
Shape = tuple[int, int]
SHAPES: dict[str, dict[str, Shape]] = {
    "alike": {"heavy": (48, 24), "light": (48, 24)},
    "heavy reads, light writes": {"heavy": (160, 4), "light": (16, 32)},
}


def config() -> str:
    """A tenant's key is its name."""
    tenants = [
        {"name": name, "weight": weight, "api_key_sha256": hashlib.sha256(name.encode()).hexdigest()}
        for name, weight in WEIGHTS.items()
    ]
    limits = {"max_queue_length": 4 * WAITING}
    return json.dumps(
        {"tenants": tenants, "max_batch_size": SLOTS, "limits_config": limits, "serve_graceful_shutdown_timeout_s": 1}
    )


def complete(url: str, tenant: str, shape: Shape, rng: random.Random) -> float:
    """Gives the seconds to the first token."""
    prompt = [rng.randrange(1000, 20000) for _ in range(rng.randint(shape[0] // 2, shape[0]))]
    body = {"prompt": prompt, "max_tokens": rng.randint(shape[1] // 2, shape[1]), "ignore_eos": True, "stream": True}
    headers = {"Authorization": f"Bearer {tenant}"}
    started = time.monotonic()
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    ) as reply:
        next(line for line in reply if line.startswith(b"data:"))
        waited = time.monotonic() - started
        reply.read()
    return waited


def metric(url: str, pattern: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return sum(map(float, re.findall(rf"(?m)^trtllm_{pattern}.*\}} (\S+)$", reply.read().decode())))


@contextmanager
def flooded(binary: str, model: str, shapes: dict[str, Shape], clients: int) -> Iterator[str]:
    """A server on which each of these tenants keeps so many requests open."""
    has_ended = Event()

    def flood(url: str, tenant: str, seed: int) -> None:
        rng = random.Random(f"{tenant}{seed}")
        while not has_ended.is_set():
            complete(url, tenant, shapes[tenant], rng)

    # The server stops first, which ends the requests that still wait.
    with (
        ThreadPoolExecutor(clients * len(shapes)) as pool,
        serving(binary, model, config()) as url,
    ):
        floods = [pool.submit(flood, url, tenant, seed) for seed in range(clients) for tenant in shapes]
        try:
            time.sleep(5)
            yield url
            assert not any(each.done() for each in floods), "a client failed"
        finally:
            has_ended.set()


def single_requests(binary: str, model: str) -> None:
    shape, rng = SHAPES["alike"]["heavy"], random.Random(0)
    with flooded(binary, model, {"heavy": shape}, WAITING + SLOTS) as url:
        waiting = metric(url, "num_requests_waiting")
        print(f"With {waiting:.0f} requests of one tenant waiting, seconds to the first token of")
        waits = [complete(url, "light", shape, rng) for _ in range(SINGLE_REQUESTS)]
        print(f"  another tenant's request: median {statistics.median(waits):.2f}, worst {max(waits):.2f}")
        print(f"  one more of its own: {complete(url, 'heavy', shape, rng):.2f}", flush=True)


def shares(binary: str, model: str, name: str, shapes: dict[str, Shape]) -> None:
    def tokens(url: str) -> list[float]:
        return [metric(url, f'tenant_(?:prompt|generation)_tokens_total.*tenant="{tenant}"') for tenant in WEIGHTS]

    with flooded(binary, model, shapes, 4 * SLOTS) as url:
        before = tokens(url)
        time.sleep(SECONDS)
        heavy, light = (end - start for start, end in zip(before, tokens(url), strict=True))
    print(
        f"Weights of 2 and 1, {name}: {heavy:.0f} and {light:.0f} tokens, which is {heavy / light:.2f} to 1", flush=True
    )


def main() -> None:
    binary = sys.argv[1]
    model = sys.argv[2] if len(sys.argv) > 2 else MODEL
    single_requests(binary, model)
    for name, shapes in SHAPES.items():
        shares(binary, model, name, shapes)


if __name__ == "__main__":
    main()
