//! `adapter_config.json`: each module's rank and scale, and the settings that cannot be honoured.

use std::num::NonZeroUsize;
use std::path::Path;

use regex::RegexSet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files::{LoadError, json, read_json};

/// The settings that need more than a low-rank update of some linear layers, each with what it does.
const REFUSED: [(&str, &str); 6] = [
    ("modules_to_save", "replaces whole modules"),
    ("trainable_token_indices", "replaces rows of the embeddings"),
    ("target_parameters", "adapts the routed experts"),
    ("lora_bias", "adds a bias to each update"),
    ("alora_invocation_tokens", "applies the adapter only to a part of the prompt"),
    ("layer_replication", "adds layers to the model"),
];

/// The ways to initialize an adapter that leave the base model's weights as they were.
const HARMLESS_INITIALIZATIONS: [&str; 5] = ["gaussian", "eva", "mica", "nora", "orthogonal"];

/// PEFT switches on a variant of LoRA with a key named `use_*` or `*_config`. Those here are honoured, or matter only to training.
const KNOWN_VARIANTS: [&str; 9] = [
    "use_rslora",
    "use_dora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
];

/// Absent keys have the defaults of PEFT's `LoraConfig`.
#[derive(Deserialize)]
struct Keys {
    r: Option<NonZeroUsize>,
    lora_alpha: Option<f32>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
}

pub(super) struct AdapterConfig {
    ranks: ByPattern<NonZeroUsize>,
    alphas: ByPattern<f32>,
    is_rank_stabilized: bool,
    pub(super) is_dora: bool,
}

impl AdapterConfig {
    pub(super) const FILE: &str = "adapter_config.json";

    pub(super) fn read(folder: &Path) -> Result<Self, LoadError> {
        let file = &folder.join(Self::FILE);
        Self::from_json(&read_json(file)?).map_err(|cause| LoadError::new(file, cause))
    }

    fn from_json(json: &Map<String, Value>) -> Result<Self, String> {
        const DEFAULT_RANK: NonZeroUsize = NonZeroUsize::new(8).unwrap();
        const DEFAULT_ALPHA: f32 = 8.0;
        refuse_other_methods(json)?;
        let keys: Keys = json::from_object(json)?;
        Ok(Self {
            ranks: ByPattern::new("rank_pattern", keys.rank_pattern, keys.r.unwrap_or(DEFAULT_RANK))?,
            alphas: ByPattern::new("alpha_pattern", keys.alpha_pattern, keys.lora_alpha.unwrap_or(DEFAULT_ALPHA))?,
            is_rank_stabilized: keys.use_rslora.unwrap_or(false),
            is_dora: keys.use_dora.unwrap_or(false),
        })
    }

    pub(super) fn rank(&self, module: &str) -> usize {
        self.ranks.get(module).get()
    }

    /// What a module's `B·A` is multiplied by.
    pub(super) fn scale(&self, module: &str) -> f32 {
        let rank = self.rank(module) as f32;
        self.alphas.get(module) / if self.is_rank_stabilized { rank.sqrt() } else { rank }
    }
}

/// A setting that may differ between modules. The first pattern that matches the end of a module's name decides.
struct ByPattern<T> {
    patterns: RegexSet,
    values: Vec<T>,
    default: T,
}

impl<T: Copy + DeserializeOwned> ByPattern<T> {
    fn new(key: &str, entries: Option<Map<String, Value>>, default: T) -> Result<Self, String> {
        let entries = entries.unwrap_or_default();
        let patterns = RegexSet::new(entries.keys().map(|pattern| format!(r"^(.*\.)?({pattern})$")))
            .map_err(|error| format!("{key} has a pattern that is not supported: {error}"))?;
        let read_value =
            |(pattern, value)| json::from_value(value).map_err(|cause| format!("{key}.{pattern}: {cause}"));
        let values = entries.into_iter().map(read_value).collect::<Result<_, _>>()?;
        Ok(Self { patterns, values, default })
    }

    fn get(&self, module: &str) -> T {
        self.patterns.matches(module).iter().next().map_or(self.default, |first| self.values[first])
    }
}

fn refuse_other_methods(json: &Map<String, Value>) -> Result<(), String> {
    for (key, value) in json.iter().filter(|(_, value)| is_set(value)) {
        if let Some((_, effect)) = REFUSED.iter().find(|(refused, _)| refused == key) {
            return Err(format!("{key} is not supported, since it {effect}; merge the adapter into the model instead"));
        }
        let text = value.as_str().map(str::to_ascii_lowercase);
        let is_variant = key.starts_with("use_") || key.ends_with("_config");
        let refusal = match (key.as_str(), text.as_deref()) {
            ("peft_type", Some("lora")) | ("init_lora_weights", None) => continue,
            ("peft_type", _) => format!("the peft_type {value} is not supported; supported: LORA"),
            ("init_lora_weights", Some(method)) if !HARMLESS_INITIALIZATIONS.contains(&method) => format!(
                "init_lora_weights: {value} is not supported, since it changes the model's weights; have PEFT convert the adapter \
                 to plain LoRA"
            ),
            _ if is_variant && !KNOWN_VARIANTS.contains(&key.as_str()) => format!("{key} is not supported"),
            _ => continue,
        };
        return Err(refusal);
    }
    Ok(())
}

/// Whether Python takes it as true.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_true) => *is_true,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}
