"""Writes a gpt-oss checkpoint with random weights. Usage: random_gpt_oss.py CONFIG FOLDER

With gpt-oss-20b's config.json it is 13.8 GB. It shows memory and speed, and says nothing of sense. It borrows the
parrot's tokenizer, so most of the ids that it generates have no text.
"""

import json
import math
import random
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

PARROT = Path(__file__).parents[1] / "models/parrot"
CHUNK = 1 << 24
Tensor = tuple[str, str, list[int]]


def tensors(config: dict[str, Any]) -> Iterator[Tensor]:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    query, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    yield "model.embed_tokens.weight", "BF16", [config["vocab_size"], hidden]
    yield "lm_head.weight", "BF16", [config["vocab_size"], hidden]
    yield "model.norm.weight", "BF16", [hidden]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", "BF16", [hidden]
        yield f"{layer}.post_attention_layernorm.weight", "BF16", [hidden]
        yield f"{layer}.self_attn.sinks", "BF16", [config["num_attention_heads"]]
        for name, rows, inputs in [
            ("self_attn.q_proj", query, hidden),
            ("self_attn.k_proj", kv, hidden),
            ("self_attn.v_proj", kv, hidden),
            ("self_attn.o_proj", hidden, query),
            ("mlp.router", experts, hidden),
        ]:
            yield f"{layer}.{name}.weight", "BF16", [rows, inputs]
            yield f"{layer}.{name}.bias", "BF16", [rows]
        for name, rows, inputs in [("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)]:
            yield f"{layer}.mlp.experts.{name}_blocks", "U8", [experts, rows, inputs // 32, 16]
            yield f"{layer}.mlp.experts.{name}_scales", "U8", [experts, rows, inputs // 32]
            yield f"{layer}.mlp.experts.{name}_bias", "BF16", [experts, rows]


def fill(file: BinaryIO, name: str, size: int, rng: random.Random) -> None:
    """Tokens' embeddings outweigh what layers add, so that different tokens go to different experts."""
    for start in range(0, size, CHUNK):
        data = bytearray(rng.randbytes(min(CHUNK, size - start)))
        if name.endswith("_scales"):
            data = data.translate(bytes(118 + byte % 2 for byte in range(256)))
        elif "norm" in name:
            data = bytearray(b"\x80\x3f" * (len(data) // 2))
        elif not name.endswith("_blocks"):
            # The high byte of a bf16 is its sign and most of its exponent.
            exponent = 0x41 if "embed" in name else 0x3C
            data[1::2] = data[1::2].translate(bytes(byte & 0x80 | exponent for byte in range(256)))
        file.write(data)


def main() -> None:
    config, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(PARROT / "tokenizer.json", folder)

    header, sizes, end = {}, {}, 0
    for name, dtype, shape in tensors(config):
        sizes[name] = math.prod(shape) * (2 if dtype == "BF16" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + sizes[name]]}
        end += sizes[name]
    encoded, rng = json.dumps(header).encode(), random.Random(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name, size in sizes.items():
            fill(file, name, size, rng)


if __name__ == "__main__":
    main()
