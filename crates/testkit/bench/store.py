"""What the store costs, on the fake executor. Usage: store.py DEV_BINARY [STORE_URL]"""

import json
import re
import statistics
import sys
import time
import urllib.request

from server import post, serving

ROUNDS, BATCHES = 500, [1_000, 1_000, 10_000, 100_000]
MESSAGE = {"max_tokens": 64, "messages": [{"role": "user", "content": "Hi"}]}


def read(url: str) -> str:
    with urllib.request.urlopen(url) as response:
        return str(response.read().decode())


def respond(url: str, store: bool) -> float:
    start = time.perf_counter()
    post(f"{url}/v1/responses", {"input": "Tell me more. " * 100, "store": store})
    return 1e3 * (time.perf_counter() - start)


def resident_mib(url: str) -> float:
    return int(re.findall(r"cpu_memory_usage_bytes\S* (\d+)", read(f"{url}/metrics"))[-1]) / 2**20


def run_batch(url: str, size: int) -> None:
    requests = [{"custom_id": str(index), "params": MESSAGE} for index in range(size)]
    start, memory = time.perf_counter(), []
    path = f"{url}/v1/messages/batches/{post(f'{url}/v1/messages/batches', {'requests': requests})['id']}"
    while json.loads(read(path))["processing_status"] != "ended":
        memory.append(resident_mib(url))
        time.sleep(0.01)
    assert read(f"{path}/results").count('"succeeded"') == size
    print(f"{size:8}{time.perf_counter() - start:10.2f}{max([*memory, resident_mib(url)]):14.0f}", flush=True)


def main() -> None:
    store = ["--store", sys.argv[2]] if len(sys.argv) > 2 else []
    with serving(sys.argv[1], "", "", "--backend", "fake", *store) as url:
        rounds = [(respond(url, False), respond(url, True)) for _ in range(ROUNDS)]
        plain, stored = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"median ms for a response: {plain:.2f} not stored, {stored:.2f} stored")
        print(f"{'items':>8}{'seconds':>10}{'resident MiB':>14}")
        for size in BATCHES:
            run_batch(url, size)


if __name__ == "__main__":
    main()
