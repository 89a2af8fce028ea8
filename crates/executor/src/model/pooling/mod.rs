//! A model that gives one vector for each input: an embedding model, a reranker or another classifier.
//!
//! It consists of a backbone (an encoder or a decoder) and a head that pools the backbone's hidden states. A model's
//! folder is interpreted as sentence-transformers would interpret it.

mod head;
mod load_head;
mod modules;
mod task;

use std::path::{Path, PathBuf};

use hilt_kernels::{Dtype, Heads, Quantization};
use serde::Deserialize;
use serde_json::{Map, Value};

pub(crate) use self::head::PoolingHead;
pub use self::head::normalize;
pub use self::modules::{MODULES_FILE, SETTINGS_FILES, module_files};
use self::task::Identity;
use super::checkpoint::Checkpoint;
use super::config::ModelConfig;
use super::encoder_spec::EncoderSpec;
use super::open::open;
use super::spec::{MixerSpec, ModelSpec};
use crate::Task;
use crate::files::{LoadError, json, read_json};

pub(crate) enum Backbone {
    Encoder(EncoderSpec),
    Decoder(ModelSpec),
}

/// What a folder's settings say. No weights have been read.
pub(crate) struct PoolingModel {
    folder: PathBuf,
    pub(crate) task: Task,
    pub(crate) backbone: Backbone,
    /// The longest input that it was published for, and has positions for.
    pub(crate) max_len: usize,
    /// Whether its architecture ends in a layer with one output for each label.
    is_classifier: bool,
    labels: usize,
    padding_token: Option<u32>,
}

#[derive(Deserialize)]
struct Keys {
    id2label: Option<Map<String, Value>>,
    num_labels: Option<u32>,
    /// Some files write -1 for none.
    pad_token_id: Option<i32>,
    use_bidirectional_attention: Option<bool>,
}

/// Refuses a `config.json` that Hilt can serve for no task. It reads no other file of the model's but those about quantization.
pub fn check_config(folder: &Path) -> Result<(), LoadError> {
    read_backbone(folder, &read_json(&folder.join("config.json"))?).map(drop)
}

fn read_backbone(folder: &Path, config: &Map<String, Value>) -> Result<Backbone, LoadError> {
    let model_type = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    match EncoderSpec::read(model_type, config) {
        Some(spec) => spec.map(Backbone::Encoder).map_err(|cause| LoadError::new(&folder.join("config.json"), cause)),
        None => Ok(Backbone::Decoder(ModelConfig::read(folder)?.into_original())),
    }
}

impl PoolingModel {
    /// Unless another task is `wanted`, a plain decoder is read as an embedding model.
    pub(crate) fn read(folder: &Path, wanted: Option<Task>) -> Result<Self, LoadError> {
        let task = Task::of(folder, wanted.filter(|&task| task != Task::Generate).or(Some(Task::Embed)))?;
        let file = &folder.join("config.json");
        let fault = |cause: String| LoadError::new(file, cause);
        let config = read_json(file)?;
        let mut backbone = read_backbone(folder, &config)?;
        let keys: Keys = json::from_object(&config).map_err(fault)?;
        match &mut backbone {
            Backbone::Decoder(spec) => check_decoder(spec, &keys).map_err(fault)?,
            // Rerankers keep f32: in 16 bits a logit moves by a few thousandths, which would show in a score's third
            // digit. An embedding's cosine similarity changes only in its sixth digit.
            Backbone::Encoder(spec) => spec.keeps_f32 = task == Task::Rerank,
        }
        let labels = keys.id2label.map(|labels| labels.len()).or(keys.num_labels.map(|count| count as usize));
        let mut model = Self {
            folder: folder.into(),
            task,
            backbone,
            max_len: usize::MAX,
            is_classifier: json::from_object::<Identity>(&config).map_err(fault)?.is_classifier(),
            labels: labels.unwrap_or(2).max(1),
            padding_token: keys.pad_token_id.and_then(|id| u32::try_from(id).ok()),
        };
        model.max_len = modules::stated_max_len(folder)?.unwrap_or(usize::MAX).min(model.context());
        Ok(model)
    }

    /// Opens its weights.
    pub(crate) fn open(&mut self) -> Result<Checkpoint, LoadError> {
        let Backbone::Decoder(spec) = &mut self.backbone else { return Checkpoint::in_folder(&self.folder) };
        let (as_stored, checkpoint) = open(&self.folder)?;
        *spec = as_stored;
        Ok(checkpoint)
    }

    /// About how many bytes its weights take on a device.
    pub(crate) fn weight_bytes(&self, quantization: Quantization) -> Result<usize, LoadError> {
        let checkpoint = Checkpoint::in_folder(&self.folder)?;
        let Backbone::Encoder(spec) = &self.backbone else { return Ok(checkpoint.loaded_bytes(quantization)) };
        // An encoder's token embeddings are always in f32, and the checkpoint counts them at a byte each or more.
        Ok(checkpoint.loaded_bytes(quantization) + spec.vocab.saturating_mul(spec.hidden * (Dtype::F32.size() - 1)))
    }

    /// The longest input that it has positions for.
    fn context(&self) -> usize {
        match &self.backbone {
            Backbone::Encoder(spec) => spec.context,
            Backbone::Decoder(spec) => spec.context,
        }
    }

    pub(crate) fn hidden(&self) -> usize {
        match &self.backbone {
            Backbone::Encoder(spec) => spec.hidden,
            Backbone::Decoder(spec) => spec.hidden,
        }
    }

    pub(crate) fn intermediate(&self) -> usize {
        match &self.backbone {
            Backbone::Encoder(spec) => spec.intermediate,
            Backbone::Decoder(spec) => spec.nominal_intermediate,
        }
    }

    pub(crate) fn vocab(&self) -> usize {
        match &self.backbone {
            Backbone::Encoder(spec) => spec.vocab,
            Backbone::Decoder(spec) => spec.vocab,
        }
    }

    pub(crate) fn heads(&self) -> Heads {
        match &self.backbone {
            Backbone::Encoder(spec) => {
                let attention = spec.attention();
                Heads { query: attention.heads, kv: attention.heads, dim: attention.dim }
            }
            Backbone::Decoder(spec) => spec.first_cache().heads,
        }
    }
}

/// Refuses a decoder that cannot be used for pooling. All its layers reuse a single KV layer, so they must all have the
/// same kind of KV.
fn check_decoder(spec: &ModelSpec, keys: &Keys) -> Result<(), String> {
    if keys.use_bidirectional_attention == Some(true) {
        return Err(format!(
            "a decoder with bidirectional attention is not supported; the encoders that are: {}",
            EncoderSpec::model_types()
        ));
    }
    let heads = spec.first_cache().heads;
    let is_plain = spec.layers.iter().all(|layer| {
        layer.shared_cache().is_none()
            && matches!(&layer.mixer, MixerSpec::Attention(attention) if attention.heads == heads)
    });
    if !is_plain || spec.per_layer_embeddings.is_some() || spec.short_context().is_some() {
        return Err("a decoder can embed or rerank only if all its layers have plain attention with the same heads, as Qwen3's do".into());
    }
    Ok(())
}
