"""Compares the share of the ceiling that other families reach with Llama's, at real shapes and with random weights.

Every model has at least six layers that write to the cache, since the last of those computes little for a prompt.
The models take turns, and each figure is the median of the rounds. Further arguments go to `hilt bench`. The files of
all the models take about 32 GB.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import hybrid_shapes
import random_model
from random_model import Config, Tensor

# How often a round runs each workload. Prefill is short, and its first run also pays for the first touch of its memory.
WORKLOADS = {"decode": 1, "prefill": 3}
LAYERS = 6
GEMMA4: Config = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "eos_token_id": 999,
}
GEMMAS: dict[str, Config] = {
    "gemma-4-e4b": GEMMA4
    | {"num_hidden_layers": 2 * LAYERS, "num_kv_shared_layers": LAYERS, "hidden_size": 2560, "intermediate_size": 10240}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma-4-26b-a4b": GEMMA4
    | {"num_hidden_layers": LAYERS, "hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}


def gemma_layer(config: Config, index: int) -> dict[str, list[int]]:
    """The shape of each of a layer's tensors."""
    hidden, width, own_width = config["hidden_size"], config["intermediate_size"], config["hidden_size_per_layer_input"]
    is_full = index % 6 == 5
    has_values = not (is_full and config.get("attention_k_eq_v"))
    head = config["global_head_dim" if is_full else "head_dim"]
    query = head * config["num_attention_heads"]
    kv = head * config["num_key_value_heads" if has_values else "num_global_key_value_heads"]
    attention = {"q_proj": [query, hidden], "k_proj": [kv, hidden], "o_proj": [hidden, query]}
    attention |= {"q_norm": [head], "k_norm": [head]} | ({"v_proj": [kv, hidden]} if has_values else {})

    modules = {f"self_attn.{name}": shape for name, shape in attention.items()}
    modules |= {"mlp.gate_proj": [width, hidden], "mlp.up_proj": [width, hidden], "mlp.down_proj": [hidden, width]}
    norms = [f"{place}_layernorm" for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")]
    others = {"layer_scalar": [1]}
    if own_width:
        modules |= {"per_layer_input_gate": [own_width, hidden], "per_layer_projection": [hidden, own_width]}
        norms.append("post_per_layer_input_norm")
    if experts := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        modules["router.proj"] = [experts, hidden]
        norms += ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
        others |= {"experts.gate_up_proj": [experts, 2 * inner, hidden], "experts.down_proj": [experts, hidden, inner]}
        others |= {"router.scale": [hidden], "router.per_expert_scale": [experts]}
    modules |= {norm: [hidden] for norm in norms}
    tensors = {f"{name}.weight": shape for name, shape in modules.items()} | others
    return {f"layers.{index}.{name}": shape for name, shape in tensors.items()}


def gemma_shards(config: Config) -> list[list[Tensor]]:
    vocab, hidden, layers = config["vocab_size"], config["hidden_size"], config["num_hidden_layers"]
    shards = [{"embed_tokens.weight": [vocab, hidden], "norm.weight": [hidden]}]
    if width := config["hidden_size_per_layer_input"]:
        shards[0]["embed_tokens_per_layer.weight"] = [vocab, layers * width]
        shards[0]["per_layer_model_projection.weight"] = [layers * width, hidden]
        shards[0]["per_layer_projection_norm.weight"] = [width]
    shards += [gemma_layer(config, index) for index in range(layers)]
    return [[(f"model.{name}", "BF16", shape) for name, shape in shard.items()] for shard in shards]


OTHERS = {name: (config, gemma_shards(config)) for name, config in GEMMAS.items()} | hybrid_shapes.MODELS


def write_models(root: Path, names: list[str]) -> list[Path]:
    """Llama comes first. A model that is already there is kept."""
    models: dict[str, tuple[Config, list[list[Tensor]] | None]] = {
        "llama-3.1-8b": (random_model.shape("llama-3.1-8b", False, LAYERS), None),
        **{name: OTHERS[name] for name in names},
    }
    for name, (config, shards) in models.items():
        if not (root / name).exists():
            random_model.write(config, root / name, shards)
    return [root / name for name in models]


def measure(hilt: str, model: Path, workload: str, options: list[str]) -> tuple[float, float]:
    """The workload's tokens a second, and its ceiling."""
    runs = str(WORKLOADS[workload])
    command = [hilt, "bench", str(model), "--backend", "cpu", "--only", workload, "--rounds", runs, *options]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    [(speed, ceiling)] = re.findall(rf"^{workload} +([\d.]+) +([\d.]+)", table, re.MULTILINE)
    return float(speed), float(ceiling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hilt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the models here, in place of a temporary folder")
    parser.add_argument("--models", nargs="+", choices=OTHERS, default=list(OTHERS), help="compare only these")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = write_models(arguments.folder or Path(scratch), arguments.models)
        rounds = {
            workload: [
                [measure(arguments.hilt, model, workload, options) for model in models] for _ in range(arguments.rounds)
            ]
            for workload in WORKLOADS
        }

    print("| Workload | Model | Tokens a second | Ceiling | Share | Over Llama's |\n|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        shares = []
        for model, results in zip(models, zip(*rounds[workload], strict=True), strict=True):
            speed, ceiling = map(statistics.median, zip(*results, strict=True))
            shares.append(speed / ceiling)
            to_llama = shares[-1] / shares[0]
            print(f"| {workload} | {model.name} | {speed:.1f} | {ceiling:.1f} | {shares[-1]:.0%} | {to_llama:.2f} |")


if __name__ == "__main__":
    main()
