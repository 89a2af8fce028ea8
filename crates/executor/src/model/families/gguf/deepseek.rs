//! DeepSeek-V3, Kimi K2 and GLM-4.7-Flash. They share their architecture with DeepSeek-V2, whose routing is refused.

use super::restate::{self, Config};
use crate::gguf::Gguf;
use crate::model::families::GgufFamily;
use crate::model::families::sigmoid_experts::SIGMOID_GATING;

pub(in crate::model) const DEEPSEEK2: GgufFamily = GgufFamily {
    keys: &[
        ("attention.key_length_mla", "attention.key_length_mla"),
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.value_length", "attention.value_length"),
        ("attention.value_length_mla", "v_head_dim"),
        ("expert_gating_func", "expert_gating_func"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("leading_dense_block_count", "first_k_dense_replace"),
        ("rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_log_multiplier"),
    ],
    required_keys: &[
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("expert_shared_count", "n_shared_experts"),
        ("rope.dimension_count", "qk_rope_head_dim"),
    ],
    complete,
    ..GgufFamily::named("deepseek2")
};

fn complete(config: &mut Config, file: &Gguf) -> Result<(), String> {
    restate_heads(config)?;
    restate_yarn(config)?;
    restate_routing(config, file)
}

/// The keys that end in `_mla` have the widths of a head. Older files lack them, and have those widths in the usual keys.
fn restate_heads(config: &mut Config) -> Result<(), String> {
    for (key, in_older_files) in [("attention.key_length_mla", "head_dim"), ("v_head_dim", "attention.value_length")] {
        restate::assume(config, key, config[in_older_files].clone());
    }
    let key_dim = restate::size(config, "attention.key_length_mla")?;
    let rope_dim = restate::size(config, "qk_rope_head_dim")?;
    config.insert("qk_nope_head_dim".into(), key_dim.saturating_sub(rope_dim).into());
    Ok(())
}

/// The converter writes a tenth of `mscale_all_dim`. It does not write `mscale`, which llama.cpp takes to be the same.
fn restate_yarn(config: &mut Config) -> Result<(), String> {
    const KEY: &str = "rope.scaling.yarn_log_multiplier";
    if !config[KEY].is_null() {
        let multiplier = config[KEY].as_f64().ok_or_else(|| format!("{KEY} must be a finite number"))?;
        for parameter in ["mscale", "mscale_all_dim"] {
            config["rope_parameters"][parameter] = (10.0 * multiplier).into();
        }
    }
    Ok(())
}

fn restate_routing(config: &mut Config, file: &Gguf) -> Result<(), String> {
    // GLM's files do not name their gating. They have a bias for choosing experts, which DeepSeek-V2's softmax lacks.
    if restate::any_layer_has(config, file, "exp_probs_b.bias") {
        restate::assume(config, "expert_gating_func", SIGMOID_GATING);
    }
    if restate::any_layer_has(config, file, "ffn_gate_inp.weight") {
        restate::require_sigmoid_gating(config)?;
    }
    // Older files do not state the groups. Of the models in such files, only DeepSeek-V3 and R1 have any.
    let is_deepseek_v3 = config["num_hidden_layers"] == 61 && config["num_local_experts"] == 256;
    let [groups, top_groups] = if is_deepseek_v3 && config["n_group"].is_null() { [8, 4] } else { [1, 1] };
    restate::assume(config, "n_group", groups);
    restate::assume(config, "topk_group", top_groups);
    restate::assume(config, "first_k_dense_replace", 0);
    restate::assume(config, "norm_topk_prob", false);
    restate::assume(config, "routed_scaling_factor", 1);
    Ok(())
}
