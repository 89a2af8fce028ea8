"""What the store costs, on the fake executor. Usage: store.py DEV_BINARY [STORE_URL]"""

import json
import re
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from server import post, serving

ROUNDS, BATCHES = 500, [1_000, 1_000, 10_000, 100_000]
OPEN_BATCHES = [500, 2_000, 8_000]
# 100,000 items of this size come just under the limit of 256 MiB.
FULL_SIZE_ITEMS, FULL_SIZE_PADDING = 100_000, 2_500
MESSAGE = {"max_tokens": 64, "messages": [{"role": "user", "content": "Hi"}]}


def read(url: str | urllib.request.Request) -> str:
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


def respond_during(url: str, name: str, request: urllib.request.Request) -> str:
    """Sends responses one after another while `request` is being answered, and gives its reply."""
    start = time.perf_counter()
    waits = []
    failures = 0
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(read, request)
        while not reply.done():
            try:
                waits.append(respond(url, True))
            except urllib.error.HTTPError:
                failures += 1
    seconds = time.perf_counter() - start
    waits = waits or [float("nan")]
    print(f"{name:>8}{seconds:10.2f}{statistics.median(waits):12.1f}{max(waits):12.1f}{failures:10}", flush=True)
    return reply.result()


def full_size_batch(url: str) -> None:
    params = {**MESSAGE, "padding": "a" * FULL_SIZE_PADDING}
    body = json.dumps({"requests": [{"custom_id": str(index), "params": params} for index in range(FULL_SIZE_ITEMS)]})
    print(f"responses beside a batch of {len(body) / 2**20:.0f} MiB")
    print(f"{'':8}{'seconds':>10}{'median ms':>12}{'worst ms':>12}{'failures':>10}")
    batch = respond_during(url, "create", urllib.request.Request(f"{url}/v1/messages/batches", body.encode()))
    path = f"{url}/v1/messages/batches/{json.loads(batch)['id']}"
    respond_during(url, "cancel", urllib.request.Request(f"{path}/cancel", method="POST"))
    wait_for_end(path)
    respond_during(url, "delete", urllib.request.Request(path, method="DELETE"))


def wait_for_end(path: str) -> None:
    while json.loads(read(path))["processing_status"] != "ended":
        time.sleep(0.01)


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def open_batches(url: str, count: int) -> None:
    """Queues one-item batches behind a large one, so that all are open at once. Then it cancels that, and they run."""
    batches = f"{url}/v1/messages/batches"
    large = post(batches, {"requests": [{"custom_id": str(index), "params": MESSAGE} for index in range(100_000)]})
    paths: list[str] = []
    small = {"requests": [{"custom_id": "only", "params": MESSAGE}]}
    create = seconds_for(lambda: paths.extend(f"{batches}/{post(batches, small)['id']}" for _ in range(count)))
    assert post(f"{batches}/{large['id']}/cancel", {})["request_counts"]["canceled"] > 0, "the large one ended early"
    run = seconds_for(lambda: wait_for_end(paths[-1]))
    print(f"{count:8}{1e3 * create / count:12.2f}{1e3 * run / count:12.2f}", flush=True)


def main() -> None:
    store = ["--store", sys.argv[2]] if len(sys.argv) > 2 else []
    with serving(sys.argv[1], "", "", "--backend", "fake", *store) as url:
        rounds = [(respond(url, False), respond(url, True)) for _ in range(ROUNDS)]
        plain, stored = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"median ms for a response: {plain:.2f} not stored, {stored:.2f} stored")
        print(f"{'items':>8}{'seconds':>10}{'resident MiB':>14}")
        for size in BATCHES:
            run_batch(url, size)
        full_size_batch(url)
    with serving(sys.argv[1], "", "", "--backend", "fake", "--max-batch-size", "4", *store) as url:
        print(f"ms for each of many open batches\n{'batches':>8}{'to create':>12}{'to run':>12}")
        for count in OPEN_BATCHES:
            open_batches(url, count)


if __name__ == "__main__":
    main()
