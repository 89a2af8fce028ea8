//! `config.json`, boiled down to what the decoder graph needs.

use std::num::NonZeroU32;
use std::path::Path;

use hilt_kernels::Heads;
use serde::Deserialize;

use super::files::{LoadError, read_json};
use super::rope::RopeKeys;

const ARCHITECTURES: [&str; 1] = ["llama"];

/// The shape of a decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// Decoder layers.
    pub layers: usize,
    /// The residual stream's width.
    pub hidden: usize,
    /// The feed-forward layer's width.
    pub intermediate: usize,
    /// Attention heads.
    pub heads: Heads,
    /// The number of logits, which may be more than the tokenizer has tokens.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub(crate) norm_eps: f32,
    pub(crate) rope_frequencies: Vec<f32>,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) tied_embeddings: bool,
}

/// Read first, so that a foreign model is refused by name rather than for a key that it lacks.
#[derive(Deserialize)]
struct Kind {
    model_type: String,
    quantization_config: Option<Quantization>,
}

#[derive(Deserialize)]
struct Quantization {
    quant_method: Option<String>,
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
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

impl ModelConfig {
    /// Reads the `config.json` in `folder`. Absent keys take the defaults of `transformers`.
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let file = &folder.join("config.json");
        read_json::<Kind>(file)?.check().map_err(|cause| LoadError::new(file, cause))?;
        Self::from_keys(read_json(file)?, &read_json(file)?).map_err(|cause| LoadError::new(file, cause))
    }

    fn from_keys(keys: Keys, rope: &RopeKeys) -> Result<Self, String> {
        let size = |key: NonZeroU32| key.get() as usize;
        let (hidden, query) = (size(keys.hidden_size), size(keys.num_attention_heads));
        let heads = Heads {
            query,
            kv: keys.num_key_value_heads.map_or(query, size),
            dim: keys.head_dim.map_or(hidden / query, size),
        };
        if !heads.query.is_multiple_of(heads.kv) {
            return Err(format!(
                "num_attention_heads ({query}) is not a multiple of num_key_value_heads ({})",
                heads.kv
            ));
        }
        if !(2..=4096).contains(&heads.dim) || !heads.dim.is_multiple_of(2) {
            return Err(format!("head_dim must be an even number from 2 to 4096, not {}", heads.dim));
        }
        if let Some(activation) = keys.hidden_act.filter(|name| name != "silu" && name != "swish") {
            return Err(format!("the hidden_act `{activation}` is not supported; supported: silu"));
        }
        Ok(Self {
            layers: size(keys.num_hidden_layers),
            hidden,
            intermediate: size(keys.intermediate_size),
            heads,
            vocab: size(keys.vocab_size),
            context: keys.max_position_embeddings.map_or(2048, size),
            norm_eps: keys.rms_norm_eps.unwrap_or(1e-6),
            rope_frequencies: rope.frequencies(heads.dim)?,
            attention_bias: keys.attention_bias.unwrap_or(false),
            mlp_bias: keys.mlp_bias.unwrap_or(false),
            tied_embeddings: keys.tie_word_embeddings.unwrap_or(false),
        })
    }

    /// The work of attending to one position, as a share of the work of a token's linear layers.
    pub(crate) fn attention_cost(&self) -> f64 {
        let attended = self.heads.query * self.heads.dim;
        (2 * attended) as f64 / (self.hidden * (self.heads.qkv_width() + attended + 3 * self.intermediate)) as f64
    }
}

impl Kind {
    fn check(self) -> Result<(), String> {
        if !ARCHITECTURES.contains(&self.model_type.as_str()) {
            let supported = ARCHITECTURES.join(", ");
            return Err(format!("the model_type `{}` is not supported; supported: {supported}", self.model_type));
        }
        if let Some(quantization) = self.quantization_config {
            let method = quantization.quant_method.unwrap_or_else(|| "unnamed".into());
            return Err(format!("the quantization `{method}` is not supported; use a bf16, f16 or f32 checkpoint"));
        }
        Ok(())
    }
}
