//! Rotary position embeddings: how a config spells them, and the frequencies that they come to.

use std::f32::consts::TAU;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::json;

/// The union of the keys under `rope_parameters` and its older name, `rope_scaling`.
#[derive(Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    /// The oldest spelling of `rope_type`. Some configs have both.
    r#type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    /// Absent, it is true. Null counts as false, as it does in Python.
    #[serde(default = "truncate_by_default")]
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
}

/// The keys of `Parameters`, followed by three that have no effect on text.
const KNOWN_PARAMETERS: &str = "rope_type type rope_theta partial_rotary_factor factor low_freq_factor high_freq_factor \
    original_max_position_embeddings beta_fast beta_slow truncate attention_factor mscale mscale_all_dim short_factor \
    long_factor max_position_embeddings mrope_section mrope_interleaved";

fn truncate_by_default() -> Option<bool> {
    Some(true)
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// The angle by which each pair of a head rotates per position, in `f32` as `transformers` computes it. With
    /// partial rotary there are fewer frequencies than a head has pairs, and only its leading elements rotate.
    pub(crate) frequencies: Arc<[f32]>,
    /// Multiplies the cosines and sines.
    pub(crate) scale: f32,
    /// The context that YaRN reaches, or 0. Qwen's instructions add YaRN and leave the stated context as it was.
    pub(crate) stretched_context: usize,
    pub(crate) long: Option<LongRope>,
}

/// LongRoPE's second set of frequencies, which a long sequence has at all its positions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LongRope {
    pub(crate) frequencies: Arc<[f32]>,
    /// A sequence is long if it has more tokens than this.
    pub(crate) short_context: usize,
}

impl Rope {
    /// A rope that rotates nothing: every cosine is 1, and every sine is 0.
    pub(super) fn identity(head_dim: usize) -> Self {
        Self { frequencies: vec![0.0; head_dim / 2].into(), scale: 1.0, stretched_context: 0, long: None }
    }

    /// How many of a head's elements are rotated.
    pub(crate) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The rope of one type of layer, in a family whose `rope_parameters` has an entry for each type.
    pub(super) fn of_layer_type(
        parameters: &Map<String, Value>,
        default_theta: f32,
        context: usize,
        head_dim: usize,
    ) -> Result<Self, String> {
        check_known_parameters(parameters)?;
        let keys = RopeKeys {
            max_position_embeddings: context as f32,
            default_theta,
            rope_parameters: Some(parameters.clone()),
            ..RopeKeys::default()
        };
        let rope = keys.rope(head_dim)?;
        if rope.long.is_some() {
            return Err("the rope type `longrope` is not supported for a single type of layer".into());
        }
        Ok(rope)
    }
}

/// Refuses a rope parameter that Hilt does not know, since it could change the angles.
pub(super) fn check_known_parameters(parameters: &Map<String, Value>) -> Result<(), String> {
    let is_known = |key: &str| KNOWN_PARAMETERS.split_whitespace().any(|known| known == key);
    match parameters.iter().find(|(key, value)| !is_known(key) && !value.is_null()) {
        Some((key, _)) => Err(format!("the rope parameter `{key}` is not supported")),
        None => Ok(()),
    }
}

/// The rope keys of `config.json`.
#[derive(Default, Deserialize)]
pub(super) struct RopeKeys {
    max_position_embeddings: f32,
    original_max_position_embeddings: Option<f32>,
    rope_theta: Option<f32>,
    /// The family's theta, for a config that names none.
    default_theta: f32,
    partial_rotary_factor: Option<f64>,
    /// An alternative to `partial_rotary_factor`, given as a number of elements.
    rotary_dim: Option<Value>,
    /// The family's factor, for a config that names none. Only a family that can rotate a part of each head has one.
    default_partial_rotary_factor: Option<f64>,
    rope_parameters: Option<Map<String, Value>>,
    rope_scaling: Option<Map<String, Value>>,
}

impl RopeKeys {
    pub(super) fn rope(&self, head_dim: usize) -> Result<Rope, String> {
        let parameters: Parameters =
            json::from_object(&self.parameters()?).map_err(|cause| format!("the rope parameter {cause}"))?;
        let kind = parameters.rope_type.as_deref().or(parameters.r#type.as_deref()).unwrap_or("default");
        let factor_of_head = parameters.partial_rotary_factor.or(self.partial_rotary_factor);
        let is_proportional = kind.eq_ignore_ascii_case("proportional");
        if is_proportional && factor_of_head.is_some_and(|factor| !(0.0..=1.0).contains(&factor)) {
            return Err("partial_rotary_factor must be from 0 to 1".into());
        }
        let width = if is_proportional { head_dim } else { self.rotary_width(factor_of_head, head_dim)? };
        let theta = parameters.rope_theta.or(self.rope_theta).unwrap_or(self.default_theta);
        let base = (0..width / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / width as f32));

        let required =
            |name: &str, value: Option<f32>| value.ok_or_else(|| format!("rope type `{kind}` needs `{name}`"));
        let original_context = (self.original_max_position_embeddings)
            .or(parameters.original_max_position_embeddings)
            .unwrap_or(self.max_position_embeddings);
        let mut scale = 1.0;
        let mut stretched_context = 0;
        let mut long = None;
        let mut turning_pairs = width / 2;
        let frequencies: Arc<[f32]> = match kind.to_ascii_lowercase().as_str() {
            // Dynamic scaling has no effect until a sequence exceeds `max_position_embeddings`, which is never allowed.
            "default" | "dynamic" => base.collect(),
            "linear" => {
                let factor = required("factor", parameters.factor)?;
                base.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let factor = required("factor", parameters.factor)?;
                let low = required("low_freq_factor", parameters.low_freq_factor)?;
                let high = required("high_freq_factor", parameters.high_freq_factor)?;
                if high < low {
                    return Err("the rope's high_freq_factor must not be below its low_freq_factor".into());
                }
                // Pairs that turn many times within the original context are kept, and slow ones are stretched.
                let kept = |frequency: f32| ((original_context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                base.map(|frequency| (1.0 - kept(frequency)) * frequency / factor + kept(frequency) * frequency)
                    .collect()
            }
            "yarn" => {
                let factor = parameters.factor.unwrap_or(self.max_position_embeddings / original_context);
                scale = parameters.yarn_scale(factor);
                stretched_context = (factor * original_context) as u32 as usize;
                let (low, high) = parameters.yarn_ramp(width as f32, theta, original_context);
                let stretched = |pair: usize| ((pair as f32 - low) / (high - low)).clamp(0.0, 1.0);
                let blend =
                    |(pair, frequency)| stretched(pair) * frequency / factor + (1.0 - stretched(pair)) * frequency;
                base.enumerate().map(blend).collect()
            }
            "proportional" => {
                // Unlike partial rotary, this pairs elements across the whole head, and stops the slower pairs.
                turning_pairs = (factor_of_head.unwrap_or(1.0) * (width / 2) as f64) as usize;
                base.map(|frequency| frequency / parameters.factor.unwrap_or(1.0)).collect()
            }
            "longrope" | "su" => {
                scale = parameters.longrope_scale(self.max_position_embeddings, original_context);
                let frequencies = divided(base.clone(), "long_factor", parameters.long_factor.as_deref())?;
                long = Some(LongRope { frequencies, short_context: original_context as usize });
                divided(base, "short_factor", parameters.short_factor.as_deref())?
            }
            _ => {
                return Err(format!(
                    "the rope type `{kind}` is not supported; supported: default, linear, llama3, yarn, dynamic, longrope, proportional"
                ));
            }
        };
        if !frequencies.iter().chain([&scale, &theta, &original_context]).all(|value| value.is_finite() && *value > 0.0)
        {
            return Err("rope_theta and the rope scaling factors must be finite and positive".into());
        }
        let stop_slow_pairs = |(pair, &frequency)| if pair < turning_pairs { frequency } else { 0.0 };
        let frequencies = frequencies.iter().enumerate().map(stop_slow_pairs).collect();
        Ok(Rope { frequencies, scale, stretched_context, long })
    }

    /// How many of a head's leading elements are rotated. `factor` is the config's `partial_rotary_factor`.
    fn rotary_width(&self, factor: Option<f64>, head_dim: usize) -> Result<usize, String> {
        let Some(default_factor) = self.default_partial_rotary_factor else {
            if factor.is_some_and(|factor| factor != 1.0) {
                return Err("a partial_rotary_factor other than 1 is not supported".into());
            }
            return Ok(head_dim);
        };
        let of_factor = |factor: f64| (factor * head_dim as f64) as usize;
        let rotary_dim = self.rotary_dim.as_ref().map(|dim| dim.as_f64().unwrap_or(0.0) as usize);
        let width = factor.map(of_factor).or(rotary_dim).unwrap_or(of_factor(default_factor));
        if rotary_dim.is_some_and(|dim| dim != width) {
            return Err("rotary_dim and partial_rotary_factor disagree".into());
        }
        if !(2..=head_dim).contains(&width) || !width.is_multiple_of(2) {
            return Err(format!(
                "partial_rotary_factor or rotary_dim must come to an even number from 2 to {head_dim}, not {width}"
            ));
        }
        Ok(width)
    }

    /// The parameters that are in force, under whichever name the config has them.
    pub(super) fn parameters(&self) -> Result<Map<String, Value>, String> {
        let saved = flatten("rope_parameters", self.rope_parameters.as_ref())?;
        let mut chosen = flatten("rope_scaling", self.rope_scaling.as_ref())?;
        // Instructions for a longer context say to add `rope_scaling`, so that name wins where both are there.
        if chosen.is_empty() {
            chosen = saved;
        } else if self.rope_theta.is_none()
            && !chosen.contains_key("rope_theta")
            && let Some(theta) = saved.get("rope_theta")
        {
            // `transformers` would fall back to the family's default here, which is not what the model was trained with.
            tracing::warn!("config.json: rope_scaling has no rope_theta, so that of rope_parameters is used");
            chosen.insert("rope_theta".into(), theta.clone());
        }
        Ok(chosen)
    }
}

/// How much YaRN sharpens attention in a context that is stretched by `factor`.
pub(super) fn yarn_mscale(factor: f32, strength: f32) -> f32 {
    0.1 * strength * factor.max(1.0).ln() + 1.0
}

/// Divides each frequency by its entry in the list of factors that has this name.
fn divided(
    base: impl ExactSizeIterator<Item = f32>,
    name: &str,
    factors: Option<&[f32]>,
) -> Result<Arc<[f32]>, String> {
    let pairs = base.len();
    match factors {
        Some(factors) if factors.len() == pairs && factors.iter().all(|factor| factor.is_normal() && *factor > 0.0) => {
            Ok(base.zip(factors).map(|(frequency, factor)| frequency / factor).collect())
        }
        _ => Err(format!("rope type `longrope` needs `{name}`, a list of {pairs} positive numbers")),
    }
}

/// Parameters may be nested by layer type. Gives the one set that all layers share.
fn flatten(key: &str, parameters: Option<&Map<String, Value>>) -> Result<Map<String, Value>, String> {
    let Some(parameters) = parameters else { return Ok(Map::new()) };
    let nested: Vec<_> = parameters.values().filter_map(Value::as_object).collect();
    match nested.first() {
        None => Ok(parameters.clone()),
        Some(&first) if nested.iter().all(|&other| other == first) => Ok(first.clone()),
        Some(_) => Err(format!("{key} that differ between layer types are not supported")),
    }
}

impl Parameters {
    /// The pairs between which YaRN goes from keeping a frequency to stretching it.
    fn yarn_ramp(&self, head_dim: f32, theta: f32, context: f32) -> (f32, f32) {
        let pair_that_turns = |times: f32| head_dim * (context / (times * TAU)).ln() / (2.0 * theta.ln());
        // A beta of 0 stands for its default.
        let mut low = pair_that_turns(self.beta_fast.filter(|&beta| beta != 0.0).unwrap_or(32.0));
        let mut high = pair_that_turns(self.beta_slow.filter(|&beta| beta != 0.0).unwrap_or(1.0));
        if self.truncate == Some(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let low = low.max(0.0);
        let high = high.min(head_dim - 1.0);
        (low, if high == low { low + 0.001 } else { high })
    }

    fn longrope_scale(&self, context: f32, original_context: f32) -> f32 {
        let factor = self.factor.unwrap_or(context / original_context).max(1.0);
        self.attention_factor.unwrap_or((1.0 + factor.ln() / original_context.ln()).sqrt())
    }

    fn yarn_scale(&self, factor: f32) -> f32 {
        let scale = |strength: f32| yarn_mscale(factor, strength);
        self.attention_factor.unwrap_or(match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => scale(own) / scale(all),
            _ => scale(1.0),
        })
    }
}
