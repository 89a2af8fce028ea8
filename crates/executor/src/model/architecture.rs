//! The families of models that the decoder graph runs.

use serde::Deserialize;

/// A `model_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Architecture {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    GptOss,
}

const NAMES: [(&str, Architecture); 6] = [
    ("llama", Architecture::Llama),
    ("mistral", Architecture::Mistral),
    ("qwen2", Architecture::Qwen2),
    ("qwen3", Architecture::Qwen3),
    ("qwen3_moe", Architecture::Qwen3Moe),
    ("gpt_oss", Architecture::GptOss),
];

/// Read first, so that a foreign model is refused by name rather than for a key that it lacks.
#[derive(Deserialize)]
pub(super) struct Kind {
    model_type: String,
    quantization_config: Option<Quantization>,
}

#[derive(Deserialize)]
struct Quantization {
    quant_method: Option<String>,
}

impl Kind {
    /// The architecture, and whether its experts are in MXFP4.
    pub(super) fn check(self) -> Result<(Architecture, bool), String> {
        let Some(&(_, architecture)) = NAMES.iter().find(|(name, _)| *name == self.model_type) else {
            let supported = NAMES.map(|(name, _)| name).join(", ");
            return Err(format!("the model_type `{}` is not supported; supported: {supported}", self.model_type));
        };
        match self.quantization_config.map(|config| config.quant_method.unwrap_or_else(|| "unnamed".into())) {
            None => Ok((architecture, false)),
            Some(method) if method == "mxfp4" && architecture == Architecture::GptOss => Ok((architecture, true)),
            Some(method) => Err(format!(
                "the quantization `{method}` is not supported; supported: none (bf16, f16 or f32), and mxfp4 for gpt_oss"
            )),
        }
    }
}

impl Architecture {
    /// What `transformers` takes absent keys to be, as JSON. Sizes that the tensors would contradict are left out.
    pub(super) fn defaults(self) -> serde_json::Value {
        match self {
            Self::Llama => serde_json::json!({"max_position_embeddings": 2048}),
            Self::Mistral => serde_json::json!({"max_position_embeddings": 131_072, "sliding_window": 4096}),
            Self::Qwen2 | Self::Qwen3Moe => {
                serde_json::json!({"max_position_embeddings": 32_768, "sliding_window": 4096})
            }
            Self::Qwen3 => {
                serde_json::json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128})
            }
            Self::GptOss => serde_json::json!({
                "max_position_embeddings": 131_072, "sliding_window": 128, "head_dim": 64, "rms_norm_eps": 1e-5,
                "attention_bias": true, "rope_theta": 150_000,
                "rope_scaling": {
                    "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
                },
            }),
        }
    }
}
