//! Nemotron-H and Nemotron 3. Each layer is one thing alone: Mamba-2, attention with no rope, an MLP, or experts.

use std::num::{NonZeroU16, NonZeroU32};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, gguf, hybrid, sigmoid_experts};
use crate::files::json;
use crate::model::hf_config::{HfConfig, object, size};
use crate::model::spec::{
    AttentionSpec, DenseSpec, ExpertsSpec, LatentExpertsSpec, LayerSpec, Mamba2Spec, MixerSpec, MlpActivation, MlpSpec,
    ModelSpec,
};

pub(super) const FAMILY: Family =
    Family { model_type: "nemotron_h", quant_methods: &[], spec, gguf: Some(gguf::nemotron::NEMOTRON_H) };

const RENAMES: [(&str, &str); 8] = [
    (".embed_tokens.", ".embeddings."),
    ("model.norm.", "model.norm_f."),
    (".input_layernorm.", ".norm."),
    (".post_attention_layernorm.", ".norm."),
    (".self_attn.", ".mixer."),
    (".mamba.", ".mixer."),
    (".mlp.", ".mixer."),
    ("model.", "backbone."),
];

/// Keys that have another name, or had one, each with the name that is read here.
const OTHER_NAMES: [(&str, &str); 6] = [
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_dt_limit", "time_step_limit"),
    ("mamba_conv_bias", "use_conv_bias"),
    ("layer_types", "layers_block_type"),
];

fn defaults() -> Value {
    json!({
        "vocab_size": 131_072,
        "intermediate_size": 21_504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "mlp_bias": false,
        "use_bias": false,
        "use_conv_bias": true,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": true,
        "routed_scaling_factor": 1,
        "default_partial_rotary_factor": 1,
    })
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Block {
    #[serde(alias = "mamba")]
    LinearAttention,
    #[serde(alias = "attention")]
    FullAttention,
    Mlp,
    Moe,
}

/// The two ways to list the layers.
#[derive(Deserialize)]
struct Blocks {
    layers_block_type: Option<Vec<Block>>,
    hybrid_override_pattern: Option<String>,
}

#[derive(Deserialize)]
struct Keys {
    rms_norm_eps: f32,
    use_bias: bool,
    use_conv_bias: bool,
    mamba_num_heads: NonZeroU16,
    mamba_head_dim: NonZeroU16,
    ssm_state_size: NonZeroU16,
    n_groups: NonZeroU16,
    conv_kernel: NonZeroU16,
    time_step_limit: Option<[f32; 2]>,
    moe_shared_expert_intermediate_size: NonZeroU32,
    moe_latent_size: Option<NonZeroU32>,
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    // The first of these models give the width of a head only under this name.
    if !json.contains_key("head_dim") {
        hybrid::rename_key(&mut json, "attention_head_dim", "head_dim");
    }
    for (other, read_here) in OTHER_NAMES {
        hybrid::rename_key(&mut json, other, read_here);
    }
    let blocks = json::from_object::<Blocks>(&json)?.list()?;
    json.insert("num_hidden_layers".into(), blocks.len().into());
    let config = &HfConfig::new(json, defaults())?;
    let mut fixed = object(sigmoid_experts::fixed_keys());
    fixed.extend(object(json!({"mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu", "swish"]})));
    config.refuse_unsupported_keys(fixed.into())?;
    let keys: Keys = config.keys()?;

    let mamba = MixerSpec::Mamba2(mamba(&keys)?);
    // Configs name a `rope_theta`, which the model does not use.
    let attention = MixerSpec::Attention(AttentionSpec { rope: None, ..config.attention() });
    let dense = DenseSpec {
        intermediate: config.intermediate_size(),
        activation: MlpActivation::ReluSquared,
        has_bias: config.mlp_bias(),
    };
    let sparse =
        if blocks.contains(&Block::Moe) { MlpSpec::Experts(experts(config, &keys, dense)?) } else { MlpSpec::None };
    let model = config.model(|index| match blocks[index] {
        Block::LinearAttention => LayerSpec::with_mixer(mamba.clone(), MlpSpec::None),
        Block::FullAttention => LayerSpec::with_mixer(attention.clone(), MlpSpec::None),
        Block::Mlp => LayerSpec::with_mixer(MixerSpec::None, MlpSpec::Dense(dense)),
        Block::Moe => LayerSpec::with_mixer(MixerSpec::None, sparse),
    });
    Ok(ModelSpec { renames: RENAMES.into(), ..model })
}

fn mamba(keys: &Keys) -> Result<Mamba2Spec, String> {
    let sizes = [
        ("n_groups", keys.n_groups),
        ("mamba_num_heads", keys.mamba_num_heads),
        ("ssm_state_size", keys.ssm_state_size),
    ];
    Ok(Mamba2Spec {
        heads: hybrid::recurrent_heads(sizes, keys.mamba_head_dim.get().into())?,
        taps: hybrid::taps(("conv_kernel", keys.conv_kernel))?,
        conv_bias: keys.use_conv_bias,
        proj_bias: keys.use_bias,
        time_step_limit: hybrid::time_step_limit(keys.time_step_limit)?,
        norm_eps: keys.rms_norm_eps,
    })
}

fn experts(config: &HfConfig, keys: &Keys, dense: DenseSpec) -> Result<ExpertsSpec, String> {
    Ok(ExpertsSpec {
        shared_expert: Some(DenseSpec { intermediate: size(keys.moe_shared_expert_intermediate_size), ..dense }),
        latent: keys.moe_latent_size.map(|width| LatentExpertsSpec { width: size(width), has_bias: dense.has_bias }),
        ..sigmoid_experts::read(config, DenseSpec { has_bias: false, ..dense })?
    })
}

impl Blocks {
    fn list(self) -> Result<Vec<Block>, String> {
        if let Some(blocks) = self.layers_block_type {
            return Ok(blocks);
        }
        let block = |letter: char| match letter {
            'M' => Ok(Block::LinearAttention),
            '*' => Ok(Block::FullAttention),
            '-' => Ok(Block::Mlp),
            'E' => Ok(Block::Moe),
            _ => Err(format!("hybrid_override_pattern has the letter `{letter}`; supported: M, *, -, E")),
        };
        self.hybrid_override_pattern.as_deref().unwrap_or("ME*-").chars().map(block).collect()
    }
}
