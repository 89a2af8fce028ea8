"""Three tenants overload `hilt serve` on loopback. It fails on a 5xx, a lost request, a leak, or a starved tenant."""

import argparse
import hashlib
import json
import random
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from server import serving
from soak_clients import TENANTS, TIMEOUT_S, Result, places_left, visit

SLOTS, QUEUE, OVERLOAD = 8, 16, 10
KEYS = {name: hashlib.sha256(name.encode()).hexdigest() for name in TENANTS}
LIMIT_PER_MINUTE = 60
# The pool is small, so that it fills early and requests are preempted.
CONFIG = f"""
max_batch_size: {SLOTS}
kv_cache_config: {{max_tokens: 2048}}
scheduler_config: {{waiting_queue_policy: priority, waiting_queue_max_wait_s: 10}}
limits_config: {{max_queue_length: {QUEUE}, body_timeout_s: {TIMEOUT_S}, send_timeout_s: {TIMEOUT_S}}}
tenants:
  - {{name: large, api_key_sha256: "{KEYS["large"]}", weight: 2}}
  - {{name: small, api_key_sha256: "{KEYS["small"]}"}}
  - {{name: limited, api_key_sha256: "{KEYS["limited"]}", requests_per_minute: {LIMIT_PER_MINUTE}, max_priority: 0.5}}
"""
GAUGES = ["kv_cache_used_blocks", "num_requests_running", "num_requests_waiting", "tenant_requests_in_flight"]
MAX_GROWTH = 1.05
# Kubernetes gives a probe one second by default. One that generates waits for a step or two.
MAX_PROBE_S = {"/health": 1, "/health_generate": 5}


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=60) as response:
        return str(response.read().decode())


def series(url: str) -> dict[str, float]:
    """Each metric's sum over its labels."""
    sums: dict[str, float] = {}
    for name, value in re.findall(r"(?m)^trtllm_(\w+)\{.*\} (\S+)$", get(f"{url}/metrics")):
        sums[name] = sums.get(name, 0) + float(value)
    return sums


def client(url: str, seed: int, until: float) -> list[tuple[str, Result]]:
    rng, results = random.Random(seed), []
    while time.monotonic() < until:
        # It comes back far sooner than Retry-After asks.
        time.sleep(rng.uniform(0, 2))
        results.append(visit(url.removeprefix("http://"), rng))
    return results


def watch(url: str, until: float) -> tuple[list[float], dict[str, list[float]]]:
    """The server's memory in MB, and how long each probe took. A probe that fails raises."""
    memory: list[float] = []
    probes: dict[str, list[float]] = {"/health": [], "/health_generate": []}
    while time.monotonic() < until:
        memory.append(series(url)["cpu_memory_usage_bytes"] / 1e6)
        for path, times in probes.items():
            started = time.monotonic()
            get(url + path)
            times.append(time.monotonic() - started)
        time.sleep(1)
    return memory, probes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()

    clients = OVERLOAD * (SLOTS + QUEUE)
    with tempfile.TemporaryFile("w+") as log:
        flags = ["--log-level", "info", "--log-format", "json"]
        with serving(args.binary, args.model, CONFIG, *flags, log=log) as url, ThreadPoolExecutor(clients) as pool:
            until = time.monotonic() + args.seconds
            running = [pool.submit(client, url, seed, until) for seed in range(clients)]
            memory, probes = watch(url, until)
            results = [result for future in running for result in future.result()]
            time.sleep(5)
            idle = series(url)
            places = places_left(url.removeprefix("http://"), SLOTS + QUEUE)
        log.seek(0)
        lines = [json.loads(line) for line in log]

    logged = Counter(line["id"] for line in lines if "id" in line)
    fifths = [statistics.median(memory[len(memory) * at // 5 : len(memory) * (at + 1) // 5]) for at in range(5)]
    logged_tenants = {line["id"]: line.get("tenant") for line in lines if "id" in line}
    served = Counter(result.tenant for _, result in results if result.outcome == "200")
    outcomes = Counter((kind, result.outcome) for kind, result in results)
    print(f"{len(results)} requests from {clients} clients in {args.seconds:.0f} s")
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"  {kind}: " + ", ".join(f"{n} {how}" for (own, how), n in sorted(outcomes.items()) if own == kind))
    print("Served: " + ", ".join(f"{served[tenant]} for {tenant}" for tenant in TENANTS))
    print(f"{idle['generation_tokens_total']:.0f} tokens generated, {idle['num_preemptions_total']:.0f} preemptions")
    print(f"Memory, the median of each fifth: {', '.join(f'{mb:.0f}' for mb in fifths)} MB; peak {max(memory):.0f}")
    for path, times in probes.items():
        print(f"{path}: median {statistics.median(times) * 1e3:.0f} ms, worst {max(times) * 1e3:.0f} ms")

    failures = {
        "requests that were mistreated": [f"{kind}: {result.fault}" for kind, result in results if result.fault],
        "5xx or errors in the log": [
            str(line) for line in lines if line.get("status", 0) >= 500 or "error" in line or line["level"] == "ERROR"
        ],
        "requests that are not in the log exactly once": [
            f"{kind}: {result.id}" for kind, result in results if not result.is_heard <= logged[result.id] <= 1
        ],
        "requests that were logged as another tenant's": [
            result.id for _, result in results if logged_tenants.get(result.id, result.tenant) != result.tenant
        ],
        # The small tenant's weight gives it a quarter of the engine or more, though it sends a tenth of the requests.
        "tenants that were starved": ["small"] * (served["small"] < 0.15 * served.total()),
        "tenants that got past their limit": ["limited"]
        * (served["limited"] > LIMIT_PER_MINUTE * (2 + args.seconds / 60)),
        "gauges that did not return to 0": [name for name in GAUGES if idle[name]],
        "places in the queue that were not given back": ["one"] * (SLOTS + QUEUE - places),
        "slow probes": [
            f"{path}: {took:.1f} s" for path in probes for took in probes[path] if took > MAX_PROBE_S[path]
        ],
        # The first fifth is where the pool and the caches fill.
        "fifths in which memory had grown": [f"{mb:.0f} MB" for mb in fifths[2:] if mb > MAX_GROWTH * fifths[1]],
        "things that never happened, which leaves them untested": [
            " ".join(key)
            for key in [("good", "200"), ("good", "429"), ("stalled_reader", "dropped")]
            if not outcomes[key]
        ],
    }
    for what, found in failures.items():
        print(f"{len(found)} {what}", *found[:5], sep="\n  ")
    sys.exit(any(failures.values()))


if __name__ == "__main__":
    main()
