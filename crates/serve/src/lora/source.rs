//! One adapter on disk.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Context;

use crate::config::{Settings, check_adapter_name};
use crate::hub;

#[derive(Debug)]
pub(crate) struct AdapterSource {
    /// What replies and metrics call it.
    pub(crate) name: String,
    /// The folder or the hub id, as it was given.
    pub(super) given_path: String,
    pub(super) weights: WeightsKey,
}

/// Sources with equal keys share one copy of their weights in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct WeightsKey {
    /// Absolute, and with no links.
    pub(super) folder: PathBuf,
    version: Version,
}

/// Tells apart the times that one folder is read, since its files may change in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Version {
    /// Each adapter that is served has a number of its own.
    Served(u64),
    /// A request's `lora_int_id`.
    Requested(Option<i64>),
}

impl AdapterSource {
    /// An adapter to serve under `name`. `path` is a folder, or a hub id to download.
    pub(crate) async fn locate(name: &str, path: &str, settings: &Settings) -> anyhow::Result<Arc<Self>> {
        static SERVED: AtomicU64 = AtomicU64::new(0);
        let folder = hub::locate_adapter(path, settings).await?;
        let folder = folder.canonicalize().with_context(|| folder.display().to_string())?;
        let weights = WeightsKey { folder, version: Version::Served(SERVED.fetch_add(1, Ordering::Relaxed)) };
        Ok(Arc::new(Self { name: name.into(), given_path: path.into(), weights }))
    }

    /// An adapter that a request names by its folder. It is called after that folder, since the request's own name for it is
    /// the client's text, which must stay out of the metrics.
    pub(super) fn requested(folder: PathBuf, id: Option<i64>) -> Arc<Self> {
        let name = folder.file_name().and_then(|name| name.to_str()).filter(|name| check_adapter_name(name).is_ok());
        Arc::new(Self {
            name: name.unwrap_or("unnamed").into(),
            given_path: folder.to_string_lossy().into(),
            weights: WeightsKey { folder, version: Version::Requested(id) },
        })
    }
}
