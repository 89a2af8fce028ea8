//! DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts with sigmoid routing beside a shared expert.

use std::num::{NonZeroU16, NonZeroU32};

use hilt_kernels::KvGroups;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Family, gguf, hybrid, sigmoid_experts};
use crate::files::json;
use crate::model::hf_config::{HfConfig, object, positive, size};
use crate::model::rope::yarn_mscale;
use crate::model::spec::{LatentAttentionSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "deepseek_v3", quant_methods: &[], spec, gguf: Some(gguf::deepseek::DEEPSEEK2) };

fn defaults() -> Value {
    json!({
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "attention_bias": false,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": true,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    })
}

#[derive(Deserialize)]
struct Keys {
    q_lora_rank: NonZeroU32,
    kv_lora_rank: NonZeroU16,
    qk_nope_head_dim: NonZeroU16,
    v_head_dim: NonZeroU16,
    rope_interleave: bool,
    /// The number of dense layers, which come first.
    first_k_dense_replace: usize,
    num_nextn_predict_layers: u8,
}

#[derive(Deserialize)]
struct RopeWidth {
    qk_rope_head_dim: Option<usize>,
}

/// The parameters of YaRN that also scale the scores.
#[derive(Deserialize)]
struct RopeKeys {
    rope_type: Option<String>,
    r#type: Option<String>,
    factor: Option<f32>,
    mscale_all_dim: Option<f32>,
}

pub(super) fn spec(json: Map<String, Value>) -> Result<ModelSpec, String> {
    let decoder = Decoder::read(json, json!({}))?;
    decoder.model(|index| index < decoder.first_k_dense_replace)
}

/// What this family shares with others of the same shape.
pub(super) struct Decoder {
    pub(super) config: HfConfig,
    attention: LatentAttentionSpec,
    pub(super) first_k_dense_replace: usize,
    draft_layers: usize,
}

impl Decoder {
    /// `own_defaults` holds the defaults in which the calling family differs from this one.
    pub(super) fn read(mut json: Map<String, Value>, own_defaults: Value) -> Result<Self, String> {
        let has_query_latent = json.get("q_lora_rank") != Some(&Value::Null);
        json::from_object::<RopeWidth>(&json)?.check()?;
        // `HfConfig` makes a rope as wide as `head_dim`, and only this part of a head is rotated.
        json.remove("head_dim");
        hybrid::rename_key(&mut json, "qk_rope_head_dim", "head_dim");
        let mut defaults = object(defaults());
        defaults.extend(object(own_defaults));
        let config = HfConfig::new(json, defaults.into())?;
        config.refuse_unsupported_keys(sigmoid_experts::fixed_keys())?;
        let keys: Keys = config.keys()?;

        let usual = config.attention();
        let rope = config.rope().clone();
        let nope_dim = usize::from(keys.qk_nope_head_dim.get());
        let score_scale = config.rope_keys::<RopeKeys>()?.score_factor() / ((nope_dim + rope.width()) as f32).sqrt();
        let attention = LatentAttentionSpec {
            heads: usual.heads.query,
            query_latent: has_query_latent.then_some(size(keys.q_lora_rank)),
            latent: hybrid::at_most(("kv_lora_rank", keys.kv_lora_rank), KvGroups::MAX_LATENT)?,
            nope_dim,
            rope,
            interleaves_rope: keys.rope_interleave,
            value_dim: keys.v_head_dim.get().into(),
            score_scale: positive("the scale that mscale_all_dim gives the scores", score_scale)?,
            has_bias: usual.qkv_bias,
        };
        let draft_layers = keys.num_nextn_predict_layers.into();
        Ok(Self { config, attention, first_k_dense_replace: keys.first_k_dense_replace, draft_layers })
    }

    /// The whole model. A layer has experts unless `is_dense(index)`.
    pub(super) fn model(&self, is_dense: impl Fn(usize) -> bool) -> Result<ModelSpec, String> {
        let dense = self.config.dense_mlp()?;
        let experts = sigmoid_experts::read(&self.config, dense)?;
        let model = self.config.model(|index| {
            let mlp = if is_dense(index) { MlpSpec::Dense(dense) } else { MlpSpec::Experts(experts) };
            LayerSpec::with_mixer(MixerSpec::LatentAttention(self.attention.clone()), mlp)
        });
        Ok(ModelSpec { draft_layers: self.draft_layers, ..model })
    }
}

impl RopeWidth {
    fn check(&self) -> Result<(), String> {
        const LIMIT: usize = KvGroups::MAX_ROPE_KEY;
        match self.qk_rope_head_dim {
            Some(width) if !(2..=LIMIT).contains(&width) || !width.is_multiple_of(2) => {
                Err(format!("qk_rope_head_dim must be an even number from 2 to {LIMIT}, not {width}"))
            }
            _ => Ok(()),
        }
    }
}

impl RopeKeys {
    /// The factor by which the whole attention score is scaled. YaRN's own factor affects only the rotated part of a
    /// head.
    fn score_factor(&self) -> f32 {
        let is_scaled = self.rope_type.as_ref().or(self.r#type.as_ref()).is_some_and(|kind| kind != "default");
        match (self.factor, self.mscale_all_dim) {
            (Some(factor), Some(mscale)) if is_scaled => yarn_mscale(factor, mscale).powi(2),
            _ => 1.0,
        }
    }
}
