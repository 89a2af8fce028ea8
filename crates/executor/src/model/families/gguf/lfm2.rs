//! LFM2, with and without experts.

use super::restate::{self, Config};
use crate::gguf::Gguf;
use crate::model::families::GgufFamily;

pub(in crate::model) const LFM2: GgufFamily = GgufFamily {
    names: &[
        // Despite its name, this norm comes after the last layer.
        ("model.norm", "token_embd_norm"),
        ("conv.in_proj", "shortconv.in_proj"),
        ("conv.conv", "shortconv.conv"),
        ("conv.out_proj", "shortconv.out_proj"),
    ],
    required_keys: &[("shortconv.l_cache", "conv_L_cache")],
    complete,
    ..GgufFamily::named("lfm2")
};

pub(in crate::model) const LFM2_MOE: GgufFamily = GgufFamily {
    architecture: "lfm2moe",
    keys: &[
        ("expert_gating_func", "expert_gating_func"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("leading_dense_block_count", "num_dense_layers"),
    ],
    complete: complete_with_experts,
    ..LFM2
};

fn complete(config: &mut Config, file: &Gguf) -> Result<(), String> {
    // The converter has worked out the MLP's width already.
    config.insert("block_auto_adjust_ff_dim".into(), false.into());
    restate::list_layer_types(config, file, "shortconv.out_proj.weight")
}

fn complete_with_experts(config: &mut Config, file: &Gguf) -> Result<(), String> {
    restate::require_sigmoid_gating(config)?;
    restate::assume(config, "num_dense_layers", 0);
    config.insert("use_expert_bias".into(), restate::any_layer_has(config, file, "exp_probs_b.bias").into());
    complete(config, file)
}
