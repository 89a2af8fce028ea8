"""GGUF files of the families with recurrent layers or latent attention.

The converter splits, joins and reorders many of their matrices. To put the quantized weights back where transformers
has them, it is run a second time on a checkpoint in which each weight is its own index.
"""

import pkgutil
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from . import expected, hybrid_families
from .files import Json, Tensors, write_checkpoint
from .gguf import MODULES, LlamaCpp, unpermute


@dataclass
class Fixture:
    config: Json
    types: str = "attn_output=q5_0"  # Arguments of `--tensor-type`.
    ablations: Json = field(default_factory=dict)
    options: tuple[str, ...] = ()  # More arguments of the converter.
    keep_float: bool = False
    is_older: bool = False  # Whether it has the layout that earlier converters wrote.


config = hybrid_families.config
FIXTURES = {
    "gguf_qwen3_5": Fixture(config("qwen3_5"), keep_float=True),
    "gguf_qwen3_5_moe": Fixture(config("qwen3_5_moe"), "attn_gate=q5_0", options=("--fuse-gate-up-exps",)),
    "gguf_qwen3_next": Fixture(config("qwen3_next"), "attn_gate=q5_0"),
    "gguf_qwen3_next_older": Fixture(config("qwen3_next", num_hidden_layers=2), is_older=True),
    "gguf_nemotron_h": Fixture(config("nemotron_h")),
    "gguf_nemotron_h_dense": Fixture(config("nemotron_h_dense"), keep_float=True, is_older=True),
    "gguf_granitemoehybrid": Fixture(
        config("granitemoehybrid"), ablations={"unscaled_branches": {"residual_multiplier": 1.0}}
    ),
    "gguf_granite": Fixture(config("granite"), ablations={"no_rope": {"position_embedding_type": "nope"}}),
    "gguf_lfm2": Fixture(config("lfm2")),
    "gguf_lfm2_moe": Fixture(config("lfm2_moe")),
    "gguf_deepseek_v3": Fixture(
        config("deepseek_v3"),
        "attn_k_b=q5_0",
        {"unscaled_scores": {"rope_scaling": hybrid_families.YARN | {"mscale": None, "mscale_all_dim": None}}},
    ),
    "gguf_deepseek_v3_older": Fixture(
        config("deepseek_v3", num_nextn_predict_layers=0, **hybrid_families.UNGROUPED), is_older=True
    ),
    "gguf_glm4_moe_lite": Fixture(config("glm4_moe_lite"), "attn_v_b=bf16"),
}

# The matrices whose hashes are listed are those that have the same rows in both formats.
HASHED = {kind: module for kind, module in MODULES.items() if kind != "attn_qkv"} | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_b": "self_attn.kv_b_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "nextn.eh_proj": "eh_proj",
}
PERMUTED = ("granitemoehybrid", "nemotron_h")


@contextmanager
def as_earlier_converters() -> Iterator[None]:
    """Leave `kv_b_proj` and `in_proj_qkvz` whole, and write the widths of a latent head under the usual keys."""

    def keeping_whole(original: Any) -> Any:
        def modify_tensors(model: Any, tensor: Tensor, name: str, layer: int | None) -> Iterable[tuple[str, Tensor]]:
            if re.search("kv_b_proj|in_proj_qkvz", name):
                return [(model.map_tensor_name(name), tensor)]
            return list(original(model, tensor, name, layer))

        return modify_tensors

    with ExitStack() as stack:
        for model in ("deepseek.DeepseekV2Model", "qwen.Qwen3NextModel"):
            target = f"conversion.{model}.modify_tensors"
            stack.enter_context(patch(target, keeping_whole(pkgutil.resolve_name(target))))
        for key in ("key_length", "value_length"):
            target = f"gguf.GGUFWriter.add_{key}"
            stack.enter_context(patch(f"{target}_mla", pkgutil.resolve_name(target)))
        stack.enter_context(patch("conversion.qwen.Qwen3NextModel.no_mtp", True))
        # transformers fills in the keys of experts, and the converter then takes any Nemotron for `nemotron_h_moe`.
        stack.enter_context(patch("conversion.base.AutoConfig", None))
        yield


def convert(tools: LlamaCpp, fixture: Fixture, checkpoint: Path, tensors: Tensors, out: Path, *options: str) -> None:
    write_checkpoint(checkpoint, fixture.config, tensors)
    with as_earlier_converters() if fixture.is_older else nullcontext():
        tools.convert(checkpoint, out, *fixture.options, *options)


def read(tools: LlamaCpp, file: Path, only_quantized: bool = False) -> Tensors:
    """A file's tensors in float32, by their names in GGUF."""
    return {
        tensor.name: torch.tensor(tools.gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in tools.gguf.GGUFReader(file).tensors
        if not only_quantized or tensor.tensor_type.name not in ("F32", "BF16")
    }


def unflatten(values: Tensor, like: Tensors) -> Tensors:
    """Cut a list of all the weights into tensors of these names and shapes."""
    parts = values.split([tensor.numel() for tensor in like.values()])
    return {name: part.reshape(tensor.shape).clone() for (name, tensor), part in zip(like.items(), parts, strict=True)}


def hashed_matrices(stored: Tensors, config: Json) -> Tensors:
    """Those of a file's matrices that `HASHED` lists, by their modules in transformers."""
    found: Tensors = {}
    for name, values in stored.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.+)\.weight", name)
        if not match or match[2] not in HASHED:
            continue
        layer, kind = match.groups()
        module = HASHED[kind] if layer is None else f"model.layers.{layer}.{HASHED[kind]}"
        if config["model_type"].startswith("qwen"):
            draft_layer = f"model.layers.{config['num_hidden_layers']}."
            module = module.replace(f"{draft_layer}eh_proj", "mtp.fc").replace(draft_layer, "mtp.layers.0.")
        if kind in ("attn_q", "attn_k") and config["model_type"] in PERMUTED:
            values = unpermute(values, config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]))
        if values.ndim == 3:
            found |= {module.format(index): expert for index, expert in enumerate(values)}
        else:
            found[module] = values
    return found


def make(folder: Path, fixture: Fixture, tools: LlamaCpp) -> None:
    original = hybrid_families.weights(fixture.config)
    saved = original | hybrid_families.draft_head(fixture.config, original)
    weights = torch.cat([tensor.float().flatten() for tensor in saved.values()])
    indices = unflatten(torch.arange(len(weights), dtype=torch.float32), saved)

    def expect(name: str, file: Path, packed: str) -> None:
        made_with = expected.versions("gguf") | {"packed": packed, "dequantized": "gguf.dequantize"}
        rounded = weights.clone()
        for stored_name, values in read(tools, file, only_quantized=True).items():
            rounded[sources[stored_name].long().flatten()] = values.flatten()
        tensors = {name: tensor for name, tensor in unflatten(rounded, saved).items() if name in original}
        matrices = hashed_matrices(read(tools, file), fixture.config)
        expected.write_of_tensors(folder / name, made_with, fixture.config, tensors, matrices, fixture.ablations)

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch) / folder.name  # The converter names the model after its folder.
        shutil.copytree(folder.parent / "tokenizer", checkpoint)
        convert(tools, fixture, checkpoint, indices, Path(scratch) / "indices.gguf", "--outtype", "f32")
        sources = read(tools, Path(scratch) / "indices.gguf")
        unquantized = (folder if fixture.keep_float else Path(scratch)) / "float.gguf"
        convert(tools, fixture, checkpoint, saved, unquantized)
        tools.quantize(unquantized, folder / "model.gguf", fixture.types)
    expect("expected.json", folder / "model.gguf", "convert_hf_to_gguf.py, then llama-quantize")
    if fixture.keep_float:
        expect("expected_float.json", unquantized, "convert_hf_to_gguf.py")
