"""Whether `--deterministic` gives a request the same logprobs alone as in company, on two layers of real shapes."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import gpu_server
import gpu_speed
import random_model
from server import post

# The first few are also sent alone.
REAL_PROMPTS = [1500, 333, 20, 1, *range(40, 400, 3)]
TINY_PROMPTS = [70, 1, 9]
COMPARED = 4


def differing_replies(arguments: argparse.Namespace, model: Path, flags: tuple[str, ...]) -> int:
    rng = random.Random(0)
    prompts = [rng.choices(range(900), k=length) for length in (TINY_PROMPTS if arguments.tiny else REAL_PROMPTS)]
    body = {"max_tokens": 2 if arguments.tiny else 24, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    # A request must not find its own prompt in the cache. Steps are short, so that company changes how a prompt is cut.
    config = "kv_cache_config: {enable_block_reuse: false}"
    flags += ("--deterministic", "--max-num-tokens", "50" if arguments.tiny else "700")
    with gpu_server.serving_on_gpu(arguments, model, config, *flags, "--free-gpu-memory-fraction", "0.02") as url:

        def logprobs(batch: list[list[int]]) -> list[list[float]]:
            choices = post(f"{url}/v1/completions", {**body, "prompt": batch})["choices"]
            return [choice["logprobs"]["token_logprobs"] for choice in choices]

        together = logprobs(prompts[::-1])[::-1]
        return sum(logprobs([prompt]) != [own] for prompt, own in zip(prompts[:COMPARED], together, strict=False))


def main() -> None:
    parser = gpu_server.parser(__doc__)
    parser.add_argument("setup", choices=gpu_speed.SETUPS)
    arguments = parser.parse_args()
    setup = gpu_speed.SETUPS[arguments.setup]
    with tempfile.TemporaryDirectory() as folder:
        random_model.write(random_model.shape(setup.shape, arguments.tiny, layers=2), Path(folder))
        differing = differing_replies(arguments, Path(folder), setup.flags)
    gpu_server.save({"differing_replies": differing}, arguments.json)
    if differing:
        sys.exit(f"{differing} replies depend on their company")


if __name__ == "__main__":
    main()
