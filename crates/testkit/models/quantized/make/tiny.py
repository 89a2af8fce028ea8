"""Tiny models with random weights, scaled so that every part of the network visibly moves the output."""

import re
from typing import Any

import torch
from torch import Tensor

from . import tokenizer
from .files import Json, Tensors

CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gpt_oss": "GptOss",
    "smollm3": "SmolLM3",
}
EXPERTS = 3
BRANCH = 0.05  # The size of an embedding, and of what each layer adds to it.


def config(kind: str, hidden: int = 64, inner: int = 96, heads: tuple[int, int] = (2, 1), **changes: Any) -> Json:
    """A config.json. `heads` counts the query heads and the KV heads."""
    common: Json = {
        "architectures": [f"{CLASSES[kind]}ForCausalLM"],
        "model_type": kind,
        "vocab_size": tokenizer.SIZE,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e4,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.EOS_ID,
        "torch_dtype": "bfloat16",
    }
    if kind == "qwen2":  # As on the hub, the head size follows from the hidden size.
        del common["head_dim"]
    if kind == "qwen3_moe":
        common |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True}
        common |= {"moe_intermediate_size": inner, "intermediate_size": 2 * inner}
        common |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    if kind == "mixtral":
        common |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "tie_word_embeddings": False}
    if kind == "gpt_oss":
        common |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "experts_per_token": 2}
        common |= {"attention_bias": True, "swiglu_limit": 7.0, "tie_word_embeddings": False}
    return common | changes


def matrix(rows: int, columns: int, gain: float) -> Tensor:
    """Rows and runs of columns differ in size, so that a scale taken from the wrong place shows."""
    runs = (0.4 + 1.1 * torch.rand(rows, columns // 16)).repeat_interleave(16, dim=1)
    return torch.randn(rows, columns) * runs * gain / columns**0.5


def weights(config: Json) -> Tensors:
    """Tensors with the hub's names, in the config's type."""
    kind, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    q_dim, kv_dim = heads * head_dim, config["num_key_value_heads"] * head_dim
    oss = kind == "gpt_oss"
    drawn = {"model.embed_tokens.weight": BRANCH * torch.randn(config["vocab_size"], hidden)}

    def linear(name: str, rows: int, columns: int, gain: float = 1.0, bias: float = 0.0) -> None:
        drawn[f"{name}.weight"] = matrix(rows, columns, gain)
        if bias:
            drawn[f"{name}.bias"] = torch.randn(rows) * bias

    def norm(name: str, size: int, gain: float = 1.0) -> None:
        drawn[f"{name}.weight"] = gain * (0.5 + torch.rand(size))

    def attention(name: str) -> None:
        bias = 0.5 if oss or kind == "qwen2" else 0.0
        sharpness = 1.0 if oss else 1.3  # YaRN sharpens attention by itself.
        linear(f"{name}.q_proj", q_dim, hidden, 1.4 * sharpness, bias)
        linear(f"{name}.k_proj", kv_dim, hidden, sharpness / 1.4, bias)
        linear(f"{name}.v_proj", kv_dim, hidden, 0.6, bias / 4)
        linear(f"{name}.o_proj", hidden, q_dim, (5.0 if oss else 3.0) * BRANCH, 0.15 * BRANCH * oss)
        if kind.startswith("qwen3"):
            norm(f"{name}.q_norm", head_dim, 1.8)
            norm(f"{name}.k_norm", head_dim)
        if oss:
            drawn[f"{name}.sinks"] = 1.5 + 3 * torch.rand(heads)

    def mlp(name: str, size: int) -> None:
        linear(f"{name}.gate_proj", size, hidden, 1.3)
        linear(f"{name}.up_proj", size, hidden, 0.7)
        linear(f"{name}.down_proj", hidden, size, BRANCH)

    def fused_experts(name: str, rows: int, columns: int, gain: float, bias: float) -> None:
        drawn[name] = torch.stack([matrix(rows, columns, gain).T for _ in range(EXPERTS)])
        drawn[f"{name}_bias"] = torch.randn(EXPERTS, rows) * bias

    for layer in range(config["num_hidden_layers"]):
        prefix, inner = f"model.layers.{layer}", config["intermediate_size"]
        norm(f"{prefix}.input_layernorm", hidden)
        norm(f"{prefix}.post_attention_layernorm", hidden)
        attention(f"{prefix}.self_attn")
        if oss:
            linear(f"{prefix}.mlp.router", EXPERTS, hidden, 1.4, 0.7)
            fused_experts(f"{prefix}.mlp.experts.gate_up_proj", 2 * inner, hidden, 5.0, 2.0)
            fused_experts(f"{prefix}.mlp.experts.down_proj", hidden, inner, BRANCH / 14, 0.3 * BRANCH)
        elif kind in ("qwen3_moe", "mixtral"):
            linear(f"{prefix}.mlp.gate", EXPERTS, hidden)
            for expert in range(EXPERTS):
                mlp(f"{prefix}.mlp.experts.{expert}", config.get("moe_intermediate_size", inner))
        else:
            mlp(f"{prefix}.mlp", inner)
    if config["tie_word_embeddings"]:  # Mixed signs keep a token from always predicting itself.
        norm("model.norm", hidden, 3.0 / (BRANCH * hidden**0.5))
        drawn["model.norm.weight"] *= torch.randn(hidden).sign()
    else:
        norm("model.norm", hidden)
        linear("lm_head", config["vocab_size"], hidden, 3.0)
    if kind == "mixtral":
        drawn = {mixtral_name(name): tensor for name, tensor in drawn.items()}
    return {name: tensor.to(getattr(torch, config["torch_dtype"])) for name, tensor in drawn.items()}


def mixtral_name(name: str) -> str:
    """What Mixtral's checkpoints call a tensor of its experts or its router."""
    for usual, own in {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
        name = name.replace(f".{usual}.", f".{own}.")
    return name


def wrapped(config: Json, tensors: Tensors) -> tuple[Json, Tensors]:
    """A Mistral as the decoder of a `mistral3` model. It has no vision encoder, which the converter skips."""
    outer = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3"}
    text_config = {key: value for key, value in config.items() if key != "architectures"}
    return outer | {"text_config": text_config}, {f"language_model.{name}": tensor for name, tensor in tensors.items()}


def projections(tensors: Tensors) -> list[str]:
    """The modules that quantizers convert by default: all but embeddings, routers and the head."""
    pattern = r"(_proj|_proj_\w+|\.w[123]|shared_mlp\.\w+)\.weight$"
    return [name.removesuffix(".weight") for name in tensors if re.search(pattern, name)]


def linear_layer(module: str, tensors: Tensors) -> torch.nn.Linear:
    """One module as the `Linear` that packers take."""
    weight, bias = tensors[f"{module}.weight"], tensors.get(f"{module}.bias")
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias is not None, dtype=weight.dtype)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer
