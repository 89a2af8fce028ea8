"""An AWQ checkpoint, rounded and packed by AutoAWQ. Its search for channel scales changes no layout, and is skipped."""

from pathlib import Path
from types import SimpleNamespace

from awq.models._config import AwqConfig
from awq.modules.linear import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from . import expected, hybrid_families, tiny
from .files import Json, prefixed, write_checkpoint

BITS, GROUP = 4, 128
FIXTURES = {"awq": tiny.config("qwen2", hidden=128, inner=256, heads=(4, 1), torch_dtype="float16")}


def make(folder: Path, config: Json) -> None:
    original = hybrid_families.weights(config)
    stored, matrices = dict(original), {}
    settings = SimpleNamespace(w_bit=BITS, group_size=GROUP, zero_point=True)
    for module in tiny.projections(original):
        layer = tiny.linear_layer(module, original)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, BITS, GROUP, scales=scales.T, zeros=zeros.T)
        del stored[f"{module}.weight"]
        stored |= prefixed(module, packed.state_dict())
        matrices[module] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), BITS, GROUP).T
    quantization = AwqConfig(w_bit=BITS, q_group_size=GROUP).to_transformers_dict()
    write_checkpoint(folder, config | {"quantization_config": quantization}, stored)
    made_with = expected.versions("autoawq") | {
        "packed": "autoawq WQLinear_GEMM.from_linear",
        "dequantized": "autoawq dequantize_gemm",
    }
    expected.write(folder / "expected.json", made_with, config, original, matrices)
