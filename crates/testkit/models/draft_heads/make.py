"""Writes the tiny models and draft heads in this folder, and what `reference.py` guesses with each."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from reference import Head, Json, Tensors, draft, eagle3_head, load_model, mtp_head, within
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
HIDDEN = 32
VOCAB = 96
DRAFT_VOCAB = 48
DRAFT_LEN = 4
PROMPT_LEN = 70
OUTPUT_LEN = 36
BIAS = 50

SHAPE: Json = {"hidden_size": HIDDEN, "vocab_size": VOCAB, "intermediate_size": 32, "rms_norm_eps": 1e-5}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512, "num_hidden_layers": 2}
LLAMA: Json = SHAPE | {"model_type": "llama", "head_dim": 16, "rope_theta": 10000.0}
QWEN: Json = SHAPE | {"head_dim": 16, "layer_types": ["full_attention", "linear_attention"]}
QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS: Json = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
SIGMOID: Json = SHAPE | EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SIGMOID |= {"num_nextn_predict_layers": 1}
LATENT: Json = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
MTP_MODELS: dict[str, Json] = {
    "qwen3_5_text": QWEN | {"tie_word_embeddings": True},
    "qwen3_next": QWEN | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "glm4_moe": SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": SIGMOID | LATENT | {"num_key_value_heads": 2},
}


def random_tensor(*shape: int) -> torch.Tensor:
    """A matrix that keeps activations near 1, or a vector that suits a norm whether or not that adds 1."""
    return torch.randn(shape) * 1.5 / shape[-1] ** 0.5 if len(shape) > 1 else 0.3 + torch.rand(shape)


def random_like(tensors: Tensors, module: str) -> Tensors:
    return {f"{module}{name}": random_tensor(*tensor.shape) for name, tensor in sorted(tensors.items())}


def random_weights(shapes: dict[str, tuple[int, ...]], module: str = "") -> Tensors:
    return {f"{module}{name}.weight": random_tensor(*shape) for name, shape in shapes.items()}


def random_model(config: Json) -> Tensors:
    """Random weights under the names that `transformers` saves such a model with."""
    auto_model: Any = transformers.AutoModelForCausalLM
    model = auto_model.from_config(transformers.AutoConfig.for_model(**config))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        stored = load_file(Path(folder) / "model.safetensors")
    return random_like({name.replace(".language_model.", "."): value for name, value in stored.items()}, "")


def random_mtp_head(model_type: str, model: Tensors) -> Tensors:
    if model_type.startswith("qwen"):
        norms = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], (HIDDEN,))
        head = random_weights({"fc": (HIDDEN, 2 * HIDDEN), **norms}, "mtp.")
        return head | random_like(within(model, "model.layers.0"), "mtp.layers.0.")
    norms = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (HIDDEN,))
    head = random_weights({"eh_proj": (HIDDEN, 2 * HIDDEN), **norms}, "model.layers.2.")
    if model_type == "deepseek_v3":
        head["model.layers.2.embed_tokens.weight"] = model["model.embed_tokens.weight"].clone()
        head["model.layers.2.shared_head.head.weight"] = model["lm_head.weight"].clone()
    return head | random_like(within(model, "model.layers.1"), "model.layers.2.")


def random_eagle3_head(layer: str, kv_width: int, extra: dict[str, tuple[int, ...]]) -> Tensors:
    shapes: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (HIDDEN, 2 * HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
    }
    shapes |= {f"self_attn.{part}_proj": (kv_width, 2 * HIDDEN) for part in "kv"}
    shapes |= {f"mlp.{part}_proj": (HIDDEN, HIDDEN) for part in ["gate", "up", "down"]}
    shapes |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (HIDDEN,))
    head = random_weights(shapes, f"{layer}.") | random_weights({"fc": (HIDDEN, 3 * HIDDEN), "norm": (HIDDEN,)} | extra)
    if "lm_head" in extra:
        # The head has the even tokens.
        head |= {"d2t": torch.arange(DRAFT_VOCAB), "t2d": torch.arange(VOCAB) % 2 == 0}
    return head


def save(name: str, config: Json, tensors: Tensors) -> Path:
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    stored = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return folder


def make_case(model: Any, head: Head, prompt: list[int], favoured: list[int]) -> Json:
    """A greedy reply in which only the favoured tokens appear, if there are any, and the draft after each token."""
    bias = torch.zeros(VOCAB)
    bias[favoured] = BIAS
    tokens = list(prompt)
    drafts = []
    for _ in range(OUTPUT_LEN):
        tokens.append(int((model(torch.tensor([tokens]), use_cache=False).logits[0, -1] + bias).argmax()))
        drafts.append(draft(model, head, tokens, bias, DRAFT_LEN))
    logit_bias = [[token, BIAS] for token in favoured]
    return {"prompt": prompt, "logit_bias": logit_bias, "output": tokens[PROMPT_LEN:], "drafts": drafts}


def is_right_about_half_the_time(case: Json) -> bool:
    right = sum(guesses[0][0] == token for guesses, token in zip(case["drafts"], case["output"][1:], strict=False))
    return OUTPUT_LEN // 4 <= int(right) <= 3 * OUTPUT_LEN // 4


def write_expected(folder: Path, model: Any, head: Head) -> None:
    prompt = torch.randint(VOCAB, (PROMPT_LEN,)).tolist()
    # Among only three tokens, even a random head can be right often.
    narrow_cases = (make_case(model, head, prompt, [first, 40, 70]) for first in range(10, 40, 2))
    cases = [make_case(model, head, prompt, []), next(filter(is_right_about_half_the_time, narrow_cases))]
    expected = {"made_with": {"torch": torch.__version__, "transformers": transformers.__version__}, "cases": cases}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def make_mtp_models() -> None:
    for model_type, config in MTP_MODELS.items():
        config = config | {"model_type": model_type}
        tensors = random_model(config)
        folder = save(model_type, config, tensors | random_mtp_head(model_type, tensors))
        model = load_model(folder)
        write_expected(folder, model, mtp_head(folder, model))


def make_eagle3_heads() -> None:
    config = LLAMA | {"num_hidden_layers": 8, "intermediate_size": 16}
    model = load_model(save("llama", config, random_model(config)))
    layer = LLAMA | {"num_hidden_layers": 1, "rope_theta": 500.0}
    lm_head: dict[str, tuple[int, ...]] = {"lm_head": (DRAFT_VOCAB, HIDDEN)}

    # SpecForge's layout, which reads the default layers.
    config = layer | {"draft_vocab_size": DRAFT_VOCAB}
    folder = save("eagle3_specforge", config, random_eagle3_head("midlayer", 16, lm_head))
    write_expected(folder, model, eagle3_head(folder, model, [2, 4, 5]))

    # NVIDIA's, with the model's output head, more KV heads than the model has, and a norm before `fc`.
    config = layer | {"num_key_value_heads": 2, "norm_before_fc": True}
    config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6], "use_aux_hidden_state": True}}
    folder = save("eagle3_nvidia", config, random_eagle3_head("midlayer", 32, {"input_norm": (3 * HIDDEN,)}))
    write_expected(folder, model, eagle3_head(folder, model, [1, 4, 7]))

    # That of `speculators`, with embeddings of its own and the other norms.
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": DRAFT_VOCAB}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 3, 6]}
    config |= {"norm_before_residual": True, "fc_norm": True, "norm_output": True}
    extra = lm_head | {"embed_tokens": (VOCAB, HIDDEN)} | {f"fc_norm.{index}": (HIDDEN,) for index in range(3)}
    folder = save("eagle3_speculators", config, random_eagle3_head("layers.0", 16, extra))
    write_expected(folder, model, eagle3_head(folder, model, [0, 3, 6]))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.no_grad():
        make_mtp_models()
        make_eagle3_heads()
