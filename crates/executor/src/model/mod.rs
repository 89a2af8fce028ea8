//! A model, from a folder in the Hugging Face layout or from a GGUF file, and the decoder that runs it.
//!
//! A model goes through three steps, which know little of each other:
//!
//! 1. Its file in `families` turns `config.json` into a `ModelSpec`, which describes each layer. A GGUF
//!    file's settings are restated as such a config first.
//! 2. `checkpoint` gives its tensors by name, whatever files they are in.
//! 3. `layers` load the tensors that the spec calls for onto a device, and compute with them. `decoder` is the loop
//!    over those layers.
//!
//! `shard` says which part of each layer a rank has, where several devices run one model.
//!
//! `draft_head` describes an MTP or Eagle3 head, which the decoder loads and runs beside the model.
//!
//! `vision_spec` describes a vision encoder, whose layers are in `layers` too.
//!
//! `adapter` reads LoRA adapters, for the modules that the layers have listed.
//!
//! `pooling` reads the folder of an embedding model or a reranker. Its backbone is a decoder, or an encoder that `encoder_spec` describes.

mod adapter;
mod checkpoint;
mod config;
mod cost;
mod decoder;
mod digest;
mod draft_head;
mod encoder_spec;
mod families;
mod gguf_config;
mod hf_config;
mod inert_keys;
mod layers;
mod open;
mod operations;
mod parameters;
mod pooling;
mod preset;
mod rope;
mod selection;
mod shard;
pub(crate) mod spec;
mod vision_spec;

pub(crate) use self::adapter::{AdapterReader, AdapterTargets, AdapterWeights};
pub(crate) use self::checkpoint::Checkpoint;
pub use self::checkpoint::{
    QUANTIZATION_FILES, WEIGHTS_FILE, WEIGHTS_INDEX, check_safetensors, is_index, shard_files, text_shard_files,
    weights_candidates,
};
pub use self::config::{ExpertsConfig, LayerConfig, ModelConfig};
#[doc(hidden)]
pub use self::cost::Cost;
pub(crate) use self::decoder::{Decoder, DecoderOptions, Step, Workspace};
pub(crate) use self::digest::digest;
#[doc(hidden)]
pub use self::draft_head::check_eagle3_config;
pub(crate) use self::draft_head::{DraftVocab, HeadSpec};
pub(crate) use self::layers::{
    CachePlace, Encoder, HeadStep, HiddenSource, ImageEmbeddings, ImageProgress, ImageRows, Lane, TowerLimits,
    VisionTower, WeightTotals,
};
pub(crate) use self::open::open;
pub(crate) use self::parameters::{Parameters, StoredBits};
pub(crate) use self::pooling::{Backbone, PoolingHead, PoolingModel};
#[doc(hidden)]
pub use self::pooling::{MODULES_FILE, SETTINGS_FILES, check_config, module_files, normalize};
pub use self::preset::Preset;
pub(crate) use self::shard::Shard;
pub(crate) use self::spec::ModelSpec;
pub(crate) use self::vision_spec::VisionSpec;
pub use crate::files::{LoadError, read_json, read_optional_json, read_text};
