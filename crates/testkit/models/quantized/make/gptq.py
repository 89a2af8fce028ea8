"""GPTQ checkpoints, rounded and packed by GPTQModel. Its error correction changes no layout, and is skipped."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear import PackableQuantLinear
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import FORMAT, Quantizer
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module
from torch import Tensor

from . import expected, hybrid_families, tiny
from .files import Json, prefixed, write_checkpoint


@dataclass
class Fixture:
    config: Json
    quantization: Json


FIXTURES = {
    "gptq": Fixture(
        tiny.config("llama", hidden=128, inner=128, heads=(4, 1), torch_dtype="float16"),
        {"bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    ),
    "gptq_desc_act": Fixture(
        tiny.config("llama", torch_dtype="float16", tie_word_embeddings=False),
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True, "lm_head": True},
    ),
    "gptq_8bit": Fixture(
        tiny.config("llama", hidden=32, torch_dtype="float16"),
        {"bits": 8, "group_size": -1, "sym": True, "desc_act": False, "format": FORMAT.GPTQ_V2},
    ),
    "gptq_3bit": Fixture(
        tiny.config("llama", torch_dtype="float16"), {"bits": 3, "group_size": 32, "sym": False, "desc_act": False}
    ),
}


def pack(layer: torch.nn.Linear, settings: QuantizeConfig) -> TorchLinear:
    rows, columns = layer.weight.shape
    size = columns if settings.group_size == -1 else settings.group_size
    # `desc_act` groups the columns in the order of their activations. Here each module has a random order.
    g_idx = (torch.randperm(columns) if settings.desc_act else torch.arange(columns)).int() // size
    quantizer = Quantizer(settings)
    quantizer.configure(perchannel=True)
    layer = layer.float()
    scales, zeros = [], []
    for group in range(columns // size):
        members = layer.weight[:, g_idx == group]
        quantizer.find_params(members, weight=True)
        layer.weight[:, g_idx == group] = quantizer.quantize(members)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    packed = TorchLinear(
        settings.bits, settings.group_size, settings.sym, settings.desc_act, columns, rows, format=settings.format
    )
    packed.pack_original(layer, torch.cat(scales, dim=1), torch.cat(zeros, dim=1), g_idx)
    if settings.format == FORMAT.GPTQ:
        convert_gptq_v2_to_v1_format_module(packed, settings)
    return packed


def dequantize(packed: TorchLinear, settings: QuantizeConfig) -> Tensor:
    """Read the stored tensors back as GPTQModel's loader does."""
    loaded = copy.deepcopy(packed)
    if settings.format == FORMAT.GPTQ:
        convert_gptq_v1_to_v2_format_module(loaded, settings.bits, torch.int32)
    loaded.scales = loaded.scales.float()
    values: Tensor = PackableQuantLinear.dequantize_weight(loaded)
    return values.T


def make(folder: Path, fixture: Fixture) -> None:
    original = hybrid_families.weights(fixture.config)
    settings = QuantizeConfig(**fixture.quantization, offload_to_disk=False)
    stored, matrices = dict(original), {}
    for module in tiny.projections(original) + ["lm_head"] * settings.lm_head:
        packed = pack(tiny.linear_layer(module, original), settings)
        del stored[f"{module}.weight"]
        stored |= prefixed(module, packed.state_dict())
        matrices[module] = dequantize(packed, settings)
    write_checkpoint(folder, fixture.config | {"quantization_config": settings.to_dict()}, stored)
    made_with = expected.versions("gptqmodel") | {
        "packed": "gptqmodel TorchLinear.pack_original, and for v1 convert_gptq_v2_to_v1_format_module",
        "dequantized": "gptqmodel dequantize_weight, for v1 after convert_gptq_v1_to_v2_format_module",
    }
    expected.write(folder / "expected.json", made_with, fixture.config, original, matrices)
