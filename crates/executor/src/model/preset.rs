//! The shapes of well-known models, for measuring without their files.

use serde_json::{Value, json};

use super::ModelConfig;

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

    /// The same with at most this many layers, and with its widths, heads and vocabulary divided by about `divisor`.
    pub fn scaled_down(self, layers: usize, divisor: usize) -> ModelConfig {
        let (width, kv_heads) = (|real: usize| (real / divisor).next_multiple_of(64), 8_usize.div_ceil(divisor));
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
        let Value::Object(keys) = keys else { unreachable!("it is written as an object") };
        ModelConfig::from_json(keys).expect("a preset is valid")
    }
}
