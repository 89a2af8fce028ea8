"""Writes a checkpoint with random weights, at scales where every part moves the output."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from families import Family
from safetensors.torch import load_file, save_file
from torch import Tensor

LOGIT_SPREAD = 2.5
BRANCH_END = r"(o_proj|out_proj|down_proj|attn\.proj|mlp\.(linear_)?fc2)(\.linear)?(\.weight)?$"


def embedding_spread(config: Any) -> float:
    """Gemma multiplies its embeddings by the root of their width, so that they too come out near 1."""
    return float(config.text_config.hidden_size**-0.5) if config.model_type.startswith("gemma") else 1.0


def norm_weight(name: str, fresh: Tensor, config: Any) -> Tensor:
    weight = 0.6 + 0.8 * torch.rand(fresh.shape)
    if "q_norm" in name:
        # Gemma 4 does not divide its attention scores by anything.
        weight *= 1.4 * (len(fresh) ** -0.5 if config.model_type.startswith("gemma4") else 1.0)
    if re.search(r"post_\w+norm", name) and config.model_type.startswith("gemma"):
        weight *= 0.7
    if name.endswith("language_model.norm.weight") and config.tie_word_embeddings:
        # Random signs keep a token from predicting itself.
        weight *= torch.randn(fresh.shape).sign() * LOGIT_SPREAD / (embedding_spread(config) * len(fresh) ** 0.5)
    # A norm whose weights start at 0 scales by 1 plus its weights.
    return weight if fresh.any() else weight - 1


def random_tensor(name: str, fresh: Tensor, config: Any) -> Tensor:
    """`fresh` is the tensor as `transformers` starts it."""
    noise, uniform = torch.randn(fresh.shape), torch.rand(fresh.shape)
    if name.endswith(("put_min", "put_max")):
        return (0.9 + 0.9 * uniform) * (-1 if name.endswith("min") else 1)
    if name.endswith(("A_log", "dt_bias")):
        return -1.5 + 0.5 * noise
    if name.endswith("layer_scalar"):
        return 0.7 + 0.2 * uniform
    # These two follow the pooler, which multiplies by the root of the width.
    if name.endswith("std_bias"):
        return 5.0 * noise
    if name.endswith("std_scale"):
        return 0.05 + 0.1 * uniform
    if name.endswith("bias"):
        return 0.2 * noise
    if fresh.ndim == 1:
        return norm_weight(name, fresh, config)
    if "embed_tokens" in name:
        return embedding_spread(config) * noise
    if re.search(r"pos(ition)?_embed", name):
        return 0.5 * noise
    inputs = fresh.shape[-1] if fresh.ndim == 3 else fresh[0].numel()
    if name.endswith("mm_input_projection_weight"):
        inputs = len(fresh)
    gains = {"lm_head": LOGIT_SPREAD, BRANCH_END: 0.8, r"[qk]_proj|qkv\.": 1.2, "": 1.0}
    return next(gain for pattern, gain in gains.items() if re.search(pattern, name)) * noise / float(inputs**0.5)


def as_published(name: str, tensor: Tensor, model: Any) -> tuple[str, Tensor]:
    """Undoes the differences between what `save_pretrained` writes and what published checkpoints have."""
    if model.config.model_type == "gemma3":
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
    if model.config.model_type == "qwen3_vl_moe" and ".experts." in name:
        # Published experts are `[experts, inputs, outputs]`, which is the transpose of what the model holds.
        tensor = model.get_parameter(name).transpose(1, 2).contiguous()
    return name, tensor


def write(folder: Path, family: Family) -> None:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(family.config))
    model = getattr(transformers, family.architecture)(config)
    for name, tensor in model.state_dict().items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            tensor.copy_(random_tensor(name, tensor, config))
    tokenizer = family.processor.tokenizer
    stop_ids = tokenizer.convert_tokens_to_ids(family.stop_tokens)
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=stop_ids, pad_token_id=tokenizer.pad_token_id
    )
    model.bfloat16().save_pretrained(folder)
    family.processor.save_pretrained(folder)

    weights = folder / "model.safetensors"
    published = dict(as_published(name, tensor.clone(), model) for name, tensor in load_file(weights).items())
    save_file(published, weights, {"format": "pt"})
    # `save_pretrained` rewrites the keys for ropes and head widths in forms that published configs do not have.
    whole = {"architectures": [family.architecture], "dtype": "bfloat16"} | family.config
    (folder / "config.json").write_text(json.dumps(whole, indent=2, sort_keys=True) + "\n")
    tokens = folder / "tokenizer.json"
    compact = json.dumps(json.loads(tokens.read_text(encoding="utf-8")), ensure_ascii=False, separators=(",", ":"))
    tokens.write_text(compact + "\n", encoding="utf-8")


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Loads the model with eager attention. Every tensor must find its place."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **options)
    assert not any(report.values()), report
    return model
