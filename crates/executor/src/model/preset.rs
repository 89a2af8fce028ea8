//! The shapes of well-known models, for measuring without their files.

use hilt_kernels::Heads;
use serde_json::{Value, json};

use super::config::ModelConfig;
use super::hf_config::object;
use super::spec::ModelSpec;

/// A well-known model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Preset {
    /// Llama-3.1-8B.
    Llama8b,
    /// gpt-oss-20b.
    GptOss20b,
}

impl Preset {
    /// Every one.
    pub const ALL: [Self; 2] = [Self::Llama8b, Self::GptOss20b];

    /// Its name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Llama8b => "llama-3.1-8b",
            Self::GptOss20b => "gpt-oss-20b",
        }
    }

    /// Its shape.
    pub fn config(self) -> ModelConfig {
        self.scaled_down(usize::MAX, 1)
    }

    /// The preset's shape with at most this many layers, and with its widths, heads and vocabulary divided by about
    /// `divisor`.
    pub fn scaled_down(self, layers: usize, divisor: usize) -> ModelConfig {
        let width = |real: usize| (real / divisor).next_multiple_of(64);
        let kv_heads = 8_usize.div_ceil(divisor);
        let keys = match self {
            Self::Llama8b => json!({
                "model_type": "llama", "num_hidden_layers": layers.min(32), "hidden_size": width(4096),
                "intermediate_size": width(14336), "num_attention_heads": 4 * kv_heads, "num_key_value_heads": kv_heads,
                "head_dim": 128, "vocab_size": width(128_256), "max_position_embeddings": 131_072,
            }),
            Self::GptOss20b => json!({
                "model_type": "gpt_oss", "num_hidden_layers": layers.min(24), "hidden_size": width(2880),
                "intermediate_size": width(2880), "num_attention_heads": 8 * kv_heads, "num_key_value_heads": kv_heads,
                "head_dim": 64, "vocab_size": width(201_088), "max_position_embeddings": 131_072, "sliding_window": 128,
                "num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"},
            }),
        };
        from_keys(keys)
    }
}

impl ModelSpec {
    /// A tiny model for checks, whose layers differ in their heads, their rope and their window.
    pub(crate) fn with_mixed_layers() -> Self {
        let llama = |theta: u32, head_dim: usize| {
            let keys = json!({
                "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 160,
                "num_attention_heads": 2, "head_dim": head_dim, "vocab_size": 300, "rope_theta": theta,
            });
            from_keys(keys).into_original()
        };
        let layer = |theta: u32, heads: Heads, window: Option<usize>| {
            let mut layer = llama(theta, heads.dim).layers.remove(0);
            let attention = layer.attention_mut().expect("Llama has attention");
            attention.heads = heads;
            attention.window = window;
            layer
        };
        let layers = vec![
            layer(10_000, Heads { query: 2, kv: 1, dim: 32 }, Some(20)),
            layer(500, Heads { query: 4, kv: 2, dim: 128 }, None),
            layer(1_000_000, Heads { query: 2, kv: 1, dim: 32 }, Some(20)),
        ];
        Self { layers, ..llama(10_000, 32) }
    }
}

/// A model that is described in Hilt's own source, and so is known to be valid.
fn from_keys(keys: Value) -> ModelConfig {
    ModelConfig::from_json(object(keys)).expect("a preset is valid")
}
