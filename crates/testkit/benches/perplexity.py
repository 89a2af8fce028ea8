"""Perplexity at each quantization, on the positions that llama-perplexity scores with `-c 512 --chunks 20`.

Usage: perplexity.py HILT TEXT_FILE [MODEL]
"""

import math
import sys
from pathlib import Path
from statistics import fmean

from server import DEFAULT_MODEL, post, serving

CONTEXT, CHUNKS = 512, 20


def logprobs(url: str, text: str, chunks: int = CHUNKS) -> list[float]:
    """The logits of each chunk's second half score the tokens after them."""
    tokens = post(f"{url}/tokenize", {"prompt": text})["tokens"]
    if len(tokens) < CONTEXT * chunks:
        sys.exit(f"the text has {len(tokens)} tokens, and needs {CONTEXT * chunks}")
    scores = []
    for start in range(0, CONTEXT * chunks, CONTEXT):
        body = {"prompt": tokens[start : start + CONTEXT], "max_tokens": 0, "echo": True, "logprobs": 0}
        scores += post(f"{url}/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][CONTEXT // 2 + 1 :]
    return scores


def main(binary: str, text_file: str, model: str = DEFAULT_MODEL) -> None:
    exact: list[float] = []
    for quantization in ["none", "int8", "int4"]:
        with serving(binary, model, "", "--backend", "cpu", "--quantization", quantization) as url:
            scores = logprobs(url, Path(text_file).read_text())
        exact = exact or scores
        rise = math.exp(fmean(exact) - fmean(scores)) - 1
        error = fmean(abs(a - b) for a, b in zip(scores, exact, strict=True))
        print(
            f"{quantization}: perplexity {math.exp(-fmean(scores)):.4f} over {len(scores)} tokens, "
            f"{rise:+.2%}; logprobs are off by {error:.4f} on average",
            flush=True,
        )


if __name__ == "__main__":
    if not 3 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
