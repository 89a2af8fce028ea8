//! Rotary position embeddings: how a config spells them, and the frequencies that they come to.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

/// The union of the keys under `rope_parameters` and its older name, `rope_scaling`.
#[derive(Default, Deserialize)]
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
    /// The angle by which each pair of a head turns per position, in `f32` as `transformers` computes it.
    pub(super) fn frequencies(&self, head_dim: usize) -> Result<Vec<f32>, String> {
        let parameters = self.parameters()?;
        if parameters.partial_rotary_factor.or(self.partial_rotary_factor).is_some_and(|factor| factor != 1.0) {
            return Err("a partial_rotary_factor other than 1 is not supported".into());
        }
        let theta = parameters.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let base = (0..head_dim / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / head_dim as f32));

        let kind = parameters.rope_type.as_deref().or(parameters.r#type.as_deref()).unwrap_or("default");
        let required =
            |name: &str, value: Option<f32>| value.ok_or_else(|| format!("rope type `{kind}` needs `{name}`"));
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
            _ => return Err(format!("the rope type `{kind}` is not supported; supported: default, linear, llama3")),
        };
        if !frequencies.iter().all(|frequency| frequency.is_finite() && *frequency > 0.0) {
            return Err("rope_theta and the rope scaling factors must be positive".into());
        }
        Ok(frequencies)
    }

    fn parameters(&self) -> Result<Parameters, String> {
        let (key, mut map) = match (&self.rope_parameters, &self.rope_scaling) {
            (Some(map), _) => ("rope_parameters", map),
            (None, Some(map)) => ("rope_scaling", map),
            (None, None) => return Ok(Parameters::default()),
        };
        // They may be nested by layer type.
        let by_layer: Vec<_> = map.values().filter_map(Value::as_object).collect();
        if let Some(&first) = by_layer.first() {
            if by_layer.iter().any(|&other| other != first) {
                return Err(format!("{key} that differ between layer types are not supported"));
            }
            map = first;
        }
        serde_path_to_error::deserialize(map).map_err(|error| format!("{key}.{error}"))
    }
}
