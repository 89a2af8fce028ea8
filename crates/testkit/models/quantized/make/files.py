"""Reading and writing the files of a Hugging Face checkpoint."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def read_json(path: Path) -> Json:
    value: Json = json.loads(path.read_text())
    return value


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_checkpoint(folder: Path, config: Json, tensors: Tensors) -> None:
    write_json(folder / "config.json", config)
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def under(module: str, tensors: Tensors) -> Tensors:
    """The tensors of one module, by their names inside it."""
    return {name.removeprefix(f"{module}."): value for name, value in tensors.items() if name.startswith(f"{module}.")}


def prefixed(module: str, tensors: Tensors) -> Tensors:
    """The reverse of `under`."""
    return {f"{module}.{name}": value for name, value in tensors.items()}
