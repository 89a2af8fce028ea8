"""GGUF files, converted and quantized by llama.cpp, and read back by its `gguf` package."""

import importlib
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from . import expected, later_families, tiny
from .files import Json, Tensors, write_checkpoint


@dataclass
class Fixture:
    config: Json
    types: str = ""  # Arguments of `--tensor-type`. With none, the converter's output is kept, split in two.
    keep_float: bool = True
    is_wrapped: bool = False  # Whether it is converted as the decoder of a multimodal model.
    ablations: Json = field(default_factory=dict)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
NO_SCALING = {"no_rope_scaling": {"rope_scaling": None, "rope_parameters": {"rope_type": "default"}}}
DEFAULT_THETA = {"default_rope_theta": {"rope_theta": 1e4}}

FIXTURES = {
    "gguf_llama": Fixture(
        tiny.config("llama", 256, 32, (16, 2), num_hidden_layers=2, tie_word_embeddings=False, rope_scaling=LLAMA3),
        "token_embd=q4_k ^output=q6_k "
        "0.attn_q=q2_k 0.attn_k=q5_k 0.attn_v=q6_k 0.attn_output=q3_k 0.ffn_gate=q4_1 0.ffn_up=q5_0 0.ffn_down=q8_0 "
        "1.attn_q=q3_k 1.attn_k=q4_0 1.attn_v=q5_1 1.attn_output=q4_k 1.ffn_gate=q8_0 1.ffn_up=iq4_xs "
        "1.ffn_down=iq4_nl",
        keep_float=False,
        ablations=NO_SCALING,
    ),
    "gguf_llama_float": Fixture(tiny.config("llama", 32, 32, (4, 2), rope_scaling=LLAMA3), ablations=NO_SCALING),
    "gguf_mistral": Fixture(
        tiny.config("mistral", 32, 32, (4, 2), sliding_window=None, rope_theta=1e6),
        "attn_k=q4_0 attn_v=f16 ffn_up=bf16",
        ablations=DEFAULT_THETA,
    ),
    "gguf_mistral3": Fixture(
        tiny.config("mistral", 32, 32, (4, 2), sliding_window=None, rope_theta=1e9),
        "attn_q=q4_0",
        keep_float=False,
        is_wrapped=True,
        ablations=DEFAULT_THETA,
    ),
    "gguf_mixtral": Fixture(
        tiny.config("mixtral", 32, 64, (4, 2), rope_theta=1e6),
        "ffn_up_exps=q4_0",
        keep_float=False,
        ablations=DEFAULT_THETA,
    ),
    "gguf_qwen2": Fixture(
        tiny.config("qwen2", 64, 32, rope_theta=1e6), "attn_q=q4_0 attn_k=bf16 ffn_gate=f16", ablations=DEFAULT_THETA
    ),
    "gguf_qwen3": Fixture(
        tiny.config("qwen3", 32, 32, head_dim=64, rope_scaling=YARN),
        "attn_q=q4_0 ffn_down=f16",
        ablations=NO_SCALING,
    ),
    "gguf_qwen3_moe": Fixture(
        tiny.config("qwen3_moe", 32, 64),
        "ffn_gate_exps=q4_0 attn_v=bf16",
        ablations={"one_expert": {"num_experts_per_tok": 1}},
    ),
    "gguf_gpt_oss": Fixture(
        tiny.config(
            "gpt_oss",
            32,
            64,
            num_hidden_layers=2,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=16,
            rope_theta=150000,
            rope_scaling=YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        ),
        "_exps=mxfp4",
        ablations=NO_SCALING
        | {
            "no_window": {"sliding_window": 2048},
            "all_layers_sliding": {"layer_types": ["sliding_attention"] * 2},
        },
    ),
    "gguf_smollm3": Fixture(
        tiny.config("smollm3", 32, 32, num_hidden_layers=4, no_rope_layer_interval=4, no_rope_layers=[1, 1, 1, 0]),
        "attn_q=q4_0 ffn_up=q4_0 0.attn_v=f16",
        ablations={"rope_in_every_layer": {"no_rope_layers": [1, 1, 1, 1]}},
    ),
    **{
        f"gguf_{name}": Fixture(later_families.config(name), types, keep_float=False, ablations=ablations)
        for name, types, ablations in [
            ("gemma3", "ffn_up=q4_0", {"no_window": {"sliding_window": 2048}}),
            ("gemma4_edge", "attn_k=q4_0", {"no_softcap": {"final_logit_softcapping": None}}),
            ("gemma4_moe", "ffn_down_exps=q4_0", {"one_expert": {"top_k_experts": 1}}),
            ("glm4_moe", "ffn_up_shexp=q4_0", {"unscaled_experts": {"routed_scaling_factor": 1.0}}),
            ("minimax_m2", "ffn_up_exps=q4_0", {"full_rotary": {"rotary_dim": 32}}),
            ("ministral3", "attn_q=q4_0", {}),
            ("phi3", "attn_qkv=q4_0", {"never_long": {"original_max_position_embeddings": 128}}),
        ]
    },
}

MODULES = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
}
PERMUTED = ("llama", "mistral", "ministral3", "mixtral", "smollm3")
SPLIT_AFTER = 7  # Tensors in the first of two files.


class LlamaCpp:
    """llama.cpp's tools. The converter runs in this process, since starting Python costs more than converting."""

    def __init__(self, source: Path, quantize: Path) -> None:
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        self.converter: Any = importlib.import_module("convert_hf_to_gguf")
        self.gguf: Any = importlib.import_module("gguf")
        self.quantizer = quantize.resolve()

    def convert(self, checkpoint: Path, out: Path, *options: str) -> None:
        logging.basicConfig(level=logging.WARNING)
        arguments = ["convert_hf_to_gguf.py", str(checkpoint), "--outfile", str(out), "--outtype", "bf16", *options]
        # The converter knows real tokenizers by a hash, and refuses others.
        # It also takes for granted that some families have their own kind.
        with (
            patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"),
            patch("conversion.gemma.Gemma4Model.set_vocab", lambda model: model._set_vocab_gpt2()),
            patch("conversion.glm.Glm4MoeModel.set_vocab", lambda model: model._set_vocab_gpt2()),
            patch("conversion.glm.Glm4MoeLiteModel.set_vocab", lambda model: model._set_vocab_gpt2()),
            patch("conversion.phi.Phi3MiniModel.set_vocab", lambda model: model._set_vocab_gpt2()),
            patch("sys.argv", arguments),
        ):
            self.converter.main()

    def quantize(self, source: Path, out: Path, types: str) -> None:
        overrides = [word for override in types.split() for word in ("--tensor-type", override)]
        command = [str(self.quantizer), *overrides, str(source), str(out), "Q8_0", "1"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode or "fallback" in result.stderr:
            raise RuntimeError(f"llama-quantize did not write the types asked for:\n{result.stderr}")

    def matrices(self, files: list[Path], config: Json) -> Tensors:
        """Every matrix in float32, with Hugging Face's module names and row order."""
        found = {}
        for tensor in (tensor for file in files for tensor in self.gguf.GGUFReader(file).tensors):
            match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight", tensor.name)
            if not match or len(tensor.shape) == 1:
                continue
            layer, kind = match.groups()
            if layer is not None and is_unused(int(layer), kind, config):
                continue
            module = MODULES[kind] if layer is None else f"model.layers.{layer}.{MODULES[kind]}"
            if config["model_type"] == "phi3":
                module = module.replace("up_proj", "gate_up_proj")
            values = torch.tensor(self.gguf.dequantize(tensor.data, tensor.tensor_type))
            if kind in ("attn_q", "attn_k") and config["model_type"] in PERMUTED:
                values = unpermute(values, config["head_dim"])
            if values.ndim == 3:
                found |= {module.format(index): expert for index, expert in enumerate(values)}
            else:
                found[module] = values
        return found


def is_unused(layer: int, kind: str, config: Json) -> bool:
    """Whether a matrix is in a draft layer, or makes the KV of a layer that reads another's."""
    layers: int = config["num_hidden_layers"]
    shares_kv = layer >= layers - config.get("num_kv_shared_layers", 0)
    return layer >= layers or (shares_kv and kind in ("attn_k", "attn_v"))


def unpermute(matrix: Tensor, head_dim: int) -> Tensor:
    """Undo the converter's interleaving of the two halves of each head."""
    return matrix.reshape(-1, head_dim // 2, 2, matrix.shape[1]).transpose(1, 2).reshape(matrix.shape)


def make(folder: Path, fixture: Fixture, tools: LlamaCpp) -> None:
    original = later_families.weights(fixture.config)

    def expect(name: str, files: list[Path], packed: str) -> None:
        made_with = expected.versions("gguf") | {"packed": packed, "dequantized": "gguf.dequantize"}
        matrices = tools.matrices(files, fixture.config)
        expected.write(folder / name, made_with, fixture.config, original, matrices, fixture.ablations)

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch) / folder.name  # The converter names the model after its folder.
        shutil.copytree(folder.parent / "tokenizer", checkpoint)
        config, tensors = tiny.wrapped(fixture.config, original) if fixture.is_wrapped else (fixture.config, original)
        write_checkpoint(checkpoint, config, later_families.with_unused_tensors(fixture.config, tensors))
        if not fixture.types:
            tools.convert(checkpoint, folder / "model.gguf", "--split-max-tensors", str(SPLIT_AFTER))
            expect("expected.json", sorted(folder.glob("*.gguf")), "convert_hf_to_gguf.py")
            return
        unquantized = (folder if fixture.keep_float else Path(scratch)) / "float.gguf"
        tools.convert(checkpoint, unquantized)
        tools.quantize(unquantized, folder / "model.gguf", fixture.types)
    expect("expected.json", [folder / "model.gguf"], "convert_hf_to_gguf.py, then llama-quantize")
    if fixture.keep_float:
        expect("expected_float.json", [unquantized], "convert_hf_to_gguf.py")
