//! Qwen3.5's decoder: Gated DeltaNet in three layers of four, and in the fourth attention with a gate on its output.

use std::num::{NonZeroU16, NonZeroU32};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::hybrid::{self, LayerType, LayerTypes};
use super::{Family, gguf};
use crate::model::hf_config::{HfConfig, object, size};
use crate::model::spec::{AttentionSpec, DeltaNetSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec, QkNorm};

pub(super) const FAMILY: Family =
    Family { model_type: "qwen3_5_text", quant_methods: &[], spec, gguf: Some(gguf::qwen::QWEN35) };

fn defaults() -> Value {
    json!({
        "vocab_size": 248_320,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "attention_bias": false,
        "default_partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    })
}

#[derive(Deserialize)]
struct Keys {
    full_attention_interval: NonZeroU32,
    linear_conv_kernel_dim: NonZeroU16,
    linear_key_head_dim: NonZeroU16,
    linear_value_head_dim: NonZeroU16,
    linear_num_key_heads: NonZeroU16,
    linear_num_value_heads: NonZeroU16,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(json, json!({}))?;
    let mlp = MlpSpec::Dense(decoder.config.dense_mlp()?);
    Ok(decoder.model(|_| mlp))
}

/// Everything except the MLPs. This part is shared with the families that have experts.
pub(super) struct Decoder {
    pub(super) config: HfConfig,
    pub(super) delta_net: DeltaNetSpec,
    layer_types: Vec<LayerType>,
}

impl Decoder {
    /// `own_defaults` holds the defaults in which the calling family differs from this one.
    pub(super) fn read(mut json: Map<String, Value>, own_defaults: Value) -> Result<Self, String> {
        let layer_types = LayerTypes::take(&mut json)?;
        let mut defaults = object(defaults());
        defaults.extend(object(own_defaults));
        let config = HfConfig::new(json, defaults.into())?;
        // The convolution has the same activation as the MLP.
        config.refuse_unsupported_keys(json!({
            "attn_output_gate": [true],
            "hidden_act": ["silu", "swish"],
            "output_gate_type": ["silu", "swish"],
        }))?;
        let keys: Keys = config.keys()?;
        let heads = hybrid::recurrent_heads(
            [
                ("linear_num_key_heads", keys.linear_num_key_heads),
                ("linear_num_value_heads", keys.linear_num_value_heads),
                ("linear_key_head_dim", keys.linear_key_head_dim),
            ],
            keys.linear_value_head_dim.get().into(),
        )?;
        let taps = hybrid::taps(("linear_conv_kernel_dim", keys.linear_conv_kernel_dim))?;
        let layer_types =
            layer_types.or_else(&config, |index| (index + 1).is_multiple_of(size(keys.full_attention_interval)))?;
        Ok(Self { config, delta_net: DeltaNetSpec { heads, taps, is_packed: false }, layer_types })
    }

    /// The whole model, with `mlp(index)` in each of its layers.
    pub(super) fn model(&self, mlp: impl Fn(usize) -> MlpSpec) -> ModelSpec {
        let attention =
            AttentionSpec { qk_norm: Some(QkNorm::EACH_HEAD), output_gate: true, ..self.config.attention() };
        let model = self.config.model(|index| {
            let mixer = match self.layer_types[index] {
                LayerType::Attention => MixerSpec::Attention(attention.clone()),
                LayerType::Recurrent => MixerSpec::DeltaNet(self.delta_net),
            };
            LayerSpec::with_mixer(mixer, mlp(index))
        });
        ModelSpec { norms_add_one: true, renames: vec![(".shared_experts.", ".shared_expert.")], ..model }
    }
}
