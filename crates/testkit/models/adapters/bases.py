"""The models that the adapters are made on: it loads them in float32, and writes those that no other folder has."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from dequantize import dequantized
from safetensors.torch import save_file

Json = dict[str, Any]
MODELS = Path(__file__).parent.parent

SHAPE: Json = {"hidden_size": 32, "vocab_size": 96, "intermediate_size": 32, "max_position_embeddings": 512}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
SHAPE |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 95}
TWO_LAYERS: Json = SHAPE | {"num_hidden_layers": 2}
NEW_BASES: dict[str, Json] = {
    "phi3": TWO_LAYERS,
    "lfm2": TWO_LAYERS | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": TWO_LAYERS
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "shared_intermediate_size": 32}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "attention_multiplier": 0.125, "residual_multiplier": 0.7}
    | {"embedding_multiplier": 3.0, "logits_scaling": 1.25, "mamba_n_heads": 4, "mamba_d_head": 16}
    | {"mamba_expand": 2, "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_chunk_size": 32},
    "nemotron_h": SHAPE
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*-", "head_dim": 16, "mlp_hidden_act": "relu2"}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4}
    | {"expand": 2, "chunk_size": 32, "layer_norm_epsilon": 1e-5},
}


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    """Values that keep activations near 1, and that let a recurrent state last for some tokens."""
    if name.endswith(("A_log", "dt_bias")):
        return -1.5 + 0.5 * torch.randn(shape)
    if len(shape) == 1:
        return 0.3 * torch.randn(shape) if name.endswith("bias") else 0.5 + torch.rand(shape)
    gain = 2.0 if "lm_head" in name or "embed" in name else 1.0
    return gain * torch.randn(shape) / float(shape[-1] ** 0.5)


def write_new_base(folder: Path) -> None:
    """Writes the entry of `NEW_BASES` that the folder is named after, under the hub's names for tensors."""
    config = NEW_BASES[folder.name] | {"model_type": folder.name, "dtype": "bfloat16"}
    auto_model: Any = transformers.AutoModelForCausalLM
    model = auto_model.from_config(transformers.AutoConfig.for_model(**config))
    tensors = {name: random_tensor(name, fresh.shape).bfloat16() for name, fresh in model.state_dict().items()}
    if folder.name == "nemotron_h":
        tensors = {re.sub(r"^model\.", "backbone.", name): tensor for name, tensor in tensors.items()}
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | config) + "\n")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_float(folder: Path, is_multimodal: bool) -> Any:
    auto_model: Any = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = auto_model.from_pretrained(folder, dtype=torch.float32, **options)
    assert not report["missing_keys"], report
    return model


def load(base: str) -> Any:
    """Loads a base by its path under `models/`. A quantized one becomes a float model with the same values."""
    folder = MODELS / base
    config = {} if folder.is_file() else json.loads((folder / "config.json").read_text())
    if folder.is_file():
        load_gguf: Any = transformers.AutoModelForCausalLM.from_pretrained
        model = load_gguf(folder.parent, gguf_file=folder.name, dtype=torch.float32, attn_implementation="eager")
    elif config.pop("quantization_config", None):
        with tempfile.TemporaryDirectory() as plain:
            (Path(plain) / "config.json").write_text(json.dumps(config))
            save_file(dequantized(folder), Path(plain) / "model.safetensors", {"format": "pt"})
            model = load_float(Path(plain), is_multimodal=False)
    else:
        model = load_float(folder, is_multimodal="vision_config" in config)
    # `peft` writes this into the adapter's config, where it must not be a path of one machine.
    model.name_or_path = model.config.name_or_path = base
    return model
