"""NVIDIA ModelOpt checkpoints, calibrated and exported by ModelOpt."""

import copy
from dataclasses import dataclass
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from torch import Tensor

from . import expected, hybrid_families, tiny, tokenizer
from .files import Json, Tensors, read_json, under, write_json


@dataclass
class Fixture:
    config: Json
    recipe: Json
    fp8_kv_cache: bool = False
    in_config_json: bool = True  # Older releases of ModelOpt wrote only hf_quant_config.json.


FIXTURES = {
    "modelopt_fp8": Fixture(
        tiny.config("llama", hidden=32), mtq.FP8_DEFAULT_CFG, fp8_kv_cache=True, in_config_json=False
    ),
    "modelopt_nvfp4": Fixture(tiny.config("llama", hidden=32), mtq.NVFP4_DEFAULT_CFG),
    "modelopt_fp8_block": Fixture(
        tiny.config("llama", hidden=128, inner=128, heads=(8, 4)), mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG
    ),
    "modelopt_nemotron_h": Fixture(
        hybrid_families.config("nemotron_h", num_hidden_layers=3, hybrid_override_pattern="M*E"), mtq.NVFP4_DEFAULT_CFG
    ),
    "modelopt_fp8_granitemoehybrid": Fixture(
        hybrid_families.config("granitemoehybrid", num_hidden_layers=2, layer_types=["mamba", "attention"]),
        mtq.FP8_DEFAULT_CFG,
    ),
}


def dequantize(stored: Tensors, shape: torch.Size) -> Tensor:
    codes, scale = stored["weight"], stored["weight_scale"]
    values: Tensor
    if "weight_scale_2" in stored:
        values = NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=stored["weight_scale_2"], block_sizes={-1: 16}
        )
    elif scale.ndim == 4:
        values = FP8QTensor(shape, torch.float32, codes).dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    else:
        values = FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
    return values


def make(folder: Path, fixture: Fixture) -> None:
    original = hybrid_families.weights(fixture.config)
    recipe = copy.deepcopy(fixture.recipe)
    if fixture.fp8_kv_cache:
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = expected.load(fixture.config, original, torch.bfloat16)
    model.config.name_or_path = model.name_or_path = ""  # Its folder is gone, and the export would look there.
    mtq.quantize(model, recipe, lambda model: model(torch.randint(tokenizer.TEXT_TOKENS, (1, 64))))
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if not fixture.in_config_json:
        config = read_json(folder / "config.json")
        del config["quantization_config"]
        write_json(folder / "config.json", config)

    stored = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    matrices = {
        module: dequantize(under(module, stored), expected.place_of(module, original).shape) for module in modules
    }
    made_with = expected.versions("nvidia-modelopt") | {
        "packed": "modelopt quantize and export_hf_checkpoint",
        "dequantized": "modelopt FP8QTensor.dequantize or NVFP4QTensor.dequantize",
    }
    expected.write(folder / "expected.json", made_with, fixture.config, original, matrices)
