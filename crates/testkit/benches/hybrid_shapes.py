"""The configs and tensors of real hybrid and latent-attention models, with fewer layers, for `families.py`."""

from collections.abc import Callable

from random_model import Config, Tensor

Shapes = dict[str, list[int]]

QWEN3_5_4B: Config = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 8,
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "eos_token_id": 999,
}
NEMOTRON_NANO_9B: Config = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-M-M-MM*-M-",
    "num_hidden_layers": 12,
    "vocab_size": 131072,
    "hidden_size": 4480,
    "intermediate_size": 15680,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 80,
    "ssm_state_size": 128,
    "n_groups": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "eos_token_id": 999,
}
# Every layer is dense, so that what is measured is the attention, and not the experts.
GLM_FLASH_DENSE: Config = {
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 6,
    "first_k_dense_replace": 6,
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "tie_word_embeddings": True,
    "eos_token_id": 999,
}


def weights(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}.weight": shape for name, shape in shapes.items()}


def norms_and_mlp(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    mlp = weights("mlp", {"gate_proj": [width, hidden], "up_proj": [width, hidden], "down_proj": [hidden, width]})
    return mlp | {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}


def attention(config: Config, query_projections: int) -> Shapes:
    hidden = config["hidden_size"]
    query = config["num_attention_heads"] * config["head_dim"]
    kv = config["num_key_value_heads"] * config["head_dim"]
    q_proj = [query_projections * query, hidden]
    return {"q_proj": q_proj, "k_proj": [kv, hidden], "v_proj": [kv, hidden], "o_proj": [hidden, query]}


def qwen_layer(config: Config, index: int) -> Shapes:
    if index % 4 == 3:
        head_norms = {"q_norm": [config["head_dim"]], "k_norm": [config["head_dim"]]}
        return norms_and_mlp(config) | weights("self_attn", attention(config, 2) | head_norms)
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    modules = {"in_proj_qkv": [channels, hidden], "in_proj_z": [values, hidden], "out_proj": [hidden, values]}
    modules |= {"in_proj_a": [heads, hidden], "in_proj_b": [heads, hidden]}
    modules |= {"conv1d": [channels, 1, 4], "norm": [config["linear_value_head_dim"]]}
    decays = {"linear_attn.A_log": [heads], "linear_attn.dt_bias": [heads]}
    return norms_and_mlp(config) | weights("linear_attn", modules) | decays


def nemotron_layer(config: Config, index: int) -> Shapes:
    hidden = config["hidden_size"]
    kind = config["hybrid_override_pattern"][index]
    norm = {"norm.weight": [hidden]}
    if kind == "*":
        return norm | weights("mixer", attention(config, 1))
    if kind == "-":
        width = config["intermediate_size"]
        return norm | weights("mixer", {"up_proj": [width, hidden], "down_proj": [hidden, width]})
    heads = config["mamba_num_heads"]
    inner = heads * config["mamba_head_dim"]
    channels = inner + 2 * config["n_groups"] * config["ssm_state_size"]
    modules = {"in_proj": [inner + channels + heads, hidden], "out_proj": [hidden, inner]}
    modules |= {"conv1d": [channels, 1, 4], "norm": [inner]}
    vectors = {f"mixer.{name}": [heads] for name in ("A_log", "D", "dt_bias")} | {"mixer.conv1d.bias": [channels]}
    return norm | weights("mixer", modules) | vectors


def glm_layer(config: Config, _index: int) -> Shapes:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    query_latent = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    modules = {"q_a_proj": [query_latent, hidden], "q_b_proj": [heads * (nope + rope), query_latent]}
    modules |= {"kv_a_proj_with_mqa": [latent + rope, hidden], "kv_b_proj": [heads * (nope + value), latent]}
    modules |= {"q_a_layernorm": [query_latent], "kv_a_layernorm": [latent], "o_proj": [hidden, heads * value]}
    return norms_and_mlp(config) | weights("self_attn", modules)


def shards(config: Config, layer: Callable[[Config, int], Shapes]) -> list[list[Tensor]]:
    hidden = config["hidden_size"]
    all_shapes = [{"embed_tokens.weight": [config["vocab_size"], hidden], "norm.weight": [hidden]}]
    for index in range(config["num_hidden_layers"]):
        all_shapes.append({f"layers.{index}.{name}": shape for name, shape in layer(config, index).items()})
    return [[(f"model.{name}", "BF16", shape) for name, shape in shapes.items()] for shapes in all_shapes]


MODELS: dict[str, tuple[Config, list[list[Tensor]]]] = {
    "qwen3.5-4b": (QWEN3_5_4B, shards(QWEN3_5_4B, qwen_layer)),
    "nemotron-nano-9b": (NEMOTRON_NANO_9B, shards(NEMOTRON_NANO_9B, nemotron_layer)),
    "glm-4.7-flash-dense": (GLM_FLASH_DENSE, shards(GLM_FLASH_DENSE, glm_layer)),
}
