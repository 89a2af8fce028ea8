//! Rotary position embeddings: how a config spells them, and the frequencies that they come to.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

/// The union of the keys under `rope_parameters` and its older name, `rope_scaling`.
#[derive(Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    /// The oldest spelling of `rope_type`. Some configs have both.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// The angle by which each pair of a head turns per position, in `f32` as `transformers` computes it.
    pub(crate) frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    pub(crate) scale: f32,
    /// The context that YaRN reaches, or 0. Qwen's instructions add YaRN and leave the stated context as it was.
    pub(crate) stretched_context: usize,
}

/// The rope keys of `config.json`.
#[derive(Deserialize)]
pub(super) struct RopeKeys {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    rope_parameters: Option<Map<String, Value>>,
    rope_scaling: Option<Map<String, Value>>,
}

impl RopeKeys {
    pub(super) fn rope(&self, head_dim: usize) -> Result<Rope, String> {
        let parameters = self.parameters()?;
        if parameters.partial_rotary_factor.or(self.partial_rotary_factor).is_some_and(|factor| factor != 1.0) {
            return Err("a partial_rotary_factor other than 1 is not supported".into());
        }
        let theta = parameters.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let base = (0..head_dim / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / head_dim as f32));

        let kind = parameters.rope_type.as_deref().or(parameters.r#type.as_deref()).unwrap_or("default");
        let required =
            |name: &str, value: Option<f32>| value.ok_or_else(|| format!("rope type `{kind}` needs `{name}`"));
        let (mut scale, mut stretched_context) = (1.0, 0);
        let frequencies: Vec<f32> = match kind {
            "default" => base.collect(),
            "linear" => {
                let factor = required("factor", parameters.factor)?;
                base.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let factor = required("factor", parameters.factor)?;
                let low = required("low_freq_factor", parameters.low_freq_factor)?;
                let high = required("high_freq_factor", parameters.high_freq_factor)?;
                let context =
                    required("original_max_position_embeddings", parameters.original_max_position_embeddings)?;
                // Pairs that turn many times within the original context are kept, and slow ones are stretched.
                let kept = |frequency: f32| ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                base.map(|frequency| (1.0 - kept(frequency)) * frequency / factor + kept(frequency) * frequency)
                    .collect()
            }
            "yarn" => {
                let factor = required("factor", parameters.factor)?;
                let context =
                    required("original_max_position_embeddings", parameters.original_max_position_embeddings)?;
                (scale, stretched_context) = (parameters.yarn_scale(factor), (factor * context) as usize);
                let (low, high) = parameters.yarn_ramp(head_dim as f32, theta, context);
                let stretched = |pair: usize| ((pair as f32 - low) / (high - low)).clamp(0.0, 1.0);
                let blend =
                    |(pair, frequency)| stretched(pair) * frequency / factor + (1.0 - stretched(pair)) * frequency;
                base.enumerate().map(blend).collect()
            }
            _ => {
                return Err(format!(
                    "the rope type `{kind}` is not supported; supported: default, linear, llama3, yarn"
                ));
            }
        };
        if !frequencies.iter().chain([&scale]).all(|value| value.is_finite() && *value > 0.0) {
            return Err("rope_theta and the rope scaling factors must be positive".into());
        }
        Ok(Rope { frequencies, scale, stretched_context })
    }

    fn parameters(&self) -> Result<Parameters, String> {
        // Instructions for a longer context say to add `rope_scaling`, so that name wins where both are there.
        let mut merged = Map::new();
        for (key, map) in [("rope_parameters", &self.rope_parameters), ("rope_scaling", &self.rope_scaling)] {
            let Some(mut map) = map.as_ref() else { continue };
            // They may be nested by layer type.
            let by_layer: Vec<_> = map.values().filter_map(Value::as_object).collect();
            if let Some(&first) = by_layer.first() {
                if by_layer.iter().any(|&other| other != first) {
                    return Err(format!("{key} that differ between layer types are not supported"));
                }
                map = first;
            }
            merged.retain(|key, _| key == "rope_theta");
            merged.extend(map.clone());
        }
        serde_path_to_error::deserialize(&merged).map_err(|error| format!("the rope parameter {error}"))
    }
}

impl Parameters {
    /// The pairs between which YaRN goes from keeping a frequency to stretching it.
    fn yarn_ramp(&self, head_dim: f32, theta: f32, context: f32) -> (f32, f32) {
        let pair_that_turns = |times: f32| head_dim * (context / (times * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) =
            (pair_that_turns(self.beta_fast.unwrap_or(32.0)), pair_that_turns(self.beta_slow.unwrap_or(1.0)));
        if self.truncate != Some(false) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(head_dim - 1.0));
        (low, if high == low { low + 0.001 } else { high })
    }

    fn yarn_scale(&self, factor: f32) -> f32 {
        let scale = |strength: f32| 0.1 * strength * factor.max(1.0).ln() + 1.0;
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => scale(own) / scale(all),
            _ => scale(1.0),
        })
    }
}
