"""The time to the first token of a long prompt, cold and after a restart with the disk cache.

Usage: disk_cache.py BINARY [MODEL]

It fails unless both runs give the same logprobs to the bit. The cache's files are dropped from the system's page cache
in between, so they are really read from the disk.
"""

import json
import os
import random
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from server import DEFAULT_MODEL, serving

PROMPT_TOKENS = 4000
ROUNDS = 3


def run(binary: str, model: str, folder: str, prompt: list[int]) -> tuple[float, list[Any]]:
    """Starts a server, and gives the seconds to the first token of one request, and the reply's logprobs."""
    body = {"prompt": prompt, "max_tokens": 16, "seed": 1, "logprobs": 5, "ignore_eos": True, "stream": True}
    seconds = 0.0
    logprobs: list[Any] = []
    with serving(binary, model, f"kv_cache_config:\n  disk_cache: {{path: {folder}, max_size_gib: 4}}") as url:
        started = time.perf_counter()
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    seconds = seconds or time.perf_counter() - started
                    scores = json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]
                    logprobs += scores["top_logprobs"] if scores else []
    return seconds, logprobs


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    binary = sys.argv[1]
    model = sys.argv[2] if len(sys.argv) > 2 else DEFAULT_MODEL
    print("| Cold, s | After a restart, s | Ratio | Files, MB |\n|---|---|---|---|")
    for seed in range(ROUNDS):
        prompt = random.Random(seed).choices(range(20, 900), k=PROMPT_TOKENS)
        with tempfile.TemporaryDirectory() as folder:
            cold, expected = run(binary, model, folder, prompt)
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            drop_from_page_cache(folder)
            warm, logprobs = run(binary, model, folder, prompt)
        if not expected or logprobs != expected:
            sys.exit("the logprobs differ")
        print(f"| {cold:.2f} | {warm:.2f} | {cold / warm:.1f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
