"""Writes a Llama or gpt-oss checkpoint with random weights. Usage: random_model.py SHAPE FOLDER

It shows memory, speed and arithmetic at a real model's sizes, and says nothing of sense. It borrows a tiny model's
tokenizer, so most of the ids that it generates have no text.
"""

import json
import math
import random
import shutil
import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Tensor = tuple[str, str, list[int]]

TINY = Path(__file__).parents[1] / "models"
CHUNK = 1 << 24
COMMON = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "eos_token_id": 999}
SHAPES: dict[str, Config] = {
    "llama-3.1-8b": {
        **COMMON,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "head_dim": 128,
        "vocab_size": 128256,
        "rope_theta": 500000.0,
    },
    "gpt-oss-20b": {
        **COMMON,
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "head_dim": 64,
        "vocab_size": 201088,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "attention_bias": True,
        "rope_theta": 150000.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def shape(name: str, is_tiny: bool, layers: int | None = None) -> Config:
    """One of `SHAPES`, with fewer layers if they are given, or shrunk until the simulator can run it."""
    config = {**SHAPES[name], "num_hidden_layers": layers or SHAPES[name]["num_hidden_layers"]}
    if is_tiny:
        config |= {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
        config |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return config


def layer_tensors(config: Config, index: int) -> list[Tensor]:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config.get("num_local_experts")
    query, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    linear = {"q_proj": [query, hidden], "k_proj": [kv, hidden], "v_proj": [kv, hidden], "o_proj": [hidden, query]}
    linear = {f"self_attn.{name}": shape for name, shape in linear.items()}
    tensors = [(f"{name}_layernorm.weight", "BF16", [hidden]) for name in ("input", "post_attention")]
    if experts:
        linear["mlp.router"] = [experts, hidden]
        tensors += [(f"{name}.bias", "BF16", shape[:1]) for name, shape in linear.items()]
        tensors += [("self_attn.sinks", "BF16", [config["num_attention_heads"]])]
        for name, rows, inputs in [("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)]:
            tensors += [
                (f"mlp.experts.{name}_blocks", "U8", [experts, rows, inputs // 32, 16]),
                (f"mlp.experts.{name}_scales", "U8", [experts, rows, inputs // 32]),
                (f"mlp.experts.{name}_bias", "BF16", [experts, rows]),
            ]
    else:
        linear |= {"mlp.gate_proj": [width, hidden], "mlp.up_proj": [width, hidden], "mlp.down_proj": [hidden, width]}
    tensors += [(f"{name}.weight", "BF16", shape) for name, shape in linear.items()]
    return [(f"model.layers.{index}.{name}", dtype, shape) for name, dtype, shape in tensors]


def shards(config: Config) -> list[list[Tensor]]:
    table = [config["vocab_size"], config["hidden_size"]]
    return [
        [("model.embed_tokens.weight", "BF16", table)],
        [("lm_head.weight", "BF16", table), ("model.norm.weight", "BF16", table[1:])],
        *(layer_tensors(config, index) for index in range(config["num_hidden_layers"])),
    ]


def size(tensor: Tensor) -> int:
    return math.prod(tensor[2]) * (2 if tensor[1] == "BF16" else 1)


def values(name: str, length: int, rng: random.Random, is_deep: bool) -> bytes:
    if "norm" in name or name.endswith(("scale", "scalar")):
        return b"\x80\x3f" * (length // 2)
    data = bytearray(rng.randbytes(length))
    if name.endswith("_scales"):
        data = data.translate(bytes(118 + byte % 2 for byte in range(256)))
    elif not name.endswith("_blocks"):
        # The high byte of a bf16 is its sign and most of its exponent. In a deep model, embeddings must outweigh what
        # the layers add, or all tokens would go to the same experts. In a shallow one that would hide layers' errors.
        exponent = (0x41 if is_deep else 0x3E) if "embed" in name else 0x3C
        data[1::2] = data[1::2].translate(bytes(byte & 0x80 | exponent for byte in range(256)))
    return bytes(data)


def write_shard(path: Path, tensors: list[Tensor], is_deep: bool) -> None:
    header, end = {}, 0
    for tensor in tensors:
        header[tensor[0]] = {"dtype": tensor[1], "shape": tensor[2], "data_offsets": [end, end + size(tensor)]}
        end += size(tensor)
    encoded, rng = json.dumps(header).encode(), random.Random(path.name)
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for tensor in tensors:
            for start in range(0, size(tensor), CHUNK):
                file.write(values(tensor[0], min(CHUNK, size(tensor) - start), rng, is_deep))


def write(config: Config, folder: Path, own_shards: list[list[Tensor]] | None = None) -> None:
    """A model of another family gives the tensors of each of its shards."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(TINY / ("parrot" if config["model_type"] == "gpt_oss" else "llama3") / "tokenizer.json", folder)
    files = {f"model-{index}.safetensors": tensors for index, tensors in enumerate(own_shards or shards(config))}
    names = {tensor[0]: file for file, tensors in files.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    is_deep = config["num_hidden_layers"] > 4
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_shard, [folder / file for file in files], files.values(), [is_deep] * len(files)))


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(f"usage: random_model.py {'|'.join(SHAPES)} FOLDER")
    write(SHAPES[sys.argv[1]], Path(sys.argv[2]))
