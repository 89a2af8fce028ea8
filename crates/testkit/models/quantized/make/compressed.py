"""compressed-tensors checkpoints. The library picks the scales, packs the weights and writes the config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor

from . import expected, hybrid_families, later_families, tiny
from .files import Json, Tensors, prefixed, read_json, under, write_checkpoint


@dataclass
class Fixture:
    config: Json
    schemes: list[QuantizationScheme]
    ignore: list[str] = field(default_factory=list)
    stacks_experts: bool = False
    wrapper: str | None = None  # The model_type of a multimodal model that has this one as its decoder.


def preset(name: str, target: str = "Linear") -> QuantizationScheme:
    return preset_name_to_scheme(name, [target])


def grouped(target: str, bits: int, symmetric: bool = True) -> QuantizationScheme:
    weights = QuantizationArgs(num_bits=bits, type="int", symmetric=symmetric, strategy="group", group_size=32)
    return QuantizationScheme(targets=[target], weights=weights)


FIXTURES = {
    "ct_fp8_channel": Fixture(tiny.config("llama", hidden=32), [preset("FP8_DYNAMIC")], ["re:.*v_proj"]),
    "ct_fp8_block": Fixture(tiny.config("qwen3", inner=256), [preset("FP8_BLOCK")]),
    "ct_w8a8": Fixture(tiny.config("llama", hidden=32), [preset("W8A8")]),
    "ct_w4a16": Fixture(
        tiny.config("qwen3_moe", hidden=128, inner=128, heads=(4, 1)), [preset("W4A16")], ["model.layers.0.mlp.gate"]
    ),
    "ct_w4a16_asymmetric": Fixture(tiny.config("llama"), [grouped("Linear", 4, symmetric=False)]),
    "ct_mixed": Fixture(
        tiny.config("llama"),
        [
            preset("FP8_DYNAMIC", "re:.*self_attn.*_proj$"),
            grouped("re:.*gate_proj$", 8),
            grouped("re:.*(up|down)_proj$", 4),
        ],
    ),
    "ct_nvfp4": Fixture(tiny.config("llama", hidden=32), [preset("NVFP4")]),
    "ct_gemma3": Fixture(
        later_families.config("gemma3", num_hidden_layers=2, sliding_window_pattern=2, query_pre_attn_scalar=20),
        [grouped("Linear", 4)],
    ),
    "ct_gemma4_moe": Fixture(later_families.config("gemma4_moe"), [preset("NVFP4")]),
    "ct_gemma4_stacked": Fixture(later_families.config("gemma4_moe"), [grouped("Linear", 4)], stacks_experts=True),
    # GLM-4.5-Air's routing. With groups, rounding an input can swap most of a token's experts at once.
    "ct_glm4_moe": Fixture(
        later_families.config("glm4_moe", n_group=1, topk_group=1, routed_scaling_factor=1.0),
        [grouped("Linear", 8)],
        ["re:.*shared_experts.*"],
    ),
    "ct_phi3": Fixture(later_families.config("phi3"), [grouped("Linear", 4)]),
    "ct_kimi_k25": Fixture(
        hybrid_families.config("deepseek_v3", tie_word_embeddings=True, **hybrid_families.UNGROUPED),
        [grouped("Linear", 4)],
        ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
        wrapper="kimi_k25",
    ),
    "ct_qwen3_next": Fixture(
        hybrid_families.config("qwen3_next", num_hidden_layers=2), [grouped("Linear", 4, symmetric=False)]
    ),
}


def skeleton(tensors: Tensors) -> torch.nn.Module:
    """The model's `Linear` layers under the hub's names. transformers fuses experts, which hides them from targets."""
    root = torch.nn.Module()
    for module in tiny.projections(tensors):
        *path, leaf = module.split(".")
        parent = root
        for name in path:
            if not hasattr(parent, name):
                parent.add_module(name, torch.nn.Module())
            parent = parent.get_submodule(name)
        parent.add_module(leaf, tiny.linear_layer(module, tensors))
    return root


def observe(layer: Any) -> None:
    """Set a layer's scales from the extremes of its weights, as llm-compressor's min-max observer does."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight
    rows, columns = weight.shape
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        layer.weight_global_scale.copy_(global_scale)
        layer.input_global_scale.copy_(generate_gparam(torch.tensor(-8.0), torch.tensor(8.0)))
    scale, zero_point = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.copy_(scale)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero_point)


def decompress(stored: Tensors, scheme: QuantizationScheme) -> Tensor:
    scale = stored["weight_scale"].float()
    values: Tensor
    if "weight_global_scale" in stored:  # The NVFP4 compressor rounds to bfloat16, so its two steps are called here.
        rows, pairs = stored["weight_packed"].shape
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
        values = dequantize(codes, scale, args=scheme.weights, global_scale=stored["weight_global_scale"])
    else:
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        values = compressor.decompress(stored | {"weight_scale": scale}, scheme)["weight"]
    return values


def make(folder: Path, fixture: Fixture) -> None:
    original = hybrid_families.weights(fixture.config)
    stored = later_families.with_experts_apart(original)
    model = skeleton(stored)
    groups = {f"group_{index}": scheme for index, scheme in enumerate(fixture.schemes)}
    ignore = [*fixture.ignore, "lm_head"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.quantization_config.ignore = ignore  # It would list the skeleton's modules, and lose the pattern.
    compressor.compress_model(model)

    matrices = {}
    for module, layer in layers.items():
        del stored[f"{module}.weight"]
        stored |= prefixed(module, layer.state_dict())
        matrices[module] = decompress(under(module, stored), layer.quantization_scheme)
    if fixture.stacks_experts:
        stored, matrices = later_families.with_experts_stacked(stored), later_families.with_gate_and_up_fused(matrices)
    write_checkpoint(folder, fixture.config, stored)
    compressor.update_config(str(folder))
    if fixture.wrapper:
        write_checkpoint(folder, *hybrid_families.wrapped(fixture.wrapper, read_json(folder / "config.json"), stored))
    made_with = expected.versions("compressed-tensors") | {
        "packed": "compressed-tensors ModelCompressor.compress_model",
        "dequantized": "its compressor's decompress, or for NVFP4 unpack_fp4_from_uint8 and dequantize",
    }
    expected.write(folder / "expected.json", made_with, fixture.config, original, matrices)
