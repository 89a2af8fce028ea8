"""Writes the adapters in this folder with `peft`, and the logprobs that it computes with each."""

import argparse
import json
import shutil
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import bases
import peft
import torch
import transformers
from cases import CASES, Case
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

HERE = Path(__file__).parent
PROMPT_LENGTHS = (12, 100)
MIN_BASE_ERROR = 0.3
# This is the size of the change to a matrix, as a share of the matrix's own size.
STRENGTH = 0.3
# The last tokens of a vocabulary are special, and some of them stand for images.
ORDINARY_SHARE = 0.75


def start(folder: Path) -> Path:
    """Empties the folder and seeds by its name, so that no folder depends on which others are made."""
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def randomize(layer: Any) -> None:
    """Stands in for training. `peft` starts with a change of zero, and with magnitudes that change nothing."""
    if layer.lora_embedding_A:
        first, second = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    else:
        first, second = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    first.normal_(std=first.shape[1] ** -0.5)
    second.normal_()
    second *= STRENGTH * layer.get_base_layer().weight.norm() / layer.get_delta_weight("default").norm()
    for magnitude in layer.lora_magnitude_vector.values():
        magnitude.weight *= 0.7 + 0.6 * torch.rand_like(magnitude.weight)


def write_adapter(folder: Path, case: Case) -> None:
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=case.targets, r=case.rank, lora_alpha=case.alpha, **case.settings
    )
    model = peft.get_peft_model(bases.load(case.base), config)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            randomize(layer)
    # A set is saved in an order that differs from run to run.
    saved_config = model.peft_config["default"]
    if isinstance(saved_config.target_modules, set):
        saved_config.target_modules = sorted(saved_config.target_modules)
    model.to(case.dtype).save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink()


def logprobs(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The log-probability of each token but the first, given those before it."""
    logits: torch.Tensor = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def write_expected(folder: Path, case: Case) -> None:
    base = bases.load(case.base)
    tokens = int(ORDINARY_SHARE * base.config.get_text_config().vocab_size)
    prompts = [torch.randint(tokens, (length,)) for length in PROMPT_LENGTHS]
    plain = [logprobs(base, ids) for ids in prompts]
    model = peft.PeftModel.from_pretrained(base, folder)
    # `peft` only warns about a tensor that it fails to find, so this checks that the file is what it loaded.
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    saved = load_file(folder / "adapter_model.safetensors")
    assert loaded.keys() == saved.keys() and all(loaded[name].equal(saved[name].float()) for name in saved)
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())
    adapted = [logprobs(model, ids) for ids in prompts]
    error = (torch.cat(adapted) - torch.cat(plain)).abs().mean().item()
    print(f"{folder.name} moves the logprobs by {error:.2f}", flush=True)
    assert error >= MIN_BASE_ERROR
    expected = {
        "made_with": {name: version(name) for name in ["peft", "transformers", "torch"]},
        "base": case.base,
        "base_mean_error": round(error, 2),
        "prompts": [
            {"ids": ids.tolist(), "logprobs": [None, *(round(score, 5) for score in scores.tolist())]}
            for ids, scores in zip(prompts, adapted, strict=True)
        ],
    }
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="FOLDER")
    names = parser.parse_args().only
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name in bases.NEW_BASES:
        bases.write_new_base(start(HERE / "bases" / name))
    for name in names:
        write_adapter(start(HERE / name), CASES[name])
        write_expected(HERE / name, CASES[name])


if __name__ == "__main__":
    main()
