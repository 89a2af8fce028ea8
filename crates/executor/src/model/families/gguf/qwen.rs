//! Qwen3.5 and Qwen3-Next.

use super::restate::{self, Config};
use crate::gguf::Gguf;
use crate::model::families::GgufFamily;

pub(in crate::model) const QWEN35: GgufFamily = GgufFamily {
    tiles_value_heads: true,
    names: &[
        ("linear_attn.in_proj_qkv", "attn_qkv"),
        ("linear_attn.in_proj_z", "attn_gate"),
        ("linear_attn.in_proj_qkv_then_z", "attn_qkv_gate"),
        ("linear_attn.in_proj_qkvz", "ssm_in"),
        ("linear_attn.in_proj_b", "ssm_beta"),
        ("linear_attn.in_proj_a", "ssm_alpha"),
        ("linear_attn.in_proj_b_then_a", "ssm_beta_alpha"),
        ("linear_attn.in_proj_ba", "ssm_ba"),
        ("linear_attn.conv1d", "ssm_conv1d"),
        ("linear_attn.dt_bias", "ssm_dt.bias"),
        ("linear_attn.A", "ssm_a"),
        ("linear_attn.norm", "ssm_norm"),
        ("linear_attn.out_proj", "ssm_out"),
        ("post_attention_layernorm", "post_attention_norm"),
        ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ],
    required_keys: &[
        ("rope.dimension_count", "rope.dimension_count"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.inner_size", "ssm.inner_size"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ],
    complete,
    ..GgufFamily::named("qwen35")
};

pub(in crate::model) const QWEN35_MOE: GgufFamily = GgufFamily {
    architecture: "qwen35moe",
    keys: &[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")],
    ..QWEN35
};

pub(in crate::model) const QWEN3_NEXT: GgufFamily =
    GgufFamily { architecture: "qwen3next", tiles_value_heads: false, ..QWEN35_MOE };

fn complete(config: &mut Config, file: &Gguf) -> Result<(), String> {
    let value_dim = restate::quotient(config, "ssm.inner_size", "linear_num_value_heads")?;
    config.insert("linear_value_head_dim".into(), value_dim.into());
    let rotary_share = restate::size(config, "rope.dimension_count")? as f64 / restate::head_dim(config)? as f64;
    config.insert("partial_rotary_factor".into(), rotary_share.into());
    restate::list_layer_types(config, file, "ssm_out.weight")
}
