//! Finding a model's files, and downloading them into the cache that the Python client, `huggingface_hub`, uses too.

mod cache;
mod client;
mod config_only;
mod download;
mod fetch;
mod gguf_files;
mod gguf_names;
mod integrity;
mod locate;
mod needed;
mod preview;
mod repository;
mod retry;

pub(crate) use self::config_only::locate_config;
pub(crate) use self::locate::{ModelFiles, locate, locate_adapter};
