//! The model's own sampling defaults, used for settings that a request omits.
//!
//! A folder has them in `generation_config.json`, and a GGUF file under `general.sampling`.

use std::path::Path;

use anyhow::anyhow;
use hilt_executor::Sampling;
use hilt_executor::gguf::{Metadata, is_gguf};
use hilt_executor::model::{LoadError, read_optional_json};
use hilt_protocol::json::{Body, FromBody};
use hilt_protocol::openai::GenerationOptions;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::config::{GenerationConfig, Settings};

const FILE: &str = "generation_config.json";
/// The supported keys. As in trtllm-serve and vLLM, only values in the file apply, not `transformers`' built-in `top_k`
/// of 50.
const KEYS: &[&str] = &[
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
];
/// Keys that `transformers` or llama.cpp would apply but Hilt does not, each with the value that disables it. An empty
/// list also disables a key.
const UNSUPPORTED_KEYS: &[(&str, f64)] = &[
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
    ("mirostat", 0.0),
    ("xtc_probability", 0.0),
];
/// The keys under `general.sampling`, each with its name in `generation_config.json`.
const GGUF_KEYS: &[(&str, &str)] = &[
    ("temp", "temperature"),
    ("top_p", "top_p"),
    ("top_k", "top_k"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
    ("mirostat", "mirostat"),
    ("xtc_probability", "xtc_probability"),
];

/// Optional sampling settings from a request or a model, limited to those that a model can set defaults for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PartialSampling {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<usize>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
}

impl From<&GenerationOptions> for PartialSampling {
    fn from(options: &GenerationOptions) -> Self {
        Self {
            temperature: options.temperature,
            top_p: options.top_p,
            // -1 and 0 both keep all tokens.
            top_k: options.top_k.map(|top_k| top_k.try_into().unwrap_or(0)),
            min_p: options.min_p,
            repetition_penalty: options.repetition_penalty,
            presence_penalty: options.presence_penalty,
            frequency_penalty: options.frequency_penalty,
        }
    }
}

impl PartialSampling {
    /// Whether any setting implies random sampling. Penalties do not, since they also apply to greedy decoding.
    fn asks_to_sample(&self) -> bool {
        self.temperature.is_some() || self.top_p.is_some() || self.top_k.is_some() || self.min_p.is_some()
    }

    pub(crate) fn apply_to(self, sampling: &mut Sampling) {
        sampling.temperature = self.temperature.unwrap_or(sampling.temperature);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repetition_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
    }

    /// Treats settings that the route changed after parsing the request as if the request had specified them.
    fn with_changes(self, sampling: &Sampling) -> Self {
        fn given<T: PartialEq>(requested: Option<T>, current: T, untouched: T) -> Option<T> {
            (requested.is_some() || current != untouched).then_some(current)
        }
        let base = Sampling::default();
        Self {
            temperature: given(self.temperature, sampling.temperature, base.temperature),
            top_p: given(self.top_p, sampling.top_p, base.top_p),
            top_k: given(self.top_k, sampling.top_k, base.top_k),
            min_p: given(self.min_p, sampling.min_p, base.min_p),
            repetition_penalty: given(self.repetition_penalty, sampling.repetition_penalty, base.repetition_penalty),
            presence_penalty: given(self.presence_penalty, sampling.presence_penalty, base.presence_penalty),
            frequency_penalty: given(self.frequency_penalty, sampling.frequency_penalty, base.frequency_penalty),
        }
    }
}

/// The sampling defaults from the model's files. `Default` represents a model that specifies none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SamplingDefaults {
    given: PartialSampling,
    /// Set by `do_sample: false`. A request that asks for sampling overrides it.
    is_greedy: bool,
}

#[derive(Deserialize)]
struct DoSample {
    do_sample: Option<bool>,
}

impl SamplingDefaults {
    /// `model` is a folder or a GGUF file.
    pub(crate) fn load(model: &Path, settings: &Settings) -> anyhow::Result<Self> {
        if settings.generation_config == GenerationConfig::Trtllm {
            return Ok(Self::default());
        }
        let (file, mut keys) = if is_gguf(model) {
            (model.to_owned(), read_gguf_keys(model)?)
        } else {
            (model.join(FILE), read_optional_json(&model.join(FILE))?)
        };
        let name = file.file_name().unwrap_or_default().display();
        for (key, off) in UNSUPPORTED_KEYS {
            let is_set = match keys.get(*key) {
                Some(Value::Number(number)) => number.as_f64() != Some(*off),
                Some(Value::Array(items)) => !items.is_empty(),
                other => other.is_some_and(Value::is_string),
            };
            if is_set {
                tracing::warn!("{name} sets {key}, which is not supported and is not applied");
            }
        }
        keys.retain(|key, value| KEYS.contains(&key.as_str()) && !value.is_null());

        // Parse the keys as a request, so that the same spellings and ranges apply.
        let json = Value::Object(keys).to_string();
        let explain = |cause| anyhow!("{}: {cause}; mend it, or pass --generation-config trtllm", file.display());
        let body = Body::new(json.as_bytes()).map_err(explain)?;
        let given = PartialSampling::from(&GenerationOptions::from_body(&body).map_err(explain)?);
        let is_greedy = body.read::<DoSample>().map_err(explain)?.do_sample == Some(false);
        if is_greedy || given != PartialSampling::default() {
            tracing::info!("sampling defaults from {name}: {json}");
        }
        Ok(Self { given, is_greedy })
    }

    /// Fills in the settings that neither the request nor its route has given.
    pub(super) fn complete(&self, requested: PartialSampling, sampling: &mut Sampling) {
        let requested = requested.with_changes(sampling);
        self.given.apply_to(sampling);
        if self.is_greedy && !requested.asks_to_sample() {
            sampling.temperature = 0.0;
        }
        requested.apply_to(sampling);
    }

    /// The settings that a request with these options is run with.
    pub(crate) fn resolve(&self, options: &GenerationOptions) -> Sampling {
        let requested = PartialSampling::from(options);
        let mut sampling = Sampling::default();
        requested.apply_to(&mut sampling);
        self.complete(requested, &mut sampling);
        sampling
    }

    /// The model's temperature, whether or not it is greedy by default.
    pub(crate) fn temperature(&self) -> f32 {
        self.given.temperature.unwrap_or(Sampling::default().temperature)
    }

    /// Whether the request or the model sets any option that implies random sampling.
    pub(crate) fn is_told_to_sample(&self, options: &GenerationOptions) -> bool {
        self.given.asks_to_sample() || PartialSampling::from(options).asks_to_sample()
    }
}

/// A GGUF file's settings, as `generation_config.json` would have them.
fn read_gguf_keys(file: &Path) -> Result<Map<String, Value>, LoadError> {
    let metadata = Metadata::read(file)?;
    let entry = |&(key, name): &(&str, &str)| Some((name.into(), metadata.json(&format!("general.sampling.{key}"))?));
    Ok(GGUF_KEYS.iter().filter_map(entry).collect())
}
