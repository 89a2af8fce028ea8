//! The files that sentence-transformers saves beside a model, in the spellings of both its old and its new versions.

use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::head::{Nonlinearity, PoolingMode};
use crate::Task;
use crate::files::{LoadError, read_json, read_optional_json};
use crate::model::checkpoint::WEIGHTS_FILE;

/// The file that lists the modules which a text goes through.
pub const MODULES_FILE: &str = "modules.json";
/// The settings of the whole model, and those of its `Transformer` module.
pub const SETTINGS_FILES: [&str; 2] = ["config_sentence_transformers.json", "sentence_bert_config.json"];
const MODULE_CONFIG: &str = "config.json";

#[derive(Default, Deserialize)]
pub(super) struct ModelSettings {
    model_type: Option<String>,
    pub(super) truncate_dim: Option<NonZeroU32>,
}

impl ModelSettings {
    pub(super) fn read(folder: &Path) -> Result<Self, LoadError> {
        read_optional_json(&folder.join(SETTINGS_FILES[0]))
    }

    pub(super) fn task(&self, folder: &Path) -> Result<Task, LoadError> {
        match self.model_type.as_deref() {
            None | Some("SentenceTransformer") => Ok(Task::Embed),
            Some("CrossEncoder") => Ok(Task::Rerank),
            Some(other) => {
                let cause =
                    format!("the model_type `{other}` is not supported; supported: SentenceTransformer, CrossEncoder");
                Err(LoadError::new(&folder.join(SETTINGS_FILES[0]), cause))
            }
        }
    }
}

/// The maximum input length that the model's files state, if any.
pub(super) fn stated_max_len(folder: &Path) -> Result<Option<usize>, LoadError> {
    #[derive(Default, Deserialize)]
    struct Transformer {
        max_seq_length: Option<NonZeroU32>,
    }
    #[derive(Default, Deserialize)]
    struct Tokenizer {
        /// A tokenizer that has no limit says 10³⁰.
        model_max_length: Option<f64>,
    }
    let transformer: Transformer = read_optional_json(&folder.join(SETTINGS_FILES[1]))?;
    let tokenizer: Tokenizer = read_optional_json(&folder.join("tokenizer_config.json"))?;
    let of_tokenizer = tokenizer.model_max_length.filter(|&len| len >= 1.0).map(|len| len as usize);
    Ok(transformer.max_seq_length.map(|len| len.get() as usize).or(of_tokenizer))
}

#[derive(Deserialize)]
struct Entry {
    path: PathBuf,
    r#type: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pooling,
    Dense,
    Normalize,
    LogitScore,
}

/// A module that follows the model itself.
pub(super) enum Module {
    Pooling {
        modes: Vec<PoolingMode>,
        includes_prompt: bool,
    },
    Dense(DenseModule),
    Normalize,
    /// The logit of one token, less that of another if there is one.
    LogitScore {
        yes: u32,
        no: Option<u32>,
    },
}

pub(super) struct DenseModule {
    pub(super) folder: PathBuf,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) has_bias: bool,
    pub(super) activation: Option<Nonlinearity>,
}

/// The kind and the folder of each module after the model itself.
fn list(folder: &Path) -> Result<Vec<(Kind, PathBuf)>, LoadError> {
    let file = &folder.join(MODULES_FILE);
    let mut listed = Vec::new();
    for (index, Entry { path, r#type }) in read_optional_json::<Vec<Entry>>(file)?.into_iter().enumerate() {
        // The library has moved its classes between packages, but has kept their names.
        let class = r#type.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next());
        let kind = match class {
            Some("Transformer") if index == 0 && path.as_os_str().is_empty() => continue,
            Some("Transformer") => {
                return Err(LoadError::new(
                    file,
                    "the Transformer must be the first module, and in the model's own folder",
                ));
            }
            Some("Dropout") => continue,
            Some("Pooling") => Kind::Pooling,
            Some("Dense") => Kind::Dense,
            Some("Normalize") => Kind::Normalize,
            Some("LogitScore") => Kind::LogitScore,
            _ => {
                let supported = "Transformer, Pooling, Dense, Normalize, Dropout, LogitScore";
                return Err(LoadError::new(
                    file,
                    format!("the module `{type}` is not supported; supported: {supported}"),
                ));
            }
        };
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(LoadError::new(file, format!("the path `{}` leads out of the model's folder", path.display())));
        }
        listed.push((kind, path));
    }
    Ok(listed)
}

/// The files that the modules in `folder` need, relative to it. It needs only [`MODULES_FILE`] to be there.
pub fn module_files(folder: &Path) -> Result<Vec<String>, LoadError> {
    let mut files = Vec::new();
    for (kind, path) in list(folder)? {
        let names: &[&str] = match kind {
            Kind::Pooling | Kind::LogitScore => &[MODULE_CONFIG],
            Kind::Dense => &[MODULE_CONFIG, WEIGHTS_FILE],
            Kind::Normalize => &[],
        };
        files.extend(names.iter().map(|name| path.join(name).to_string_lossy().into_owned()));
    }
    Ok(files)
}

/// The modules after the model itself, in order. There are none if the folder lists none.
pub(super) fn read_modules(folder: &Path) -> Result<Vec<Module>, LoadError> {
    let read = |(kind, path): (Kind, PathBuf)| {
        let folder = folder.join(path);
        let config = &folder.join(MODULE_CONFIG);
        match kind {
            Kind::Pooling => {
                read_json::<PoolingKeys>(config)?.into_module().map_err(|cause| LoadError::new(config, cause))
            }
            Kind::Dense => {
                read_json::<DenseKeys>(config)?.into_module(folder).map_err(|cause| LoadError::new(config, cause))
            }
            Kind::Normalize => Ok(Module::Normalize),
            Kind::LogitScore => {
                let ScoreKeys { true_token_id, false_token_id } = read_json(config)?;
                Ok(Module::LogitScore { yes: true_token_id, no: false_token_id })
            }
        }
    };
    list(folder)?.into_iter().map(read).collect()
}

#[derive(Deserialize)]
struct PoolingKeys {
    /// One mode may stand for a list of one.
    pooling_mode: Option<Value>,
    include_prompt: Option<bool>,
    pooling_mode_cls_token: Option<bool>,
    pooling_mode_max_tokens: Option<bool>,
    pooling_mode_mean_tokens: Option<bool>,
    pooling_mode_mean_sqrt_len_tokens: Option<bool>,
    pooling_mode_weightedmean_tokens: Option<bool>,
    pooling_mode_lasttoken: Option<bool>,
}

impl PoolingKeys {
    fn into_module(self) -> Result<Module, String> {
        // The library joins the results of the old keys in this order.
        let old_keys = [
            (self.pooling_mode_cls_token, PoolingMode::Cls),
            (self.pooling_mode_max_tokens, PoolingMode::Max),
            (self.pooling_mode_mean_tokens, PoolingMode::Mean),
            (self.pooling_mode_mean_sqrt_len_tokens, PoolingMode::MeanSqrtLen),
            (self.pooling_mode_weightedmean_tokens, PoolingMode::WeightedMean),
            (self.pooling_mode_lasttoken, PoolingMode::LastToken),
        ];
        let old_modes = old_keys.into_iter().filter(|(is_set, _)| *is_set == Some(true)).map(|(_, mode)| mode);
        let modes = match self.pooling_mode {
            None => Ok(old_modes.collect()),
            Some(list @ Value::Array(_)) => Vec::deserialize(list),
            Some(mode) => PoolingMode::deserialize(mode).map(|mode| vec![mode]),
        };
        let mut modes = modes.map_err(|cause| format!("pooling_mode: {cause}"))?;
        if modes.is_empty() {
            modes.push(PoolingMode::Mean);
        }
        Ok(Module::Pooling { modes, includes_prompt: self.include_prompt.unwrap_or(true) })
    }
}

#[derive(Deserialize)]
struct DenseKeys {
    in_features: NonZeroU32,
    out_features: NonZeroU32,
    bias: Option<bool>,
    activation_function: Option<String>,
    use_residual: Option<bool>,
    module_input_name: Option<String>,
}

impl DenseKeys {
    fn into_module(self, folder: PathBuf) -> Result<Module, String> {
        if self.use_residual == Some(true) {
            return Err("use_residual is not supported".into());
        }
        if self.module_input_name.is_some_and(|name| name == "token_embeddings") {
            return Err("a dense layer on each token's embedding is not supported".into());
        }
        let name = self.activation_function.as_deref().unwrap_or("Tanh");
        let activation = match name.rsplit('.').next() {
            Some("Identity") => None,
            Some("Tanh") => Some(Nonlinearity::Tanh),
            Some("ReLU") => Some(Nonlinearity::Relu),
            Some("GELU") => Some(Nonlinearity::Gelu),
            Some("Sigmoid") => Some(Nonlinearity::Sigmoid),
            Some("SiLU") => Some(Nonlinearity::Silu),
            _ => {
                return Err(format!(
                    "the activation_function `{name}` is not supported; supported: Identity, Tanh, ReLU, GELU, Sigmoid, SiLU"
                ));
            }
        };
        let [inputs, outputs] = [self.in_features, self.out_features].map(|count| count.get() as usize);
        Ok(Module::Dense(DenseModule { folder, inputs, outputs, has_bias: self.bias.unwrap_or(true), activation }))
    }
}

#[derive(Deserialize)]
struct ScoreKeys {
    true_token_id: u32,
    false_token_id: Option<u32>,
}
