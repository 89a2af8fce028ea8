# mypy: disable-error-code="import-not-found, attr-defined, no-untyped-call"
"""The CUDA backend against transformers in f32, on a GPU.

It runs the tiny checkpoints, and two layers of each real shape with random weights. transformers' own error in bf16
shows what rounding explains.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import gpu_server
import random_model
import torch
import transformers
from server import post

COLUMNS = ["prefill", "decoding", "bf16 prefill", "bf16 decoding"]
# Lengths of prompts that are sent together, so that steps mix prefill and decoding.
PROMPTS, GENERATED = [2500, 700, 33, 1], 48


def reference(folder: Path, dtype: Any) -> Any:
    is_mxfp4 = "mxfp4" in (folder / "config.json").read_text()
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    # Only the parameters: rope's frequencies must stay in f32.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.cuda()


def score(model: Any, ids: list[int]) -> Any:
    """The logprob of each token after the first."""
    with torch.no_grad():
        return model(torch.tensor([ids]).cuda()).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]].cpu()


def compare(arguments: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    rng = random.Random(0)
    prompts = [[rng.randrange(900) for _ in range(length)] for length in PROMPTS]
    body = {"prompt": prompts, "max_tokens": GENERATED, "ignore_eos": True, "seed": 1, "detokenize": False}
    with gpu_server.serving_on_gpu(arguments, folder, "", "--free-gpu-memory-fraction", "0.05") as url:
        choices = post(f"{url}/v1/completions", {**body, "echo": True, "logprobs": 0})["choices"]
    texts = [prompt + choice["token_ids"][-GENERATED:] for prompt, choice in zip(prompts, choices, strict=True)]
    hilt = torch.tensor([logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]])
    models = (reference(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, rounded = (torch.cat([score(model, ids) for ids in texts]) for model in models)

    is_decoded = torch.tensor([at >= len(ids) - GENERATED for ids in texts for at in range(1, len(ids))])
    errors = [float((got - exact)[part].abs().mean()) for got in (hilt, rounded) for part in (~is_decoded, is_decoded)]
    print(f"{name:14}" + "".join(f"{error:14.4f}" for error in errors), flush=True)
    return dict(zip(COLUMNS, errors, strict=True))


def main() -> None:
    arguments = gpu_server.parser(__doc__).parse_args()
    transformers.logging.set_verbosity(transformers.logging.ERROR)
    transformers.logging.disable_progress_bar()
    print(f"{'mean error':14}" + "".join(f"{column:>14}" for column in COLUMNS))
    results = {name: compare(arguments, name, random_model.TINY / name) for name in gpu_server.CHECKPOINTS}
    for name in random_model.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            random_model.write(random_model.shape(name, arguments.tiny, layers=2), Path(folder))
            results[name] = compare(arguments, name, Path(folder))
    gpu_server.save(results, arguments.json)
    if not all(errors[column] < gpu_server.TOLERANCE for errors in results.values() for column in COLUMNS[:2]):
        sys.exit(f"a mean error is above {gpu_server.TOLERANCE}")


if __name__ == "__main__":
    main()
