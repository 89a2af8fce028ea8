//! `config.json`, boiled down to what the decoder graph needs.

use std::num::NonZeroU32;
use std::path::Path;

use hilt_kernels::{Gate, Heads, MXFP4_BLOCK, Routing};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::architecture::{Architecture, Kind};
use super::files::{LoadError, read_json};
use super::json;
use super::rope::{Rope, RopeKeys};

/// Far above any model's, and low enough that a list of layers is no danger.
const MAX_LAYERS: usize = 1 << 16;

/// The shape of a decoder.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The family, which decides the tensors' names.
    pub(crate) architecture: Architecture,
    /// Decoder layers.
    pub layers: Vec<LayerConfig>,
    /// The residual stream's width.
    pub hidden: usize,
    /// The width of a dense feed-forward layer.
    pub intermediate: usize,
    /// The shape of a layer of experts, if the model has any.
    pub experts: Option<ExpertsConfig>,
    /// Attention heads.
    pub heads: Heads,
    /// The number of logits, which may be more than the tokenizer has tokens.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub(crate) norm_eps: f32,
    pub(crate) rope: Rope,
    pub(crate) gate: Gate,
    pub(crate) qkv_bias: bool,
    pub(crate) o_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) sinks: bool,
    pub(crate) tied_embeddings: bool,
}

/// What differs between layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// How many positions a token sees, if not all.
    pub window: Option<usize>,
    /// Whether its feed-forward layer is a mixture of experts.
    pub has_experts: bool,
}

/// The shape of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// Experts in a layer.
    pub count: usize,
    /// An expert's width.
    pub intermediate: usize,
    /// How they are chosen.
    pub routing: Routing,
    /// Whether their weights are in MXFP4.
    pub(crate) mxfp4: bool,
}

#[derive(Deserialize)]
struct Keys {
    num_hidden_layers: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    vocab_size: NonZeroU32,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    is_causal: Option<bool>,
    per_layer_config: Option<Map<String, Value>>,

    sliding_window: Option<u32>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,

    num_experts: Option<u32>,
    num_local_experts: Option<u32>,
    num_experts_per_tok: Option<NonZeroU32>,
    moe_intermediate_size: Option<NonZeroU32>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<NonZeroU32>,
    mlp_only_layers: Option<Vec<usize>>,
    swiglu_limit: Option<f32>,
    swiglu_alpha: Option<f32>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    #[serde(alias = "attention")]
    FullAttention,
    SlidingAttention,
}

fn size(key: NonZeroU32) -> usize {
    key.get() as usize
}

impl ModelConfig {
    /// Reads the `config.json` in `folder`. Absent keys take the defaults of `transformers`.
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let file = &folder.join("config.json");
        Self::from_json(read_json(file)?).map_err(|cause| LoadError::new(file, cause))
    }

    pub(super) fn from_json(config: Map<String, Value>) -> Result<Self, String> {
        let (architecture, mxfp4) = parse::<Kind>(&config)?.check()?;
        let config = architecture.with_defaults(config);
        let keys: Keys = parse(&config)?;
        keys.check()?;

        let heads = keys.heads()?;
        let rope = parse::<RopeKeys>(&config)?.rope(heads.dim)?;
        let experts = keys.experts(architecture, mxfp4)?;
        let attention_bias = keys.attention_bias.unwrap_or(false);
        let (qkv_bias, o_bias) = match architecture {
            Architecture::Mistral => (false, false),
            Architecture::Qwen2 => (true, false),
            _ => (attention_bias, attention_bias),
        };
        Ok(Self {
            architecture,
            layers: keys.layers(architecture, experts.is_some())?,
            hidden: size(keys.hidden_size),
            intermediate: size(keys.intermediate_size),
            experts,
            heads,
            vocab: size(keys.vocab_size),
            context: size(keys.max_position_embeddings).max(rope.stretched_context),
            norm_eps: keys.rms_norm_eps,
            rope,
            gate: keys.gate(architecture)?,
            qkv_bias,
            o_bias,
            mlp_bias: architecture == Architecture::Llama && keys.mlp_bias == Some(true),
            qk_norm: matches!(architecture, Architecture::Qwen3 | Architecture::Qwen3Moe),
            sinks: architecture == Architecture::GptOss,
            tied_embeddings: keys.tie_word_embeddings.unwrap_or(false),
        })
    }

    /// The work of attending to one position, as a share of the work of a token's linear layers.
    pub(crate) fn attention_cost(&self) -> f64 {
        let attended = self.heads.query * self.heads.dim;
        let active = self.experts.map_or(self.intermediate, |experts| experts.routing.top_k * experts.intermediate);
        let unbounded = self.layers.iter().filter(|layer| layer.window.is_none_or(|window| window > 1024)).count();
        (2 * attended * unbounded) as f64
            / (self.hidden * (self.heads.qkv_width() + attended + 3 * active) * self.layers.len()) as f64
    }
}

fn parse<T: DeserializeOwned>(config: &Map<String, Value>) -> Result<T, String> {
    json::from_value(config.clone().into())
}

impl Keys {
    /// Refuses what would change the arithmetic in a way that the decoder cannot follow.
    fn check(&self) -> Result<(), String> {
        if self.is_causal == Some(false) {
            return Err("`is_causal: false` asks for bidirectional attention, which is not supported".into());
        }
        if self.per_layer_config.as_ref().is_some_and(|layers| !layers.is_empty()) {
            return Err("per_layer_config is not supported".into());
        }
        if !(0.0..f32::INFINITY).contains(&self.rms_norm_eps) {
            return Err(format!("rms_norm_eps must be finite and not negative, but is {}", self.rms_norm_eps));
        }
        Ok(())
    }

    fn heads(&self) -> Result<Heads, String> {
        let query = size(self.num_attention_heads);
        let kv = self.num_key_value_heads.map_or(query, size);
        let dim = self.head_dim.map_or(size(self.hidden_size) / query, size);
        if !query.is_multiple_of(kv) {
            return Err(format!("num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"));
        }
        if !(2..=4096).contains(&dim) || !dim.is_multiple_of(2) {
            return Err(format!("head_dim must be an even number from 2 to 4096, not {dim}"));
        }
        Ok(Heads { query, kv, dim })
    }

    fn gate(&self, architecture: Architecture) -> Result<Gate, String> {
        // gpt-oss has an activation of its own, whatever `hidden_act` says.
        if architecture == Architecture::GptOss {
            return match (self.swiglu_limit.unwrap_or(7.0), self.swiglu_alpha.unwrap_or(Gate::GELU_SLOPE)) {
                (limit @ 0.0.., Gate::GELU_SLOPE) => Ok(Gate::ClampedSwiGlu { limit: limit.min(f32::MAX) }),
                _ => Err(format!("swiglu_limit must be 0 or more, and swiglu_alpha {}", Gate::GELU_SLOPE)),
            };
        }
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        match activation.to_ascii_lowercase().as_str() {
            "silu" | "swish" => Ok(Gate::SwiGlu),
            _ => Err(format!("the hidden_act `{activation}` is not supported; supported: silu")),
        }
    }

    fn layers(&self, architecture: Architecture, has_experts: bool) -> Result<Vec<LayerConfig>, String> {
        let count = size(self.num_hidden_layers);
        if count > MAX_LAYERS {
            return Err(format!("num_hidden_layers ({count}) is above the limit of {MAX_LAYERS}"));
        }
        if self.layer_types.as_ref().is_some_and(|types| types.len() != count) {
            return Err(format!("layer_types must have one entry for each of the {count} layers"));
        }
        let window = match architecture {
            Architecture::Llama => None,
            Architecture::Mistral | Architecture::GptOss => self.sliding_window,
            _ => self.sliding_window.filter(|_| self.use_sliding_window == Some(true)),
        };
        if window == Some(0) {
            return Err("sliding_window must not be 0".into());
        }
        let slides = |index: usize| match (&self.layer_types, architecture) {
            // Its layers all have one kind of attention, and `transformers` does not read their types.
            (_, Architecture::Qwen3Moe) => true,
            (Some(types), _) => types[index] == LayerType::SlidingAttention,
            (None, Architecture::GptOss) => index.is_multiple_of(2),
            (None, Architecture::Qwen2 | Architecture::Qwen3) => index >= self.max_window_layers.unwrap_or(28),
            (None, _) => true,
        };
        let is_sparse = |index: usize| match architecture {
            Architecture::Qwen3Moe => {
                (index + 1).is_multiple_of(self.decoder_sparse_step.map_or(1, size))
                    && !self.mlp_only_layers.iter().flatten().any(|&dense| dense == index)
            }
            _ => architecture == Architecture::GptOss,
        };
        let layer = |index| LayerConfig {
            window: window.filter(|_| slides(index)).map(|window| window as usize),
            has_experts: has_experts && is_sparse(index),
        };
        Ok((0..count).map(layer).collect())
    }

    fn experts(&self, architecture: Architecture, mxfp4: bool) -> Result<Option<ExpertsConfig>, String> {
        let required =
            |name: &str, key: Option<NonZeroU32>| key.map(size).ok_or_else(|| format!("`{name}` is missing"));
        // The count has two names. The family's own has a default, so the other one wins.
        let (count, intermediate, normalize) = match architecture {
            Architecture::GptOss => (self.num_experts.or(self.num_local_experts), size(self.intermediate_size), true),
            Architecture::Qwen3Moe => (
                self.num_local_experts.or(self.num_experts),
                required("moe_intermediate_size", self.moe_intermediate_size)?,
                self.norm_topk_prob == Some(true),
            ),
            _ => return Ok(None),
        };
        let count = count.unwrap_or_default() as usize;
        if count == 0 && architecture == Architecture::Qwen3Moe {
            return Ok(None);
        }
        let top_k = required("num_experts_per_tok", self.num_experts_per_tok)?;
        if top_k > count {
            return Err(format!("num_experts_per_tok ({top_k}) is above the number of experts ({count})"));
        }
        if mxfp4 && ![size(self.hidden_size), intermediate].iter().all(|width| width.is_multiple_of(MXFP4_BLOCK)) {
            return Err(format!("mxfp4 needs hidden_size and intermediate_size to be multiples of {MXFP4_BLOCK}"));
        }
        Ok(Some(ExpertsConfig { count, intermediate, routing: Routing { top_k, normalize }, mxfp4 }))
    }
}
