"""The adapters to make: the base of each, and its settings in `peft`."""

from dataclasses import dataclass, field
from typing import Any

import torch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
DORA = {"use_dora": True}


@dataclass
class Case:
    base: str  # This is a path under `models/`.
    targets: str | list[str] = "all-linear"
    rank: int = 2
    alpha: float = 3
    settings: dict[str, Any] = field(default_factory=dict)  # These are further arguments of `LoraConfig`.
    dtype: torch.dtype = torch.float32


# The first key that matches a module wins, and `peft` sorts the keys when it saves them. So in layer 0, `q_proj` has
# rank 6 and `v_proj` has an alpha of 20, while in layer 2 the short key `down_proj` hides the longer one after it.
# A key must match from a dot to the end of the name, so `_proj` and `layers.2` match nothing.
PATTERNS = {
    "rank_pattern": {
        "_proj": 7,
        "down_proj": 1,
        "layers.0.self_attn.q_proj": 6,
        "layers.2.mlp.down_proj": 5,
        "q_proj": 2,
    },
    "alpha_pattern": {
        r"^model\.layers\.[01]\.self_attn\.(k|v)_proj": 20,
        "layers.2": 50,
        r"mlp\.(gate|up)_proj": 2.5,
        "v_proj": 3,
    },
    "layers_to_transform": [0, 2],
}
# On a model with experts, `peft` takes a bare `gate_proj`, or a regex that ends in it, to mean the routed experts too.
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
LATENT += [f"{module}.{name}" for module in ["mlp", "shared_experts"] for name in MLP]
QWEN3_NEXT = [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", *(f"shared_expert.{name}" for name in MLP)]
# This leaves out the vision tower, whose modules can have the same names as the decoder's.
LANGUAGE_MODEL = r".*\.language_model\..*\.(\w+_proj|in_proj_\w+)"

CASES = {
    "all_linear": Case("llama3", rank=8, alpha=16),
    "q_v": Case("llama3", ["q_proj", "v_proj"], rank=4, alpha=32, dtype=torch.bfloat16),
    "rslora": Case("llama3", rank=5, alpha=8, settings={"use_rslora": True}, dtype=torch.float16),
    "patterns": Case("llama3", ATTENTION + MLP, rank=3, alpha=6, settings=PATTERNS),
    "dora": Case("llama3", settings=DORA),
    "head_and_embeddings": Case("llama3", ["lm_head", "embed_tokens"]),
    "qwen2_dora": Case("qwen2", settings=DORA),
    "qwen3_moe": Case("qwen3_moe", ATTENTION),
    "awq": Case("quantized/awq"),
    "awq_dora": Case("quantized/awq", settings=DORA),
    "ct_fp8_channel": Case("quantized/ct_fp8_channel"),
    "ct_fp8_channel_dora": Case("quantized/ct_fp8_channel", settings=DORA),
    # This file has the rows of its queries and keys in another order than the adapter has.
    "gguf_dora": Case("quantized/gguf_mistral/float.gguf", settings=DORA),
    "phi3": Case("adapters/bases/phi3"),
    "lfm2": Case("adapters/bases/lfm2"),
    "granitemoehybrid": Case("adapters/bases/granitemoehybrid"),
    # `peft` refuses this family's `out_proj`.
    "nemotron_h": Case("adapters/bases/nemotron_h", [*ATTENTION, "in_proj", "up_proj", "down_proj"]),
    "deepseek_v3": Case("draft_heads/deepseek_v3", LATENT),
    "qwen3_next": Case("draft_heads/qwen3_next", QWEN3_NEXT),
    # This base has several key heads, so the order of the packed rows matters.
    "ct_qwen3_next": Case("quantized/ct_qwen3_next", QWEN3_NEXT),
    "qwen3_5": Case("vision/qwen3_5", LANGUAGE_MODEL),
    "gemma4": Case("vision/gemma4", LANGUAGE_MODEL),
}
