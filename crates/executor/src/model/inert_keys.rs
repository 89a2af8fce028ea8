//! Refuses config keys that would change the arithmetic in a way that a family does not follow.
//!
//! Fine-tunes and new members of a family keep its `model_type` and add keys, which their own code reads. Ignoring one would
//! give fluent text that is wrong. Configs also have many keys that are only about training, so what is listed here is the
//! keys that are known to matter.

use serde_json::{Map, Value, json};

/// The keys by which some family departs from Llama, each with the values at which it does not.
pub(super) fn departures_from_llama() -> Value {
    json!({
        "alibi": [false],
        "attention_bias": [false],
        "attention_chunk_size": [],
        "attention_multiplier": [],
        "attn_logit_softcapping": [],
        "clip_qkv": [],
        "embedding_multiplier": [1],
        "final_logit_softcapping": [],
        "kv_lora_rank": [],
        "lm_head_bias": [false],
        "logit_scale": [1],
        "logits_scaling": [1],
        "mlp_bias": [false],
        "n_group": [1],
        "n_shared_experts": [0],
        "no_rope_layers": [],
        "num_kv_shared_layers": [0],
        "query_pre_attn_scalar": [],
        "residual_multiplier": [1],
        "rope_interleave": [false],
        "rope_interleaved": [false],
        "rotary_dim": [],
        "routed_scaling_factor": [1],
        "scoring_func": ["softmax"],
        "shared_expert_intermediate_size": [0],
        "shared_intermediate_size": [0],
        "sliding_window": [],
        "swiglu_limit": [],
        "use_bidirectional_attention": [false],
        "use_parallel_residual": [false],
        "use_qk_norm": [false],
    })
}

/// Refuses a `config` in which `key` has a value that is not in the list `supported`. Null always is.
pub(super) fn check(config: &Map<String, Value>, key: &str, supported: &Value) -> Result<(), String> {
    let supported = supported.as_array().expect("the supported values are written as a list");
    let Some(value) = config.get(key).filter(|value| !value.is_null()) else { return Ok(()) };
    // Python takes 1 and 1.0 for the same value.
    let is_equal = |other: &Value| other == value || (other.is_number() && other.as_f64() == value.as_f64());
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
