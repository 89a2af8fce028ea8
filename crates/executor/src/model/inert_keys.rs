//! Refuses config keys that would change the arithmetic in a way that a family does not implement.
//!
//! Fine-tunes and new members of a family keep its `model_type` and add keys, which their own code reads. Ignoring one would
//! give fluent text that is wrong. Configs also have many keys that are only about training, so what is listed here is the
//! keys that are known to matter.

use serde_json::{Map, Value, json};

const ONLY_NULL: [&str; 13] = [
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "global_head_dim",
    "kv_lora_rank",
    "no_rope_layers",
    "query_pre_attn_scalar",
    "rotary_dim",
    "sliding_window",
    "swiglu_alpha",
    "swiglu_limit",
];
const OFF_IF_FALSE: [&str; 15] = [
    "alibi",
    "attention_bias",
    "attention_k_eq_v",
    "attention_output_gate",
    "attn_output_gate",
    "enable_moe_block",
    "lm_head_bias",
    "mlp_bias",
    "rope_interleave",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_double_wide_mlp",
    "use_gemma_norm",
    "use_parallel_residual",
    "use_qk_norm",
];
const OFF_IF_ZERO: [&str; 6] = [
    "first_k_dense_replace",
    "hidden_size_per_layer_input",
    "n_shared_experts",
    "num_kv_shared_layers",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
];
const OFF_IF_ONE: [&str; 6] = [
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "n_group",
    "residual_multiplier",
    "routed_scaling_factor",
];

/// The keys in which some family differs from Llama, each with the values that mean Llama's behaviour.
pub(super) fn departures_from_llama() -> Map<String, Value> {
    let harmless_values: [(&[&str], Value); 6] = [
        (&ONLY_NULL, json!([])),
        (&OFF_IF_FALSE, json!([false])),
        (&OFF_IF_ZERO, json!([0])),
        (&OFF_IF_ONE, json!([1])),
        (&["norm_topk_prob"], json!([true])),
        (&["scoring_func"], json!(["softmax"])),
    ];
    let mut departures = Map::new();
    for (keys, values) in harmless_values {
        departures.extend(keys.iter().map(|&key| (key.into(), values.clone())));
    }
    departures
}

/// Refuses a `config` in which `key` has a value that is not in the list `supported`. Null is always allowed.
pub(super) fn check(config: &Map<String, Value>, key: &str, supported: &Value) -> Result<(), String> {
    let supported = supported.as_array().expect("the supported values are written as a list");
    let Some(value) = config.get(key).filter(|value| !value.is_null()) else { return Ok(()) };
    // Python treats 1 and 1.0 as equal, and every family accepts activation names in upper or lower case.
    let is_equal = |other: &Value| match (other, value) {
        (Value::Number(other), Value::Number(value)) => other.as_f64() == value.as_f64(),
        (Value::String(other), Value::String(value)) if key.ends_with("_act") => other.eq_ignore_ascii_case(value),
        _ => other == value,
    };
    if supported.iter().any(is_equal) {
        return Ok(());
    }
    let supported: Vec<String> = supported.iter().chain([&Value::Null]).map(Value::to_string).collect();
    let value = value.to_string();
    Err(format!(
        "{key} is {value:.80}, which is not supported for this model_type; supported: {}",
        supported.join(", ")
    ))
}
