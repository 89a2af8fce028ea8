"""`quant_method: fp8`, packed by transformers. The config keys are those of checkpoints on the hub."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from . import expected, hybrid_families, later_families, tiny
from .files import Json, prefixed, write_checkpoint


@dataclass
class Fixture:
    config: Json
    quantization: Json
    scale_names: tuple[str, str] = ("weight_scale", "input_scale")  # Of a whole tensor's weights, and of its inputs.
    wrapper: str | None = None  # The model_type of a multimodal model that has this one as its decoder.


FIXTURES = {
    "fp8_tensor": Fixture(
        tiny.config("llama", hidden=32),
        {"activation_scheme": "static", "kv_cache_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    "fp8_block": Fixture(
        tiny.config("qwen3_moe", hidden=160, inner=32, heads=(6, 1)),
        {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [
                "lm_head",
                "model.layers.0.input_layernorm",
                "model.layers.0.mlp.gate",
                "model.layers.0.post_attention_layernorm",
            ],
        },
    ),
    "fp8_minimax_m2": Fixture(
        later_families.config("minimax_m2"),
        {"activation_scheme": "dynamic", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
    ),
    "fp8_ministral3": Fixture(
        later_families.config("ministral3"),
        {"activation_scheme": "static", "weight_block_size": None},
        ("weight_scale_inv", "activation_scale"),
    ),
    # As in the real model, the rope key's rows of `kv_a_proj_with_mqa` are a partial block.
    "fp8_deepseek_v3": Fixture(
        hybrid_families.config("deepseek_v3", kv_lora_rank=128, tie_word_embeddings=True),
        {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ),
    "fp8_qwen3_5_moe": Fixture(
        hybrid_families.config("qwen3_5_moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
        {
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.language_model.layers.0.linear_attn.in_proj_{part}" for part in "ab"],
        },
        wrapper="qwen3_5_moe",
    ),
}


def quantize(weight: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, their scales and their values. transformers takes only whole blocks, so zeros pad the last ones."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    packed = Fp8Quantize(quantizer).convert({"m.weight": padded})
    codes, scales = packed["m.weight"], packed["m.weight_scale_inv"]
    values = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    return codes[:rows, :columns], scales, values[:rows, :columns]


def make(folder: Path, fixture: Fixture) -> None:
    original = hybrid_families.weights(fixture.config)
    stored, matrices = dict(original), {}
    block = fixture.quantization.get("weight_block_size")
    left_alone = [
        name.replace(".language_model", "") for name in fixture.quantization.get("modules_to_not_convert", [])
    ]
    for module in tiny.projections(original):
        if module in left_alone:
            continue
        weight = original[f"{module}.weight"]
        codes, scales, matrices[module] = quantize(weight, tuple(block or weight.shape))
        if block:
            stored |= prefixed(module, {"weight": codes, "weight_scale_inv": scales})
        else:
            static = dict(zip(fixture.scale_names, (scales.reshape(()), torch.tensor(8 / 448)), strict=True))
            stored |= prefixed(module, {"weight": codes} | static)
    if "kv_cache_scheme" in fixture.quantization:
        stored |= prefixed("model.layers.0.self_attn", {"k_scale": torch.tensor(0.02), "v_scale": torch.tensor(0.01)})
    quantization = fixture.quantization | {"quant_method": "fp8"}
    config = fixture.config
    if fixture.wrapper:
        config, stored = hybrid_families.wrapped(fixture.wrapper, config, stored)
    write_checkpoint(folder, config | {"quantization_config": quantization}, stored)
    made_with = expected.versions() | {
        "packed": "transformers Fp8Quantize.convert",
        "dequantized": "transformers Fp8Dequantize.convert",
    }
    expected.write(folder / "expected.json", made_with, fixture.config, original, matrices)
