//! What is particular to Gemma 4's GGUF files.

use serde_json::{Map, Value, json};

use crate::gguf::Gguf;
use crate::model::families::GgufFamily;

pub(super) const GGUF: GgufFamily = GgufFamily {
    names: &[
        ("model.embed_tokens_per_layer", "per_layer_token_embd"),
        ("model.per_layer_model_projection", "per_layer_model_proj"),
        ("model.per_layer_projection_norm", "per_layer_proj_norm"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "ffn_norm"),
        ("post_feedforward_layernorm", "post_ffw_norm"),
        ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
        ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
        ("mlp.gate.scale", "ffn_gate_inp.scale"),
        ("mlp.gate.per_expert_scale", "ffn_down_exps.scale"),
        ("per_layer_input_gate", "inp_gate"),
        ("per_layer_projection", "proj"),
        ("post_per_layer_input_norm", "post_norm"),
        ("layer_scalar", "layer_output_scale.weight"),
    ],
    keys: &[
        ("attention.key_length", "global_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "top_k_experts"),
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
    ],
    // Proportional rope is stored as divisors, which are enormous for the pairs that do not turn.
    divides_windowed_ropes: false,
    complete,
    ..GgufFamily::named("gemma4")
};

fn complete(config: &mut Map<String, Value>, file: &Gguf) -> Result<(), String> {
    let sliding_rope = json!({"rope_theta": config["rope_local_base_freq"]});
    config["rope_parameters"] = json!({"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope});

    let layer_types = config.get("layer_types").and_then(Value::as_array);
    let layer_types = layer_types.ok_or("gemma4.attention.sliding_window_pattern must have an entry for each layer")?;
    let first_of = |kind: &str| layer_types.iter().position(|layer_type| layer_type == kind).unwrap_or(0);
    let first_sliding = first_of("sliding_attention");
    let first_full = first_of("full_attention");

    // These two keys have an entry for each layer, if the layers differ.
    let of_layer = |key: &str, layer: usize| config[key].get(layer).unwrap_or(&config[key]).clone();
    let intermediate = of_layer("intermediate_size", 0);
    let is_double_wide = of_layer("intermediate_size", layer_types.len().saturating_sub(1)) != intermediate;
    let has = |tensor: &str| file.tensors.contains_key(tensor);
    let per_layer_table = file.tensors.get("per_layer_token_embd.weight");
    let restated = [
        ("intermediate_size", intermediate),
        ("use_double_wide_mlp", json!(is_double_wide)),
        ("num_key_value_heads", of_layer("num_key_value_heads", first_sliding)),
        ("num_global_key_value_heads", of_layer("num_key_value_heads", first_full)),
        ("attention_k_eq_v", json!(!has(&format!("blk.{first_full}.attn_v.weight")))),
        ("enable_moe_block", json!(has("blk.0.ffn_gate_inp.weight"))),
        ("vocab_size_per_layer_input", json!(per_layer_table.and_then(|table| table.shape.first()))),
    ];
    config.extend(restated.map(|(key, value)| (key.to_owned(), value)));
    Ok(())
}
