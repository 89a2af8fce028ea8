//! Gemma 4's decoder: Gemma 3's layers with plain norms and a learned scalar, and with wider heads in the full layers.
//!
//! The 26B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers read the KV of
//! earlier ones.

mod attention;
mod gguf;

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::attention::PerLayerKeys;
use super::{Family, gemma3_text};
use crate::model::hf_config::{HfConfig, size, top_k_routing};
use crate::model::spec::{
    DenseSpec, ExpertsSpec, KvSource, LayerSpec, MlpSpec, ModelSpec, NormPlacement, PerLayerEmbeddingsSpec, RouterSpec,
};

pub(super) const FAMILY: Family =
    Family { model_type: "gemma4_text", quant_methods: &[], spec, gguf: Some(gguf::GGUF) };

/// The experts and their router are modules of the layer itself.
const RENAMES: [(&str, &str); 4] = [
    (".mlp.experts.", ".experts."),
    (".mlp.gate.scale.", ".router.scale."),
    (".mlp.gate.per_expert_scale.", ".router.per_expert_scale."),
    (".mlp.gate.", ".router.proj."),
];

pub(super) fn defaults() -> Value {
    let mut defaults = gemma3_text::shared_defaults();
    for (key, value) in [
        ("vocab_size", json!(262_144)),
        ("num_hidden_layers", json!(30)),
        ("sliding_window", json!(512)),
        ("global_head_dim", json!(512)),
        ("attention_k_eq_v", json!(false)),
        ("num_kv_shared_layers", json!(0)),
        ("use_double_wide_mlp", json!(false)),
        ("enable_moe_block", json!(false)),
        ("vocab_size_per_layer_input", json!(262_144)),
        ("hidden_size_per_layer_input", json!(256)),
    ] {
        defaults[key] = value;
    }
    defaults
}

#[derive(Deserialize)]
struct Keys {
    final_logit_softcapping: Option<f32>,
    /// Whether the layers that read another's KV have an MLP of twice the width.
    use_double_wide_mlp: bool,
    enable_moe_block: bool,
    vocab_size_per_layer_input: u32,
    hidden_size_per_layer_input: u32,
}

#[derive(Deserialize)]
struct ExpertKeys {
    num_experts: NonZeroU32,
    top_k_experts: NonZeroU32,
    moe_intermediate_size: NonZeroU32,
}

fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    spec_with_defaults(json, defaults())
}

pub(super) fn spec_with_defaults(mut json: Map<String, Value>, defaults: Value) -> Result<ModelSpec, String> {
    let per_layer_keys = PerLayerKeys::take_from(&mut json)?;
    let config = &HfConfig::new(json, defaults)?;
    // With "vision", only the tokens of an image attend to each other bidirectionally.
    config.refuse_unsupported_keys(json!({"use_bidirectional_attention": ["vision"], "rope_scaling": []}))?;
    let keys: Keys = config.keys()?;
    let attentions = attention::of_each_layer(config, per_layer_keys)?;
    let dense = config.dense_mlp_with_activation("hidden_activation")?;
    let experts = if keys.enable_moe_block { Some(experts(config.keys()?, dense)?) } else { None };

    let model = config.model(|index| {
        let attention = attentions[index].clone();
        let is_double_wide = keys.use_double_wide_mlp && matches!(attention.kv_source, KvSource::Layer(_));
        let dense = DenseSpec { intermediate: dense.intermediate * if is_double_wide { 2 } else { 1 }, ..dense };
        let mlp = experts.map_or(MlpSpec::Dense(dense), |experts| MlpSpec::DenseAndExperts(dense, experts));
        LayerSpec { norms: NormPlacement::Sandwich { has_layer_scalar: true }, ..LayerSpec::new(attention, mlp) }
    });
    Ok(ModelSpec {
        scales_embeddings: true,
        per_layer_embeddings: per_layer_embeddings(&keys, model.vocab, dense)?,
        logit_softcap: gemma3_text::logit_softcap(keys.final_logit_softcapping)?,
        renames: RENAMES.into(),
        ..model
    })
}

fn experts(keys: ExpertKeys, dense: DenseSpec) -> Result<ExpertsSpec, String> {
    let count = size(keys.num_experts);
    let expert = DenseSpec { intermediate: size(keys.moe_intermediate_size), ..dense };
    let routing = top_k_routing(keys.top_k_experts, count, true);
    let routing = routing.map_err(|cause| cause.replace("num_experts_per_tok", "top_k_experts"))?;
    Ok(ExpertsSpec { router: RouterSpec::ScaledSoftmax, ..ExpertsSpec::new(count, expert, routing) })
}

fn per_layer_embeddings(
    keys: &Keys,
    logits: usize,
    dense: DenseSpec,
) -> Result<Option<PerLayerEmbeddingsSpec>, String> {
    let vocab = keys.vocab_size_per_layer_input as usize;
    match keys.hidden_size_per_layer_input as usize {
        0 => Ok(None),
        _ if vocab < logits => Err(format!("vocab_size_per_layer_input ({vocab}) is below vocab_size ({logits})")),
        width => Ok(dense.activation.gate().map(|activation| PerLayerEmbeddingsSpec { vocab, width, activation })),
    }
}
