//! Granite 4: Mamba-2 or attention in each layer, then a shared MLP with or without experts, and four multipliers.

use std::num::{NonZeroU16, NonZeroU32};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::hybrid::{self, LayerType, LayerTypes};
use super::{Family, gguf};
use crate::model::hf_config::{HfConfig, positive, size, top_k_routing};
use crate::model::rope::Rope;
use crate::model::spec::{AttentionSpec, DenseSpec, ExpertsSpec, LayerSpec, Mamba2Spec, MixerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "granitemoehybrid", quant_methods: &[], spec, gguf: Some(gguf::granite::GRANITE) };

/// The first four renames are for a model with experts, and the next is for one without. The safetensors reader knows
/// the names of the stacked experts.
const RENAMES: [(&str, &str); 7] = [
    (".mlp.shared_experts.", ".shared_mlp."),
    (".mlp.experts.", ".block_sparse_moe.experts."),
    (".mlp.gate.", ".block_sparse_moe.router."),
    (".router.", ".router.layer."),
    (".mlp.", ".shared_mlp."),
    (".shared_mlp.gate_up_proj.", ".shared_mlp.input_linear."),
    (".shared_mlp.down_proj.", ".shared_mlp.output_linear."),
];

fn defaults() -> Value {
    json!({
        "vocab_size": 32_000,
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_bias": false,
        "embedding_multiplier": 1,
        "logits_scaling": 1,
        "residual_multiplier": 1,
        "attention_multiplier": 1,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": true,
        "mamba_proj_bias": false,
    })
}

#[derive(Deserialize)]
struct Keys {
    rms_norm_eps: f32,
    embedding_multiplier: f32,
    /// The logits are divided by it.
    logits_scaling: f32,
    residual_multiplier: f32,
    /// The attention score scale, used in place of `1 / sqrt(head_dim)`.
    attention_multiplier: f32,
    position_embedding_type: Option<String>,
    num_local_experts: u32,
    num_experts_per_tok: u32,
    shared_intermediate_size: u32,
    mamba_n_heads: NonZeroU16,
    mamba_n_groups: NonZeroU16,
    mamba_d_state: NonZeroU16,
    mamba_d_conv: NonZeroU16,
    mamba_expand: NonZeroU16,
    mamba_conv_bias: bool,
    mamba_proj_bias: bool,
    time_step_limit: Option<[f32; 2]>,
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    hybrid::rename_key(&mut json, "layers_block_type", "layer_types");
    let layer_types = LayerTypes::take(&mut json)?;
    let config = &HfConfig::new(json, defaults())?;
    // The convolution has the same activation as the MLP.
    config.refuse_unsupported_keys(json!({
        "hidden_act": ["silu", "swish"],
        "normalization_function": ["rmsnorm"],
        "position_embedding_type": ["rope", "nope"],
    }))?;
    let keys: Keys = config.keys()?;
    let layer_types = layer_types.or_else(config, |_| false)?;
    let attention = MixerSpec::Attention(attention(config, &keys)?);
    let has_mamba = layer_types.contains(&LayerType::Recurrent);
    let mamba = if has_mamba { MixerSpec::Mamba2(mamba(config, &keys)?) } else { MixerSpec::None };
    let mlp = mlp(config, &keys)?;
    let model = config.model(|index| match layer_types[index] {
        LayerType::Attention => LayerSpec::with_mixer(attention.clone(), mlp),
        LayerType::Recurrent => LayerSpec::with_mixer(mamba.clone(), mlp),
    });

    // The model multiplies each branch's output by `residual_multiplier`. Keeping the residual stream divided by that
    // factor is equivalent, since only norms read the stream, and scaling a norm's input only changes its effective
    // epsilon.
    let residual_multiplier = positive("residual_multiplier", keys.residual_multiplier)?;
    Ok(ModelSpec {
        embedding_multiplier: positive("embedding_multiplier", keys.embedding_multiplier)? / residual_multiplier,
        norm_eps: model.norm_eps / residual_multiplier.powi(2),
        logit_multiplier: 1.0 / positive("logits_scaling", keys.logits_scaling)?,
        nominal_intermediate: mlp.dense().map_or(model.nominal_intermediate, |dense| dense.intermediate),
        has_fused_gate_up: true,
        renames: RENAMES.into(),
        ..model
    })
}

fn attention(config: &HfConfig, keys: &Keys) -> Result<AttentionSpec, String> {
    let attention = config.attention();
    let head_dim = attention.heads.dim;
    let has_rope = keys.position_embedding_type.as_deref() == Some("rope");
    let mut rope = if has_rope { config.rope().clone() } else { Rope::identity(head_dim) };
    // A rope's scale multiplies both queries and keys, and devices divide scores by the square root of the head's width.
    let score_factor = positive("attention_multiplier", keys.attention_multiplier)? * (head_dim as f32).sqrt();
    rope.scale *= score_factor.sqrt();
    Ok(AttentionSpec { rope: Some(rope), ..attention })
}

fn mamba(config: &HfConfig, keys: &Keys) -> Result<Mamba2Spec, String> {
    let inner = usize::from(keys.mamba_expand.get()) * config.hidden_size();
    let heads = usize::from(keys.mamba_n_heads.get());
    if !inner.is_multiple_of(heads) {
        return Err(format!("mamba_n_heads ({heads}) must divide mamba_expand * hidden_size ({inner})"));
    }
    let sizes = [
        ("mamba_n_groups", keys.mamba_n_groups),
        ("mamba_n_heads", keys.mamba_n_heads),
        ("mamba_d_state", keys.mamba_d_state),
    ];
    Ok(Mamba2Spec {
        heads: hybrid::recurrent_heads(sizes, inner / heads)?,
        taps: hybrid::taps(("mamba_d_conv", keys.mamba_d_conv))?,
        conv_bias: keys.mamba_conv_bias,
        proj_bias: keys.mamba_proj_bias,
        time_step_limit: hybrid::time_step_limit(keys.time_step_limit)?,
        norm_eps: keys.rms_norm_eps,
    })
}

fn mlp(config: &HfConfig, keys: &Keys) -> Result<MlpSpec, String> {
    let expert = config.dense_mlp()?;
    let shared =
        NonZeroU32::new(keys.shared_intermediate_size).map(|width| DenseSpec { intermediate: size(width), ..expert });
    if keys.num_local_experts == 0 {
        return Ok(MlpSpec::Dense(shared.ok_or("shared_intermediate_size must not be 0 in a model without experts")?));
    }
    let count = keys.num_local_experts as usize;
    let top_k =
        NonZeroU32::new(keys.num_experts_per_tok).ok_or("num_experts_per_tok must not be 0 in a model with experts")?;
    let routing = top_k_routing(top_k, count, true)?;
    Ok(MlpSpec::Experts(ExpertsSpec { shared_expert: shared, ..ExpertsSpec::new(count, expert, routing) }))
}
