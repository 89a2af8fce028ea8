"""Writes fp8_rounding.json: logprobs from transformers when it rounds to FP8 where Hilt does. It needs torch.

transformers multiplies in FP8 only on a GPU, and has no FP8 cache. So it runs in float32, and hooks round its weights,
the inputs of its linear layers, and its keys and values, with PyTorch's own conversion.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

HERE = Path(__file__).parent
# The first two are rounded as by `--quantization fp8`. The others come in FP8, with scales for their keys and values.
MODELS = ["llama3", "qwen3", "quantized/fp8_tensor", "quantized/modelopt_fp8"]
LARGEST = 448.0
# For groups of zeros.
LEAST_SCALE = 2.0**-60


def round_to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    scale = scale.clamp(min=LEAST_SCALE)
    return (x * (1 / scale)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() * scale


def round_inputs(_: Any, inputs: tuple[Tensor]) -> Tensor:
    """Each 128 columns have a scale that is a power of two. Hilt has the inputs in bf16 first."""
    groups = inputs[0].bfloat16().float().split(128, dim=-1)
    scales = [(group.abs().amax(-1, keepdim=True).log2().floor() - 7).exp2() for group in groups]
    return torch.cat([round_to_fp8(group, scale) for group, scale in zip(groups, scales, strict=True)], dim=-1)


def round_table(table: Tensor) -> Tensor:
    """Embeddings and the output head become int8, with a scale in bf16 for each 32 columns."""
    groups = table.reshape(-1, 32)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=LEAST_SCALE).bfloat16().float()
    return ((groups * (1 / scales)).round() * scales).reshape(table.shape)


def attention_over_fp8(module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    rounded = [round_to_fp8(x, scale) for x, scale in zip((key, value), module.kv_scales, strict=True)]
    return eager_attention_forward(module, query, *rounded, *rest, **options)


def load(folder: Path) -> Any:
    tensors = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    is_quantized = any(name.endswith("weight_scale") for name in tensors)
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="over_fp8").eval()
    for name, parameter in model.named_parameters():
        weight = tensors[name].float() * tensors.get(f"{name}_scale", torch.tensor(1.0))
        if not is_quantized and name.endswith("_proj.weight"):
            weight = round_to_fp8(weight, weight.abs().amax(-1, keepdim=True) / LARGEST)
        elif not is_quantized and weight.dim() == 2:
            weight = round_table(weight)
        parameter.data = weight
    for index, layer in enumerate(model.model.layers):
        own = [(name, x) for name, x in tensors.items() if name.startswith(f"model.layers.{index}.self_attn.")]
        found = [[x for name, x in own if name.endswith(f".{letter}_scale")] for letter in "kv"]
        layer.self_attn.kv_scales = [scales[0] if scales else torch.tensor(1.0) for scales in found]
    return model


def logprobs(model: Any, folder: Path) -> dict[str, Any]:
    """In the form of the folder's expected.json, with the mean error against that."""
    prompts = []
    errors = []
    for prompt in json.loads((folder / "expected.json").read_text())["prompts"]:
        ids = torch.tensor(prompt["ids"])
        logits = model(ids[None], use_cache=False).logits[0, :-1]
        scores = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        prompts.append([round(score, 5) for score in scores.tolist()])
        errors.append((scores - torch.tensor(prompt["logprobs"][1:])).abs())
    return {"mean_error": round(float(torch.cat(errors).mean()), 4), "logprobs": prompts}


def main() -> None:
    AttentionInterface.register("over_fp8", attention_over_fp8)
    AttentionMaskInterface.register("over_fp8", eager_mask)
    results: dict[str, Any] = {"made_with": {package: version(package) for package in ("transformers", "torch")}}
    for name in MODELS:
        model = load(HERE / name)
        results[name] = {"weights_and_kv": logprobs(model, HERE / name)}
        for module_name, module in model.named_modules():
            if module_name.endswith("_proj"):
                module.register_forward_pre_hook(round_inputs)
        results[name]["inputs_too"] = logprobs(model, HERE / name)
    (HERE / "fp8_rounding.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main()
