"""The config and the processor of each checkpoint. The configs use the keys that published ones use."""

from dataclasses import dataclass
from typing import Any

import processors
from conversations import Json

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
TEXT: Json = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "rms_norm_eps": 1e-6}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 2048}
TOWER: Json = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
# Published processors treat the three channels alike, which would hide a mistake in their order.
UNEVEN_CHANNELS: Json = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.4, 0.5, 0.6]}


@dataclass
class Family:
    architecture: str
    config: Json
    processor: Any
    stop_tokens: list[str]


def token_ids(processor: Any, **tokens: str) -> Json:
    return {key: processor.tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}


def text_config(processor: Any, model_type: str) -> Json:
    ids = {key: getattr(processor.tokenizer, key) for key in ["bos_token_id", "eos_token_id", "pad_token_id"]}
    # Published vocabularies have rows to spare, and these do too.
    return TEXT | ids | {"model_type": model_type, "vocab_size": len(processor.tokenizer) // 8 * 8 + 8}


def tiled(prefix: str, processor: Any, tower: Json, scale_factor: int) -> Family:
    text = text_config(processor, "llama") | {"hidden_act": "silu", "rope_theta": 1e5}
    config = {"model_type": prefix.lower(), "scale_factor": scale_factor, "tie_word_embeddings": False}
    config |= {"text_config": text, "vision_config": TOWER | tower, "vocab_size": text["vocab_size"]}
    config |= token_ids(processor, image_token_id="<image>", pad_token_id="<|im_end|>")
    return Family(f"{prefix}ForConditionalGeneration", config, processor, ["<end_of_utterance>"])


def idefics3() -> Family:
    processor = processors.idefics3(4, size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    tower = {"model_type": "idefics3", "hidden_size": 32, "intermediate_size": 48, "image_size": 32, "patch_size": 4}
    return tiled("Idefics3", processor, tower, scale_factor=4)


def smolvlm() -> Family:
    processor = processors.smolvlm(9, size={"longest_edge": 72}, max_image_size={"longest_edge": 36}, **UNEVEN_CHANNELS)
    tower = {"model_type": "smolvlm_vision", "image_size": 36, "patch_size": 4, "hidden_size": 16}
    return tiled("SmolVLM", processor, tower, scale_factor=3)


def qwen(prefix: str, model_type: str, text: Json, tower: Json, tied: bool, **settings: Any) -> Family:
    # The landscape picture has more pixels than the most, and the portrait one is only rounded.
    processor = processors.qwen(patch_size=4, size={"shortest_edge": 256, "longest_edge": 3840}, **settings)
    text = text_config(processor, f"{model_type}_text") | {"hidden_act": "silu", "tie_word_embeddings": tied} | text
    vision = {"model_type": model_type, "depth": 2, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2}
    vision |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 49}
    vision |= {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "out_hidden_size": text["hidden_size"]}
    config: Json = {"model_type": model_type, "text_config": text, "vision_config": vision | tower}
    config |= token_ids(processor, image_token_id="<|image_pad|>", video_token_id="<|video_pad|>")
    config |= token_ids(processor, vision_start_token_id="<|vision_start|>", vision_end_token_id="<|vision_end|>")
    config |= {"tie_word_embeddings": tied}
    return Family(f"{prefix}ForConditionalGeneration", config, processor, ["<|im_end|>", "<|endoftext|>"])


def mrope(*sections: int) -> Json:
    return {"rope_type": "default", "mrope_interleaved": True, "mrope_section": list(sections)}


def qwen3_vl() -> Family:
    # With a small theta, even the slowest frequencies turn within one image.
    text = {"num_hidden_layers": 3, "rope_theta": 100.0, "rope_scaling": mrope(7, 5, 4)}
    tower = {"intermediate_size": 16, "deepstack_visual_indexes": [0, 1]}
    return qwen("Qwen3VL", "qwen3_vl", text, tower, tied=True)


def qwen3_vl_moe() -> Family:
    text: Json = {"num_hidden_layers": 2, "rope_theta": 200.0, "rope_scaling": mrope(8, 3, 5), "norm_topk_prob": True}
    text |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "deepstack_visual_indexes": [1]}
    return qwen("Qwen3VLMoe", "qwen3_vl_moe", text, tower, tied=False, **UNEVEN_CHANNELS)


def qwen3_5() -> Family:
    rope = mrope(3, 3, 2) | {"rope_theta": 100.0, "partial_rotary_factor": 0.25}
    text: Json = {"layer_types": [LINEAR, FULL], "head_dim": 64, "rope_parameters": rope, "attn_output_gate": True}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    tower = {"hidden_size": 32, "intermediate_size": 48, "deepstack_visual_indexes": []}
    return qwen("Qwen3_5", "qwen3_5", text, tower, tied=True)


def gemma3() -> Family:
    processor = processors.gemma3(25, side=140)
    text = text_config(processor, "gemma3_text") | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
    text |= {"sliding_window": 16, "query_pre_attn_scalar": 36, "hidden_activation": "gelu_pytorch_tanh"}
    text |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    tower = {"model_type": "siglip_vision_model", "image_size": 140, "patch_size": 14, "vision_use_head": False}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": TOWER | tower, "mm_tokens_per_image": 25}
    config |= token_ids(processor, boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>")
    config |= token_ids(processor, image_token_index="<image_soft_token>")
    return Family("Gemma3ForConditionalGeneration", config, processor, ["<eos>", "<end_of_turn>"])


def any_gemma4(prefix: str, model_type: str, text: Json, vision: Json) -> Family:
    # The processor allows no fewer than 70 tokens.
    processor = processors.gemma4(prefix, max_soft_tokens=70, patch_size=4)
    ropes: Json = {SLIDING: {"rope_type": "default", "rope_theta": 1e4}}
    ropes[FULL] = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    whole = text_config(processor, f"{model_type}_text") | {"rope_parameters": ropes, "tie_word_embeddings": True}
    whole |= {"sliding_window": 16, "global_head_dim": 64, "final_logit_softcapping": 30.0, "num_kv_shared_layers": 0}
    whole |= {"hidden_activation": "gelu_pytorch_tanh"} | text
    if "hidden_size_per_layer_input" in whole:
        whole["vocab_size_per_layer_input"] = whole["vocab_size"]
    vision = {"model_type": f"{model_type}_vision", "patch_size": 4, "pooling_kernel_size": 3} | vision
    config: Json = {"model_type": model_type, "text_config": whole, "vision_config": vision | {"rms_norm_eps": 1e-6}}
    config |= {"audio_config": None, "tie_word_embeddings": True}
    config |= token_ids(processor, boi_token_id="<|image>", eoi_token_id="<image|>", image_token_id="<|image|>")
    config |= token_ids(processor, boa_token_id="<|audio>", eoa_token_index="<audio|>", audio_token_id="<|audio|>")
    config |= token_ids(processor, video_token_id="<|video|>")
    return Family(f"{prefix}ForConditionalGeneration", config, processor, ["<eos>", "<turn|>"])


# A full layer comes before the last, so that its mask over an image reaches the text after that image.
GEMMA4_LARGE: Json = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "attention_k_eq_v": True}
GEMMA4_LARGE |= {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GEMMA4_TOWER: Json = TOWER | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 64}
GEMMA4_TOWER |= {"hidden_activation": "gelu_pytorch_tanh", "default_output_length": 70}
GEMMA4_TOWER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}


def gemma4() -> Family:
    text = GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return any_gemma4("Gemma4", "gemma4", text, GEMMA4_TOWER | {"standardize": True, "use_clipped_linears": False})


def gemma4_edge() -> Family:
    text: Json = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    text |= {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 16}
    text |= {"attention_k_eq_v": False, "use_bidirectional_attention": None, "enable_moe_block": False}
    tower = GEMMA4_TOWER | {"hidden_size": 32, "head_dim": 16, "intermediate_size": 48}
    return any_gemma4("Gemma4", "gemma4", text, tower | {"standardize": False, "use_clipped_linears": True})


def gemma4_unified() -> Family:
    vision = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    return any_gemma4("Gemma4Unified", "gemma4_unified", GEMMA4_LARGE, vision)


FAMILIES = {
    make.__name__: make
    for make in [idefics3, smolvlm, qwen3_vl, qwen3_vl_moe, qwen3_5, gemma3, gemma4, gemma4_edge, gemma4_unified]
}
