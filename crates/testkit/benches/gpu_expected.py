"""The CUDA backend against the logprobs that transformers gave for the tiny checkpoints. It needs no torch."""

import argparse
import json
import sys
from statistics import fmean

import gpu_server
from random_model import TINY
from server import post

PLAIN = "cuda_graph_config: null\ndisable_overlap_scheduler: true"


def mean_errors(arguments: argparse.Namespace, name: str) -> dict[str, float]:
    prompts = json.loads((TINY / name / "expected.json").read_text())["prompts"]
    generated = len(prompts[0]["greedy_ids"])
    # The prompts go together, and the longer takes several steps, so steps mix prefill and decoding.
    body = {"prompt": [prompt["ids"] for prompt in prompts], "echo": True, "logprobs": 0, "temperature": 0}
    flags = ["--max-num-tokens", "128", "--free-gpu-memory-fraction", "0.01"]
    with gpu_server.serving_on_gpu(arguments, TINY / name, PLAIN if arguments.plain else "", *flags) as url:
        choices = post(f"{url}/v1/completions", {**body, "max_tokens": generated, "ignore_eos": True})["choices"]

    prefill: list[float] = []
    decoding: list[float] = []
    for prompt, choice in zip(prompts, choices, strict=True):
        # The first token has no score.
        got = choice["logprobs"]["token_logprobs"][1:]
        expected = prompt["logprobs"][1:] + prompt["greedy_logprobs"]
        errors = [abs(one - other) for one, other in zip(got, expected, strict=True)]
        prefill += errors[:-generated]
        decoding += errors[-generated:]
    return {"prefill": fmean(prefill), "decoding": fmean(decoding)}


def main() -> None:
    parser = gpu_server.parser(__doc__)
    parser.add_argument("--plain", action="store_true", help="turn graphs and overlap off")
    parser.add_argument("--models", nargs="+", choices=gpu_server.CHECKPOINTS, default=gpu_server.CHECKPOINTS)
    arguments = parser.parse_args()
    results = {}
    for name in arguments.models:
        results[name] = mean_errors(arguments, name)
        print(name, results[name], flush=True)
        gpu_server.save(results, arguments.json)
    if not all(error < gpu_server.TOLERANCE for errors in results.values() for error in errors.values()):
        sys.exit(f"a mean error is above {gpu_server.TOLERANCE}")


if __name__ == "__main__":
    main()
