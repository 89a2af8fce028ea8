//! Nemotron-H and Nemotron 3.

use super::restate::{self, Config};
use crate::gguf::Gguf;
use crate::model::families::GgufFamily;

pub(in crate::model) const NEMOTRON_H: GgufFamily = GgufFamily {
    aliases: &["nemotron_h_moe"],
    interleaves_heads: true,
    names: &[
        // A layer has one norm, whatever its kind.
        ("post_attention_layernorm", "attn_norm"),
        ("mlp.fc1_latent_proj", "ffn_latent_down"),
        ("mlp.fc2_latent_proj", "ffn_latent_up"),
    ],
    keys: &[
        // A file has one of these two, or both.
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
        ("expert_gating_func", "expert_gating_func"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
        ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("moe_latent_size", "moe_latent_size"),
    ],
    required_keys: &[
        ("ssm.conv_kernel", "conv_kernel"),
        ("ssm.group_count", "n_groups"),
        ("ssm.inner_size", "ssm.inner_size"),
        ("ssm.state_size", "ssm_state_size"),
        ("ssm.time_step_rank", "mamba_num_heads"),
    ],
    complete,
    ..GgufFamily::named("nemotron_h")
};

/// Each layer type, paired with a tensor that only that type has.
const LAYER_TYPES: [(&str, &str); 4] = [
    ("ssm_out.weight", "linear_attention"),
    ("attn_output.weight", "full_attention"),
    ("ffn_up.weight", "mlp"),
    ("ffn_gate_inp.weight", "moe"),
];

fn complete(config: &mut Config, file: &Gguf) -> Result<(), String> {
    if config["layer_norm_epsilon"].is_null() && config["rms_norm_eps"].is_null() {
        return Err("attention.layer_norm_epsilon is missing".into());
    }
    let mamba_head_dim = restate::quotient(config, "ssm.inner_size", "mamba_num_heads")?;
    config.insert("mamba_head_dim".into(), mamba_head_dim.into());
    restate::assume(config, "norm_topk_prob", false);

    let layer_type = |layer| {
        let found = LAYER_TYPES.iter().find(|(tensor, _)| restate::layer_has(file, layer, tensor));
        found.map(|&(_, kind)| kind).ok_or_else(|| format!("block {layer} has no Mamba, attention, MLP or experts"))
    };
    let layer_types = restate::layers(config).map(layer_type).collect::<Result<_, _>>()?;
    config.insert("layers_block_type".into(), layer_types);
    restate::merge_layers(config, "num_key_value_heads")?;
    restate::merge_layers(config, "intermediate_size")?;
    // The header of a model with experts gives only the experts' width, so a dense layer's width is read from its
    // tensor.
    let up_proj = restate::layers(config).find_map(|layer| file.tensors.get(&format!("blk.{layer}.ffn_up.weight")));
    if let Some(&width) = up_proj.and_then(|tensor| tensor.shape.first()) {
        config["intermediate_size"] = width.into();
    }
    Ok(())
}
