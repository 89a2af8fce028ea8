# mypy: disable-error-code="import-not-found, attr-defined, no-untyped-call"
"""The CUDA backend against transformers in f32, on a GPU. Usage: gpu_accuracy.py BINARY

It runs the tiny checkpoints, and two layers of each real shape with random weights. transformers' own error in bf16
shows what rounding explains.
"""

import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import random_model
import torch
import transformers
from server import post, serving

TINY = ["llama3", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"]
TOLERANCE = 0.1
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


def compare(binary: str, name: str, folder: Path) -> bool:
    rng = random.Random(0)
    prompts = [[rng.randrange(900) for _ in range(length)] for length in PROMPTS]
    body = {"prompt": prompts, "max_tokens": GENERATED, "ignore_eos": True, "seed": 1, "detokenize": False}
    with serving(binary, str(folder), "", "--backend", "cuda", "--free-gpu-memory-fraction", "0.05") as url:
        choices = post(f"{url}/v1/completions", {**body, "echo": True, "logprobs": 0})["choices"]
    texts = [prompt + choice["token_ids"][-GENERATED:] for prompt, choice in zip(prompts, choices, strict=True)]
    hilt = torch.tensor([logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]])
    models = (reference(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, rounded = (torch.cat([score(model, ids) for ids in texts]) for model in models)

    is_decoded = torch.tensor([at >= len(ids) - GENERATED for ids in texts for at in range(1, len(ids))])
    errors = [float((got - exact)[part].abs().mean()) for got in (hilt, rounded) for part in (~is_decoded, is_decoded)]
    print(f"{name:14}" + "".join(f"{error:14.4f}" for error in errors), flush=True)
    return all(error < TOLERANCE for error in errors[:2])


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.ERROR)
    transformers.logging.disable_progress_bar()
    print(f"{'mean error':14}{'prefill':>14}{'decoding':>14}{'bf16 prefill':>14}{'bf16 decoding':>14}")
    passed = [compare(sys.argv[1], name, random_model.TINY / name) for name in TINY]
    for name, config in random_model.SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            random_model.write({**config, "num_hidden_layers": 2}, Path(folder))
            passed.append(compare(sys.argv[1], name, Path(folder)))
    sys.exit(0 if all(passed) else f"a mean error is above {TOLERANCE}")


if __name__ == "__main__":
    main()
