//! A model folder in the Hugging Face layout, and the decoder graph that runs it.

mod architecture;
mod checkpoint;
mod config;
mod cost;
mod decoder;
mod files;
mod loader;
mod preset;
mod rope;
mod synthetic;

use architecture::Architecture;
pub(crate) use checkpoint::Checkpoint;
pub use checkpoint::{WEIGHTS_FILE, WEIGHTS_INDEX, shard_files};
pub use config::{ExpertsConfig, LayerConfig, ModelConfig};
#[doc(hidden)]
pub use cost::Cost;
pub(crate) use decoder::{Decoder, Workspace};
pub use files::{LoadError, read_json, read_optional_json, read_text};
pub use preset::Preset;
pub(crate) use synthetic::check_synthetic_models;
