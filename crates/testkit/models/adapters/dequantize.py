"""Unpacks some of the checkpoints in `quantized/`.

Each matrix is checked against the hash of what the format's own library gave, so those libraries are not needed here.
"""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
PLAIN_ORDER = list(range(8))


def codes(words: Tensor, order: list[int]) -> Tensor:
    """Splits each 32-bit word of a row into eight codes of 4 bits."""
    return ((words[..., None] >> (4 * torch.tensor(order))) & 15).flatten(-2)


def matrix(parts: dict[str, Tensor]) -> Tensor:
    """The `[outputs, inputs]` weights of one module, from its tensors in AWQ or in compressed-tensors."""
    if "qweight" in parts:
        values, zeros = codes(parts["qweight"], AWQ_ORDER).T, codes(parts["qzeros"], AWQ_ORDER).T
        scales = parts["scales"].T
    elif "weight_packed" in parts:
        values = codes(parts["weight_packed"], PLAIN_ORDER)
        scales = parts["weight_scale"]
        zeros = codes(parts["weight_zero_point"].T, PLAIN_ORDER).T[: len(values)]
    else:
        return parts["weight"].float() * parts["weight_scale"].float()
    groups = values.reshape(*scales.shape, -1)
    return ((groups - zeros[..., None]) * scales[..., None].float()).flatten(1)


def dequantized(folder: Path) -> dict[str, Tensor]:
    """All of a checkpoint's tensors in float32."""
    tensors = load_file(folder / "model.safetensors")
    for module, expected in json.loads((folder / "expected.json").read_text())["weights"].items():
        names = [name for name in tensors if name.startswith(f"{module}.") and not name.endswith(".bias")]
        # Adding 0.0 turns -0.0 into +0.0, as it was for the hash.
        values = (matrix({name.removeprefix(f"{module}."): tensors.pop(name) for name in names}) + 0.0).contiguous()
        assert hashlib.sha256(values.numpy().tobytes()).hexdigest() == expected["sha256"], module
        tensors[f"{module}.weight"] = values
    return {name: tensor.float() for name, tensor in tensors.items()}
