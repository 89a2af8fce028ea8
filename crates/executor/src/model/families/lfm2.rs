//! LFM2 and LFM2.5: gated short convolutions in most layers, and attention with QK norm in the rest.

use std::num::{NonZeroU16, NonZeroU32};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::hybrid::{self, LayerType, LayerTypes};
use super::{Family, gguf};
use crate::model::hf_config::{HfConfig, object, size};
use crate::model::spec::{AttentionSpec, DenseSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, QkNorm, ShortConvSpec};

pub(super) const FAMILY: Family = Family { model_type: "lfm2", quant_methods: &[], spec, gguf: Some(gguf::lfm2::LFM2) };

const RENAMES: [(&str, &str); 11] = [
    ("model.norm.", "model.embedding_norm."),
    (".input_layernorm.", ".operator_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".o_proj.", ".out_proj."),
    (".q_norm.", ".q_layernorm."),
    (".k_norm.", ".k_layernorm."),
    (".gate.e_score_correction_bias.", ".expert_bias."),
    (".mlp.", ".feed_forward."),
    (".gate_proj.", ".w1."),
    (".down_proj.", ".w2."),
    (".up_proj.", ".w3."),
];

fn defaults() -> Value {
    json!({
        "vocab_size": 65_536,
        "hidden_size": 2560,
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": true,
        "default_theta": 1_000_000,
        "conv_bias": false,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1,
        "block_auto_adjust_ff_dim": true,
    })
}

#[derive(Deserialize)]
struct MixerKeys {
    conv_bias: bool,
    #[serde(rename = "conv_L_cache")]
    conv_l_cache: NonZeroU16,
    full_attn_idxs: Option<Vec<usize>>,
}

#[derive(Deserialize)]
struct MlpKeys {
    block_multiple_of: NonZeroU32,
    block_ffn_dim_multiplier: f64,
    block_auto_adjust_ff_dim: bool,
}

fn spec(mut json: Map<String, Value>) -> Result<ModelSpec, String> {
    hybrid::rename_key(&mut json, "block_ff_dim", "intermediate_size");
    // A multiplier of null turns off the rounding as well.
    let is_rounded = json.get("block_ffn_dim_multiplier") != Some(&Value::Null);
    let decoder = Decoder::read(json, json!({}))?;
    let keys: MlpKeys = decoder.config.keys()?;
    let dense = decoder.config.dense_mlp()?;
    let mut intermediate = dense.intermediate;
    if keys.block_auto_adjust_ff_dim {
        intermediate = 2 * intermediate / 3;
        if is_rounded {
            let multiplied = (keys.block_ffn_dim_multiplier * intermediate as f64) as u32;
            intermediate = (multiplied as usize).next_multiple_of(size(keys.block_multiple_of));
        }
    }
    if intermediate == 0 {
        return Err("block_ff_dim and block_ffn_dim_multiplier leave the MLP no width".into());
    }
    let model = decoder.model(|_| MlpSpec::Dense(DenseSpec { intermediate, ..dense }));
    Ok(ModelSpec { nominal_intermediate: intermediate, ..model })
}

/// Everything except the MLPs. This part is shared with the family that has experts.
pub(super) struct Decoder {
    pub(super) config: HfConfig,
    convolution: ShortConvSpec,
    layer_types: Vec<LayerType>,
}

impl Decoder {
    /// `own_defaults` holds the defaults in which the calling family differs from this one.
    pub(super) fn read(mut json: Map<String, Value>, own_defaults: Value) -> Result<Self, String> {
        hybrid::rename_key(&mut json, "norm_eps", "rms_norm_eps");
        hybrid::rename_key(&mut json, "tie_embedding", "tie_word_embeddings");
        let layer_types = LayerTypes::take(&mut json)?;
        let mut defaults = object(defaults());
        defaults.extend(object(own_defaults));
        let config = HfConfig::new(json, defaults.into())?;
        config.refuse_unsupported_keys(json!({"hidden_act": ["silu", "swish"], "block_use_swiglu": [true]}))?;
        let keys: MixerKeys = config.keys()?;
        let taps = hybrid::taps(("conv_L_cache", keys.conv_l_cache))?;
        let convolution = ShortConvSpec { channels: config.hidden_size(), taps, has_bias: keys.conv_bias };
        let has_attention = |index| keys.full_attn_idxs.as_ref().is_none_or(|indices| indices.contains(&index));
        let layer_types = layer_types.or_else(&config, has_attention)?;
        Ok(Self { config, convolution, layer_types })
    }

    /// The whole model, with `mlp(index)` in each of its layers.
    pub(super) fn model(&self, mlp: impl Fn(usize) -> MlpSpec) -> ModelSpec {
        let attention = AttentionSpec { qk_norm: Some(QkNorm::EACH_HEAD), ..self.config.attention() };
        let model = self.config.model(|index| {
            let mixer = match self.layer_types[index] {
                LayerType::Attention => MixerSpec::Attention(attention.clone()),
                LayerType::Recurrent => MixerSpec::ShortConv(self.convolution),
            };
            LayerSpec::with_mixer(mixer, mlp(index))
        });
        ModelSpec { renames: RENAMES.into(), ..model }
    }
}
