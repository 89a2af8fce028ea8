//! A model folder in the Hugging Face layout, and the decoder graph that runs it.

mod architecture;
mod checkpoint;
mod config;
mod cost;
mod decoder;
mod files;
mod json;
mod loader;
mod preset;
mod rope;
mod shards;
mod synthetic;

use architecture::Architecture;
pub(crate) use checkpoint::Checkpoint;
pub use config::{ExpertsConfig, LayerConfig, ModelConfig};
#[doc(hidden)]
pub use cost::Cost;
pub(crate) use decoder::{Decoder, Workspace};
pub use files::{LoadError, read_json, read_optional_json, read_text};
pub use preset::Preset;
pub use shards::{WEIGHTS_FILE, WEIGHTS_INDEX, check_safetensors, is_index, shard_files, weights_candidates};
pub(crate) use synthetic::check_synthetic_models;
