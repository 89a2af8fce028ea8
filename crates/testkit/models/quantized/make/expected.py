"""What a loader must reproduce: a hash of each dequantized matrix, and logprobs from transformers."""

import hashlib
import json
import random
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from . import tiny, tokenizer
from .files import Json, Tensors, write_checkpoint

PROMPT_LENGTHS = (12, 100)
MAX_QUANTIZATION_ERROR = 0.4  # Relative to the matrix's norm. Two bits give 0.3, and a wrong layout gives over 1.
MIN_ABLATION_ERROR = 0.5


def versions(*packages: str) -> Json:
    return {package: version(package) for package in ("transformers", "torch", *packages)}


def load(config: Json, tensors: Tensors, dtype: torch.dtype = torch.float32) -> Any:
    """The model in transformers, with eager attention. Every tensor must find its place."""
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, {name: tensor.to(dtype) for name, tensor in tensors.items()})
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
        )
    if any(report.values()):
        raise ValueError(f"the tensors do not match the architecture: {report}")
    return model


def logprobs(model: Any, ids: list[int]) -> Tensor:
    """The log-probability of each token but the first, given those before it."""
    tokens = torch.tensor(ids)
    logits: Tensor = model(tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def fingerprint(matrix: Tensor) -> Json:
    if matrix.dtype != torch.float32:
        raise ValueError(f"a matrix was dequantized to {matrix.dtype}, which rounds it")
    values = (matrix + 0.0).contiguous().numpy().astype("<f4")  # Adding 0.0 turns -0.0 into +0.0.
    return {"shape": list(matrix.shape), "sha256": hashlib.sha256(values.tobytes()).hexdigest()}


def with_matrices(original: Tensors, matrices: Tensors) -> Tensors:
    """The original tensors in float32, with the dequantized matrices written over theirs."""
    tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in original.items()}
    for module, matrix in matrices.items():
        target = place_of(module, tensors)
        if (error := (matrix - target).norm() / target.norm()) > MAX_QUANTIZATION_ERROR:
            raise ValueError(f"{module} is {error:.2f} away from the original, so its layout was misread")
        target.copy_(matrix)
    return tensors


def place_of(module: str, tensors: Tensors) -> Tensor:
    """A view of a module's matrix. Some families rename their router or their experts, or stack the experts."""
    routers = [re.sub(r"mlp\.gate$", own, module) for own in ("mlp.router", "router.proj")]
    for name in (f"{module}.weight", tiny.mixtral_name(f"{module}.weight"), *(f"{own}.weight" for own in routers)):
        if name in tensors:
            return tensors[name]
    experts, index, projection = module.rsplit(".", 2)
    stacked = "down_proj" if projection == "down_proj" else "gate_up_proj"
    if f"{experts}.{stacked}_bias" in tensors:  # gpt-oss also transposes them, and interleaves their rows.
        matrix = tensors[f"{experts}.{stacked}"][int(index)].T
        return matrix if projection == stacked else matrix[int(projection == "up_proj") :: 2]
    in_granite = f"{experts.removesuffix('.experts')}.{'output' if stacked == 'down_proj' else 'input'}_linear.weight"
    matrix = tensors[in_granite if in_granite in tensors else f"{experts.replace('.mlp.', '.')}.{stacked}"][int(index)]
    return matrix if projection == stacked else matrix.chunk(2)[int(projection == "up_proj")]


def write(
    path: Path, made_with: Json, config: Json, original: Tensors, matrices: Tensors, ablations: Json | None = None
) -> None:
    """`matrices` are dequantized, by module name. Each of `ablations` is a wrong config, which must show."""
    write_of_tensors(path, made_with, config, with_matrices(original, matrices), matrices, ablations)


def write_of_tensors(
    path: Path, made_with: Json, config: Json, tensors: Tensors, matrices: Tensors, ablations: Json | None
) -> None:
    """The same for `tensors` that have the dequantized weights already. `matrices` are only hashed."""
    rng = random.Random(path.parent.name)
    prompts = [[rng.randrange(tokenizer.TEXT_TOKENS) for _ in range(length)] for length in PROMPT_LENGTHS]

    def run(changes: Json) -> list[Tensor]:
        model = load(config | changes, tensors)
        return [logprobs(model, ids) for ids in prompts]

    right = run({})
    expected: Json = {
        "made_with": made_with,
        "prompts": [
            {"ids": ids, "logprobs": [None, *(round(score, 5) for score in scores.tolist())]}
            for ids, scores in zip(prompts, right, strict=True)
        ],
        "weights": {module: fingerprint(matrix) for module, matrix in sorted(matrices.items())},
    }
    for name, changes in (ablations or {}).items():
        error = (torch.cat(run(changes)) - torch.cat(right)).abs().mean().item()
        if error < MIN_ABLATION_ERROR:
            raise ValueError(f"{path}: {name} moves the logprobs by only {error:.2f}")
        expected.setdefault("ablation_mean_error", {})[name] = round(error, 2)
    path.write_text(json.dumps(expected, separators=(",", ":")) + "\n")
