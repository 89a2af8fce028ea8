"""Tiny models of the families that differ more from Llama. transformers itself says which tensors each has."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from . import tiny, tokenizer
from .files import Json, Tensors

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA: Json = {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 16, "hidden_act": None}
GEMMA4 = GEMMA | {
    "rope_theta": None,
    "global_head_dim": 64,
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    },
}
SHORT_CONTEXT = 64  # Between the lengths of the two prompts.

# For each model: its model_type, its class, and the keys that are particular to it.
MODELS: dict[str, tuple[str, str, Json]] = {
    "gemma3": (
        "gemma3_text",
        "Gemma3",
        GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "rope_theta": 1e6, "rope_local_base_freq": 1e3}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4_edge": (
        "gemma4_text",
        "Gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": tokenizer.SIZE}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        "Gemma4",
        GEMMA4
        | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0},
    ),
    "glm4_moe": (
        "glm4_moe",
        "Glm4Moe",
        {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
        | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 1}
        | {"moe_intermediate_size": 32, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
        | {"partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax_m2": (
        "minimax_m2",
        "MiniMaxM2",
        {"num_local_experts": 4, "num_experts_per_tok": 3, "rotary_dim": 16, "scoring_func": "sigmoid"},
    ),
    "ministral3": (
        "ministral3",
        "Ministral3",
        {
            "rope_theta": None,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "mscale": 1.0}
            | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5},
        },
    ),
    "phi3": (
        "phi3",
        "Phi3",
        {"hidden_size": 64, "head_dim": None, "partial_rotary_factor": 0.75, "sliding_window": 40}
        | {"num_hidden_layers": 2, "original_max_position_embeddings": SHORT_CONTEXT}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1 + pair / 8 for pair in range(12)],
                "long_factor": [2.0 + pair for pair in range(12)],
            }
        },
    ),
}
KINDS = {kind for kind, _, _ in MODELS.values()}


def config(name: str, **changes: Any) -> Json:
    """The config.json of one of `MODELS`."""
    return config_of(MODELS[name], changes)


def config_of(model: tuple[str, str, Json], changes: Json) -> Json:
    """The same for any entry of such a table. A key whose value there is None is left out."""
    kind, architecture, own = model
    own = own | {"model_type": kind, "architectures": [f"{architecture}ForCausalLM"]}
    keys = tiny.config("llama", 32, 32) | own | changes
    return {key: value for key, value in keys.items() if value is not None or own.get(key, True) is not None}


def shapes(config: Json) -> dict[str, torch.Size]:
    """The tensors that transformers saves, under their names on the hub."""
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
        return {name: tensor.shape for name, tensor in sorted(load_file(Path(folder) / "model.safetensors").items())}


def gains(config: Json) -> dict[str, float]:
    """The size of a tensor's values, by the first pattern that its name has. They make every part move the output."""
    is_gemma = config["model_type"].startswith("gemma")
    stream = tiny.BRANCH * config["hidden_size"] ** 0.5 if is_gemma else tiny.BRANCH
    patterns = {r"model\.norm": 3.0 / (tiny.BRANCH * config["hidden_size"] ** 0.5)}
    if is_gemma:
        # A norm sets the size of each branch. Gemma 4 does not divide its scores by anything.
        patterns |= {r"layernorm_[12]": 1.0, r"layers.*post_.*norm": 0.6 * stream}
        patterns |= {"q_norm": 0.3 if config["model_type"] == "gemma4_text" else 1.6}
    else:
        patterns |= {"o_proj": 3.0 * stream, r"down_proj|\.w2": 2.0 * stream, "q_norm": 1.6}
    return patterns | {r"(q|qkv)_proj\.weight": 1.5, r"router\.proj": config["hidden_size"] ** 0.5, "": 1.0}


def draw(name: str, shape: torch.Size, gain: float, config: Json) -> Tensor:
    if "embed_tokens" in name:
        return (0.2 if "per_layer" in name else tiny.BRANCH) * torch.randn(shape)
    if name.endswith("bias"):
        return 0.2 * torch.randn(shape)
    if len(shape) > 1:
        return tiny.matrix(shape[:-1].numel(), shape[-1], gain).reshape(shape)
    values = gain * (0.5 + torch.rand(shape))
    if name == "model.norm.weight":  # Mixed signs keep a token from always predicting itself.
        values *= torch.randn(shape).sign()
    return values - 1 if config["model_type"] == "gemma3_text" else values


def weights(config: Json) -> Tensors:
    """Tensors with the hub's names, in the config's type. Models of Llama's kind come from `tiny`."""
    if config["model_type"] not in KINDS:
        return tiny.weights(config)
    drawn = {}
    for name, shape in shapes(config).items():
        gain = next(gain for pattern, gain in gains(config).items() if re.search(pattern, name))
        drawn[name] = draw(name, shape, gain, config).to(getattr(torch, config["torch_dtype"]))
    return drawn


def with_unused_tensors(config: Json, tensors: Tensors) -> Tensors:
    """Adds what real checkpoints have and decoding does not use: GLM's draft layer, and Gemma 4's spare KV weights."""
    layers, unused = config["num_hidden_layers"], {}

    def copy(source: int, target: int, pattern: str) -> None:
        for name, tensor in tensors.items():
            if re.match(rf"model\.layers\.{source}\.{pattern}", name):
                unused[name.replace(f".{source}.", f".{target}.", 1)] = tensor.clone()

    if config.get("num_nextn_predict_layers"):
        copy(layers - 1, layers, "")
        unused[f"model.layers.{layers}.enorm.weight"] = tensors["model.norm.weight"].clone()
    for layer in range(layers - config.get("num_kv_shared_layers", 0), layers):
        copy(config["layer_types"].index(config["layer_types"][layer]), layer, r"self_attn\.[kv]_")
    return tensors | unused


def with_experts_apart(tensors: Tensors) -> Tensors:
    """Gemma 4 stacks its experts, and quantizers make a module of each."""
    apart = {}
    for name, tensor in tensors.items():
        experts, _, projection = name.rpartition(".")
        if not experts.endswith(".experts"):
            apart[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                apart[f"{experts}.{index}.{part}.weight"] = matrix.clone()
    return apart


def with_gate_and_up_fused(tensors: Tensors) -> Tensors:
    """Makes one module of each expert's `gate_proj` and `up_proj`."""
    fused = dict(tensors)
    for name in tensors:
        if re.search(r"experts\.\d+\.gate_proj", name):
            halves = fused.pop(name), fused.pop(name.replace("gate_proj", "up_proj"))
            fused[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves)
    return fused


def with_experts_stacked(tensors: Tensors) -> Tensors:
    """Stacks quantized experts again, under names such as `experts.down_proj_packed`."""
    stacks: dict[str, list[Tensor]] = {}
    others = {}
    for name, tensor in with_gate_and_up_fused(tensors).items():
        stacked = re.sub(r"experts\.\d+\.(\w+)\.weight", r"experts.\1", name)
        if stacked == name:
            others[name] = tensor
        elif not name.endswith("weight_shape"):
            stacks.setdefault(stacked, []).append(tensor)
    return others | {name: torch.stack(experts) for name, experts in stacks.items()}
