//! The adapters that requests to one model may name.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use hilt_protocol::openai::lora::LoraRequest;
use hilt_protocol::{ApiError, ErrorKind};

use super::allowed::AllowedFolders;
use super::source::AdapterSource;
use crate::config::{LoraSettings, Settings};

pub(crate) struct ServedAdapters {
    /// The adapters in the order they were added. Their names are unique.
    sources: Mutex<Vec<Arc<AdapterSource>>>,
    allowed_folders: AllowedFolders,
}

impl ServedAdapters {
    /// Locates the adapters that the settings name, and downloads any that are missing.
    pub(crate) async fn locate(lora: &LoraSettings, settings: &Settings) -> anyhow::Result<Self> {
        let served = Self { sources: Mutex::default(), allowed_folders: AllowedFolders::new(&lora.allowed_folders)? };
        for module in &lora.modules {
            let source = AdapterSource::locate(&module.name, &module.path, settings).await;
            let replaced = served.insert(source.with_context(|| format!("the adapter {}", module.name))?);
            ensure!(replaced.is_none(), "two adapters are named `{}`", module.name);
        }
        Ok(served)
    }

    pub(crate) fn all(&self) -> Vec<Arc<AdapterSource>> {
        self.sources().clone()
    }

    pub(crate) fn find(&self, name: &str) -> Option<Arc<AdapterSource>> {
        self.sources().iter().find(|source| source.name == name).cloned()
    }

    /// Adds an adapter, and returns the one with the same name that it replaced.
    pub(crate) fn insert(&self, source: Arc<AdapterSource>) -> Option<Arc<AdapterSource>> {
        let mut sources = self.sources();
        if let Some(old) = sources.iter_mut().find(|old| old.name == source.name) {
            return Some(std::mem::replace(old, source));
        }
        sources.push(source);
        None
    }

    pub(crate) fn remove(&self, name: &str) -> Option<Arc<AdapterSource>> {
        self.sources().extract_if(.., |source| source.name == name).next()
    }

    /// The adapter that a `lora_request` means. This may block.
    pub(crate) fn resolve(&self, request: &LoraRequest) -> Result<Arc<AdapterSource>, ApiError> {
        let name = request.lora_name.as_deref().unwrap_or_default();
        let Some(path) = request.path() else {
            let unknown = ApiError::invalid("lora_request.lora_name", format!("there is no adapter `{name}`"));
            return self.find(name).ok_or(ApiError { kind: ErrorKind::NotFound, ..unknown });
        };
        let is_at_path = |source: &Arc<AdapterSource>| source.given_path == path || source.weights.folder == *path;
        let served = self.find(name).into_iter().chain(self.all()).find(is_at_path);
        let requested = || Some(AdapterSource::requested(self.allowed_folders.resolve(path)?));
        served.or_else(requested).ok_or_else(|| {
            let cause =
                "it must be the path of an adapter that is served, or a folder in this server's lora_config.lora_dir";
            ApiError::invalid("lora_request.lora_path", cause)
        })
    }

    fn sources(&self) -> MutexGuard<'_, Vec<Arc<AdapterSource>>> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
