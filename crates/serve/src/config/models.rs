//! The settings of each of a server's models.
//!
//! A model's own keys override the flags, which override the file's top-level keys. The keys in [`OWN_KEYS`] describe a
//! single model, so as flags or top-level keys they apply only to the first model.

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::cli::ServeFlags;
use super::file::ConfigFile;
use super::model_list::ModelList;
use super::settings::Settings;
use super::speculation::SpeculativeConfig;
use super::yaml;

const OWN_KEYS: [&str; 18] = [
    "model",
    "served_model_name",
    "task",
    "revision",
    "tokenizer",
    "chat_template",
    "tool_parser",
    "reasoning_parser",
    "speculative_config",
    "mm_processor_kwargs",
    "lora_modules",
    "lora_config",
    "tensor_parallel_size",
    "tensor-parallel-size",
    "moe_expert_parallel_size",
    "moe_tensor_parallel_size",
    "enable_expert_parallel",
    "enable-expert-parallel",
];
/// The other keys that a model may have. At the top level of the file, they set defaults for every model.
const INHERITED_KEYS: [&str; 18] = [
    "generation_config",
    "quantization",
    "max_batch_size",
    "max_num_tokens",
    "max_seq_len",
    "max_queue_delay",
    "step_time_s",
    "kv_cache_config",
    "scheduler_config",
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "limit_mm_per_prompt",
    "mm_processor_cache_gb",
    "mm_encoder_cache_gb",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "max_cpu_loras",
];
/// This key is valid only in a model's entry, not at the top level.
const ON_DEMAND: &str = "on_demand";

/// The keys of one model, as an entry of `models` or a request to load it has them.
pub(crate) type ModelKeys = Map<String, Value>;

impl Settings {
    /// The settings of each model that the server starts with, in order. There is at least one.
    pub(crate) fn of_each_model(&self) -> anyhow::Result<Vec<Self>> {
        let entries = &self.model_list.entries;
        let mut models = Vec::from_iter((self.model.is_some() || entries.is_empty()).then(|| self.clone()));
        for entry in entries {
            let keys = match entry {
                Value::String(model) => ModelKeys::from_iter([("model".into(), model.as_str().into())]),
                Value::Object(keys) => keys.clone(),
                _ => bail!("each entry of `models` must be a model's name, or keys such as `model: NAME`"),
            };
            let place = models.len() + 1;
            models.push(self.with_keys(keys, models.is_empty()).with_context(|| format!("model {place} of the list"))?);
        }
        // The backend would also reject a second sharded model, but only after the first had loaded.
        let divided = models.iter().filter(|model| model.engine.tp_size > 1 && !model.on_demand).count();
        let is_on_gpus = matches!(self.backend.as_str(), "auto" | "cuda");
        ensure!(divided <= 1 || !is_on_gpus, "only one loaded model may have a tensor_parallel_size above 1 on CUDA");
        Ok(models)
    }

    /// The settings of a model that is loaded later.
    pub(crate) fn of_model(&self, keys: ModelKeys) -> anyhow::Result<Self> {
        self.with_keys(keys, false)
    }

    fn with_keys(&self, mut keys: ModelKeys, is_first: bool) -> anyhow::Result<Self> {
        let on_demand = keys.remove(ON_DEMAND).map(|value| Map::from_iter([(ON_DEMAND.into(), value)]));
        let on_demand: OnDemand = parse(&on_demand.unwrap_or_default())?;
        check_keys(&keys)?;
        let own_flags: ServeFlags = parse(&keys)?;
        ensure!(own_flags.model.as_ref().is_some_and(|model| !model.trim().is_empty()), "it needs the key `model`");

        let ModelList { flags, file, .. } = &*self.model_list;
        let is_inherited = |key: &str| INHERITED_KEYS.contains(&key) || (is_first && OWN_KEYS.contains(&key));
        let mut merged = Map::from_iter(
            file.iter().filter(|(key, _)| is_inherited(key)).map(|(key, value)| (key.clone(), value.clone())),
        );
        let has_own_kv_type = keys.get("kv_cache_config").is_some_and(|section| section.get("dtype").is_some());
        for (key, value) in keys {
            match (merged.get_mut(&key), value) {
                (Some(Value::Object(section)), Value::Object(own)) if key == "kv_cache_config" => section.extend(own),
                (_, value) => _ = merged.insert(key, value),
            }
        }
        let inherited_flags = if is_first { flags.clone() } else { flags.clone().without_own_keys() };
        let flags = ServeFlags {
            // These settings are server-wide, and were already validated with the file's top-level keys.
            ssl_keyfile: None,
            ssl_ca_certs: None,
            ssl_cert_reqs: None,
            kv_cache_dtype: flags.kv_cache_dtype.filter(|_| !has_own_kv_type),
            ..own_flags.or(inherited_flags)
        };
        let file = ConfigFile { flags: parse(&merged)?, ..parse(&merged)? };
        // Use an empty environment, so that the server-wide errors and warnings are not repeated for each model.
        let own = Self::combine(flags, file, super::Environment::default())?;

        let on_demand = on_demand.on_demand.unwrap_or(false);
        let transceiver = self.transceiver.clone().filter(|_| is_first);
        ensure!(!(on_demand && transceiver.is_some()), "a model that hands KV to other workers cannot be on_demand");
        let mut settings = Self {
            model: own.model,
            served_model_name: self.served_model_name.clone().filter(|_| is_first).or(own.served_model_name),
            revision: own.revision,
            tokenizer: own.tokenizer,
            chat_template: own.chat_template,
            tool_parser: own.tool_parser,
            reasoning_parser: own.reasoning_parser,
            generation_config: own.generation_config,
            images: own.images,
            lora: own.lora,
            is_kv_type_automatic: own.is_kv_type_automatic,
            engine: own.engine,
            gpu_engine: own.gpu_engine,
            free_gpu_memory_fraction: own.free_gpu_memory_fraction.or(self.free_gpu_memory_fraction),
            max_graph_batch: own.max_graph_batch,
            on_demand,
            transceiver,
            ..self.clone()
        };
        settings.change_engine(|engine| {
            engine.max_iterations = self.engine.max_iterations;
            engine.rank_timeout = self.engine.rank_timeout;
        });
        Ok(settings)
    }
}

#[derive(Default, serde::Deserialize)]
struct OnDemand {
    on_demand: Option<bool>,
}

impl ServeFlags {
    /// Clears the settings listed in [`OWN_KEYS`].
    fn without_own_keys(self) -> Self {
        Self {
            model: None,
            served_model_name: None,
            task: None,
            revision: None,
            tokenizer: None,
            chat_template: None,
            tool_parser: None,
            reasoning_parser: None,
            mm_processor_kwargs: None,
            lora_modules: None,
            tensor_parallel_size: None,
            moe_expert_parallel_size: None,
            moe_tensor_parallel_size: None,
            enable_expert_parallel: None,
            ..self
        }
    }
}

fn check_keys(keys: &ModelKeys) -> anyhow::Result<()> {
    let known = || OWN_KEYS.into_iter().chain(INHERITED_KEYS);
    if let Some(key) = keys.keys().find(|key| !known().any(|known| known == *key)) {
        // Without a space after the colon, YAML reads the value as part of the key. The value may be a secret, so cut
        // it off.
        let shown = key.split([':', '=']).next().unwrap_or_default().escape_debug();
        let known: Vec<_> = known().chain([ON_DEMAND]).collect();
        bail!("`{shown}` is not a key of one model; those are: {}", known.join(", "));
    }
    SpeculativeConfig::check_method(keys.get("speculative_config"))?;
    let ignored = ConfigFile::known_keys().check(keys)?;
    if !ignored.is_empty() {
        tracing::warn!("these keys of a model have no effect in Hilt: {}", ignored.join(", "));
    }
    Ok(())
}

/// Parses a model's keys with the config file's YAML parser, so that both accept the same spellings.
fn parse<T: serde::de::DeserializeOwned + Default>(keys: &ModelKeys) -> anyhow::Result<T> {
    // JSON values are valid YAML. Writing one key per line lets an error name its key, but the line number is
    // meaningless.
    let text: String = keys.iter().map(|(key, value)| format!("{key}: {value}\n")).collect();
    let without_line = |error: anyhow::Error| {
        let message = error.to_string();
        let after_line = message.trim_start_matches("line ").trim_start_matches(char::is_numeric);
        match after_line.strip_prefix(" (") {
            Some(from_key) => anyhow!(from_key.replacen("):", ":", 1)),
            None => anyhow!(after_line.trim_start_matches([':', ' ']).to_owned()),
        }
    };
    Ok(yaml::parse(&text).map_err(without_line)?.unwrap_or_default())
}
