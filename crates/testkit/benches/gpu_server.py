"""What the scripts for a GPU share: their arguments, and a server that has not fallen back to other kernels."""

import argparse
import json
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from server import serving

CHECKPOINTS = ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"]
# The mean error of logprobs that rounding to bf16 can explain.
TOLERANCE = 0.1


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("binary", help="the hilt to run")
    arguments.add_argument("--kernels", choices=["hopper", "ampere"], help="by default, the best for the GPU")
    arguments.add_argument("--tiny", action="store_true", help="use sizes that the simulator can run")
    arguments.add_argument("--json", type=Path, help="a file to write the results to")
    return arguments


def save(results: Any, file: Path | None) -> None:
    if file:
        file.write_text(json.dumps(results, indent=2) + "\n")


def cuda_flags(kernels: str | None) -> list[str]:
    return ["--backend", "cuda", *(["--cuda-kernels", kernels] if kernels else [])]


@contextmanager
def serving_on_gpu(arguments: argparse.Namespace, model: Path, config: str = "", *flags: str) -> Iterator[str]:
    """Gives the server's URL. It exits if the server fell back, since its figures would pass for other kernels'."""
    with serving(arguments.binary, str(model), config, *cuda_flags(arguments.kernels), *flags) as url:
        with urllib.request.urlopen(f"{url}/health") as response:
            fallback = response.read().decode()
        if fallback:
            sys.exit(fallback)
        yield url
