//! The families of models that the decoder graph runs.

use serde::Deserialize;
use serde_json::{Map, Value, json};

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
            Some(method) if method.eq_ignore_ascii_case("mxfp4") && architecture == Architecture::GptOss => {
                Ok((architecture, true))
            }
            Some(method) => Err(format!(
                "the quantization `{method}` is not supported; supported: none (bf16, f16 or f32), and mxfp4 for gpt_oss"
            )),
        }
    }
}

impl Architecture {
    /// Fills in what `transformers` takes the absent keys of a config to be.
    pub(super) fn with_defaults(self, mut config: Map<String, Value>) -> Map<String, Value> {
        // For these, null means "none" or "work it out". For any other key it is the same as leaving the key out.
        const NULLABLE: [&str; 3] = ["sliding_window", "num_key_value_heads", "head_dim"];
        config.retain(|key, value| !value.is_null() || NULLABLE.contains(&key.as_str()));

        let shared = json!({
            "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6,
        });
        for defaults in [self.own_defaults(), shared] {
            let Value::Object(defaults) = defaults else { unreachable!("they are written as objects") };
            for (key, value) in defaults {
                config.entry(key).or_insert(value);
            }
        }
        config
    }

    fn own_defaults(self) -> Value {
        match self {
            Self::Llama => json!({"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048}),
            Self::Mistral => json!({
                "vocab_size": 32_000, "intermediate_size": 14_336, "num_key_value_heads": 8,
                "max_position_embeddings": 131_072, "sliding_window": 4096,
            }),
            Self::Qwen2 => json!({
                "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
                "max_position_embeddings": 32_768, "sliding_window": 4096,
            }),
            Self::Qwen3 => json!({
                "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32, "head_dim": 128,
                "max_position_embeddings": 32_768, "sliding_window": 4096,
            }),
            Self::Qwen3Moe => json!({
                "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
                "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            }),
            Self::GptOss => json!({
                "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
                "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
                "max_position_embeddings": 131_072, "sliding_window": 128, "rms_norm_eps": 1e-5,
                "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
                "rope_parameters": {
                    "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false,
                },
            }),
        }
    }
}
