"""Tiny models of the families with recurrent layers or latent attention."""

import re
from typing import Any

import torch
from torch import Tensor

from . import later_families, tiny
from .files import Json, Tensors, prefixed, under

LINEAR, FULL = "linear_attention", "full_attention"
QWEN: Json = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
}
QWEN_EXPERTS: Json = {
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
NEMOTRON: Json = {
    "hidden_act": None,
    "rms_norm_eps": 1e-3,
    "layer_norm_epsilon": 1e-3,
    "tie_word_embeddings": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
}
GRANITE: Json = {
    "hidden_size": 64,
    "head_dim": None,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_expand": 1,
    "mamba_d_state": 32,
    "mamba_n_groups": 2,
    "mamba_d_conv": 4,
    "mamba_chunk_size": 32,
}
LFM2: Json = {
    "hidden_act": None,
    "rms_norm_eps": None,
    "norm_eps": 1e-5,
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "conv_L_cache": 3,
}
LATENT: Json = {
    "head_dim": None,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
}
UNGROUPED: Json = {"n_routed_experts": 4, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
YARN: Json = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 1}

# For each model: its model_type, its class, and the keys that are particular to it.
MODELS: dict[str, tuple[str, str, Json]] = {
    "qwen3_5": ("qwen3_5_text", "Qwen3_5", QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5Moe", QWEN | QWEN_EXPERTS | {"intermediate_size": None}),
    "qwen3_next": (
        "qwen3_next",
        "Qwen3Next",
        QWEN | QWEN_EXPERTS | {"layer_types": None, "full_attention_interval": 2, "mtp_num_hidden_layers": None},
    ),
    "nemotron_h": (
        "nemotron_h",
        "NemotronH",
        NEMOTRON
        | UNGROUPED
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*ME", "num_nextn_predict_layers": 1}
        | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32}
        | {"n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    ),
    "nemotron_h_dense": (
        "nemotron_h",
        "NemotronH",
        NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*-", "intermediate_size": 64},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        "GraniteMoeHybrid",
        GRANITE
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
        | {"num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "granite": (
        "granitemoehybrid",
        "GraniteMoeHybrid",
        GRANITE
        | {"layer_types": ["attention"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "lfm2": (
        "lfm2",
        "Lfm2",
        LFM2
        | {"intermediate_size": None, "block_ff_dim": 80, "block_multiple_of": 32}
        | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        "Lfm2Moe",
        LFM2
        | {"intermediate_size": 64, "num_dense_layers": 1, "moe_intermediate_size": 32}
        | {"num_experts": 4, "num_experts_per_tok": 3},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        "DeepseekV3",
        LATENT
        | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "scoring_func": "sigmoid"}
        | {"routed_scaling_factor": 2.5, "rope_scaling": YARN, "tie_word_embeddings": False},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", "Glm4MoeLite", LATENT | UNGROUPED | {"routed_scaling_factor": 1.8}),
}
KINDS = {kind for kind, _, _ in MODELS.values()}
FINAL_NORM = r"^(model\.norm|model\.embedding_norm|backbone\.norm_f)\."


def config(name: str, **changes: Any) -> Json:
    """The config.json of one of `MODELS`."""
    return later_families.config_of(MODELS[name], changes)


def gains(config: Json) -> dict[str, float]:
    """The size of a tensor's values, by the first pattern that its name has. They make every part move the output."""
    # Granite multiplies its embeddings, its branches and its logits.
    branch = tiny.BRANCH * config.get("embedding_multiplier", 1.0) / config.get("residual_multiplier", 1.0)
    mlp = (0.3 if config["model_type"] == "nemotron_h" else 0.8) * branch  # A squared ReLU gives larger values.
    logits = 2.5 * config.get("logits_scaling", 1.0)
    return {
        FINAL_NORM: logits / (tiny.BRANCH * config["hidden_size"] ** 0.5) if config["tie_word_embeddings"] else 1.0,
        "lm_head": logits,
        r"o_proj|self_attn\.out_proj": 2.0 * branch,
        r"\.experts\..*down_proj": mlp / config.get("routed_scaling_factor", 1.0),
        r"down_proj|output_linear|\.w2": mlp,
        "out_proj": 0.8 * branch,
        r"q_norm|q_layernorm|q_proj": 1.2,
        "": 1.0,
    }


def draw(name: str, shape: torch.Size, gain: float, config: Json) -> Tensor:
    if re.search("embed_tokens|embeddings", name):
        return tiny.BRANCH * torch.randn(shape)
    if name.endswith("A_log"):  # Some heads forget within a few tokens, and others remember most of a prompt.
        return torch.linspace(-4.0, 0.0, shape[0])[torch.randperm(shape[0])]
    if name.endswith("bias"):
        return 0.2 * torch.randn(shape)
    if re.search(r"conv(1d)?\.weight", name):
        return torch.randn(shape) / shape[-1] ** 0.5
    if len(shape) > 1:
        return tiny.matrix(shape[:-1].numel(), shape[-1], gain).reshape(shape)
    values = gain * (0.5 + torch.rand(shape))
    if re.search(FINAL_NORM, name):  # Mixed signs keep a token from always predicting itself.
        values *= torch.randn(shape).sign()
    adds_one = config["model_type"].startswith("qwen") and "linear_attn" not in name
    return values - 1 if adds_one else values


def weights(config: Json) -> Tensors:
    """Tensors with the hub's names, in the config's type. Other families' models come from `later_families`."""
    if config["model_type"] not in KINDS:
        return later_families.weights(config)
    drawn = {}
    for name, shape in later_families.shapes(config).items():
        gain = next(gain for pattern, gain in gains(config).items() if re.search(pattern, name))
        drawn[name] = draw(name, shape, gain, config).to(getattr(torch, config["torch_dtype"]))
    return drawn


def draft_head(config: Json, tensors: Tensors) -> Tensors:
    """The tensors for multi-token prediction, which real checkpoints have and transformers does not load.

    The head's layer is a copy of one of the model's own.
    """
    hidden, layers, kind = config["hidden_size"], config["num_hidden_layers"], config["model_type"]

    def copy(source: str, target: str) -> Tensors:
        return prefixed(target, {name: tensor.clone() for name, tensor in under(source, tensors).items()})

    def joining(projection: str, *norms: str) -> Tensors:
        shapes = {projection: [hidden, 2 * hidden]} | {norm: [hidden] for norm in norms}
        dtype = getattr(torch, config["torch_dtype"])
        return {
            f"{name}.weight": draw(name, torch.Size(shape), 1.0, config).to(dtype) for name, shape in shapes.items()
        }

    if kind.startswith("qwen"):
        own = joining("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        return prefixed("mtp", own) | copy("model.layers.1", "mtp.layers.0")
    if not config.get("num_nextn_predict_layers"):
        return {}
    if kind == "nemotron_h":
        own = prefixed("mtp.layers", joining("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm"))
        return own | copy("backbone.layers.2", "mtp.layers.0") | copy("backbone.layers.1", "mtp.layers.1")
    layer = f"model.layers.{layers}"
    own = prefixed(layer, joining("eh_proj", "enorm", "hnorm", "shared_head.norm"))
    return own | copy(f"model.layers.{layers - 1}", layer)


def wrapped(model_type: str, config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    """A model as the decoder of a multimodal one, under the hub's names. It has no vision encoder."""
    outer = {"model_type": model_type, "tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
    if model_type == "kimi_k25":
        return outer, prefixed("language_model", tensors)
    return outer, {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}
