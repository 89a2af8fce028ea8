//! Granite 4. A model without Mamba is converted to Granite 3's architectures, so the files of Granite 3 load too.

use super::restate::{self, Config};
use crate::gguf::Gguf;
use crate::model::families::GgufFamily;

pub(in crate::model) const GRANITE: GgufFamily = GgufFamily {
    aliases: &["granite", "granitemoe"],
    interleaves_heads: true,
    keys: &[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("expert_shared_feed_forward_length", "shared_intermediate_size"),
        ("logit_scale", "logits_scaling"),
        ("residual_scale", "residual_multiplier"),
        ("rope.scaling.finetuned", "rope.scaling.finetuned"),
        ("ssm.conv_kernel", "mamba_d_conv"),
        ("ssm.group_count", "mamba_n_groups"),
        ("ssm.inner_size", "ssm.inner_size"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.time_step_rank", "mamba_n_heads"),
    ],
    complete,
    ..GgufFamily::named("granitehybrid")
};

fn complete(config: &mut Config, file: &Gguf) -> Result<(), String> {
    if restate::any_layer_has(config, file, "ssm_out.weight") {
        let expand = restate::quotient(config, "ssm.inner_size", "hidden_size")?;
        config.insert("mamba_expand".into(), expand.into());
    }
    // The converter uses this key to say whether there is a rope.
    let positions = if config["rope.scaling.finetuned"] == false { "nope" } else { "rope" };
    config.insert("position_embedding_type".into(), positions.into());
    let usual_score_scale = 1.0 / (restate::head_dim(config)? as f64).sqrt();
    restate::assume(config, "attention_multiplier", usual_score_scale);

    // Granite 3 has no shared MLP beside its experts. Without experts, its one MLP takes that place.
    restate::assume(config, "num_local_experts", 0);
    let shared_width = if config["num_local_experts"] == 0 { config["intermediate_size"].clone() } else { 0.into() };
    restate::assume(config, "shared_intermediate_size", shared_width);
    restate::list_layer_types(config, file, "ssm_out.weight")
}
