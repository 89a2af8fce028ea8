//! One adapter on disk.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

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
    /// The digest of the weights that it was first read with. It keeps those, or fails.
    pub(super) digest: OnceLock<[u8; 32]>,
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
    /// For one that a request names, the size of each of its files and the time that it was changed.
    Requested([Option<(u64, SystemTime)>; 2]),
}

impl AdapterSource {
    /// An adapter to serve under `name`. `path` is a folder, or a hub id to download.
    pub(crate) async fn locate(name: &str, path: &str, settings: &Settings) -> anyhow::Result<Arc<Self>> {
        static SERVED: AtomicU64 = AtomicU64::new(0);
        let folder = hub::locate_adapter(path, settings).await?;
        let folder = folder.canonicalize().with_context(|| folder.display().to_string())?;
        let weights = WeightsKey { folder, version: Version::Served(SERVED.fetch_add(1, Ordering::Relaxed)) };
        Ok(Arc::new(Self { name: name.into(), given_path: path.into(), weights, digest: OnceLock::new() }))
    }

    /// An adapter that a request names by its folder. It is called after that folder, since the request's own name for it is
    /// the client's text, which must stay out of the metrics. This may block.
    pub(super) fn requested(folder: PathBuf) -> Arc<Self> {
        let stamps = ["adapter_config.json", "adapter_model.safetensors"].map(|file| {
            let metadata = folder.join(file).metadata().ok()?;
            Some((metadata.len(), metadata.modified().ok()?))
        });
        let name = folder.file_name().and_then(|name| name.to_str()).filter(|name| check_adapter_name(name).is_ok());
        Arc::new(Self {
            name: name.unwrap_or("unnamed").into(),
            given_path: folder.to_string_lossy().into(),
            weights: WeightsKey { folder, version: Version::Requested(stamps) },
            digest: OnceLock::new(),
        })
    }

    /// Whether it is the client that gave its folder.
    pub(crate) fn is_requested(&self) -> bool {
        matches!(self.weights.version, Version::Requested(_))
    }
}
