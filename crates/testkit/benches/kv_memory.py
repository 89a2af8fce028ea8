"""The KV that one long sequence holds, on gpt-oss-20b's attention. Usage: kv_memory.py BINARY [OTHER_BINARY ...]

The layers, heads and windows are the real ones. The experts and the vocabulary, which have no KV, are small, so that a
CPU reads the prompt in minutes. With several binaries, it fails unless all give the same logprobs to the bit.
"""

import json
import random
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import random_model
from server import post, serving

PROMPT_TOKENS = 7984
OUTPUT_TOKENS = 16
MODEL = random_model.SHAPES["gpt-oss-20b"] | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
# Keys and values, in 16 bits.
BYTES_PER_TOKEN = MODEL["num_hidden_layers"] * MODEL["num_key_value_heads"] * MODEL["head_dim"] * 2 * 2
CONFIG = "enable_iter_perf_stats: true\nmax_seq_len: 8192"


def measure(binary: str, folder: str) -> tuple[Any, list[float]]:
    """Gives the reply's logprobs, and the MB of KV that were in use in each step."""
    prompt = random.Random(1).choices(range(900), k=PROMPT_TOKENS)
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "seed": 1, "logprobs": 20, "ignore_eos": True}
    with serving(binary, folder, CONFIG) as url:
        reply = post(f"{url}/v1/completions", body)
        with urllib.request.urlopen(f"{url}/metrics") as response:
            pools = [step["kvCacheStats"] for step in json.load(response)]
    megabytes = [pool["usedNumBlocks"] * pool["tokensPerBlock"] * BYTES_PER_TOKEN / 1e6 for pool in pools]
    return reply["choices"][0]["logprobs"], megabytes


def main() -> None:
    print(f"With every token in every layer: {(PROMPT_TOKENS + OUTPUT_TOKENS) * BYTES_PER_TOKEN / 1e6:.1f} MB")
    replies = []
    with tempfile.TemporaryDirectory() as folder:
        random_model.write(MODEL, Path(folder))
        for binary in sys.argv[1:]:
            logprobs, megabytes = measure(binary, folder)
            replies.append(logprobs)
            print(f"{binary}: {megabytes[-1]:.1f} MB at its last token, and {max(megabytes):.1f} MB at most")
    if any(reply != replies[0] for reply in replies):
        sys.exit("the logprobs differ")


if __name__ == "__main__":
    main()
