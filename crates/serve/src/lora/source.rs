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
    /// The adapter's name in replies and metrics.
    pub(crate) name: String,
    /// The folder or the hub id, as it was given.
    pub(super) given_path: String,
    pub(super) weights: WeightsKey,
    /// The digest of the adapter's weights when first read. A later read fails if the weights differ.
    pub(super) digest: OnceLock<[u8; 32]>,
}

/// Sources with equal keys share one copy of their weights in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct WeightsKey {
    /// Absolute, and with no links.
    pub(super) folder: PathBuf,
    version: Version,
}

/// Distinguishes separate reads of the same folder, since its files may change in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Version {
    /// A unique number for each served adapter.
    Served(u64),
    /// For an adapter that a request names by path: the size and modification time of each of its files.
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

    /// An adapter that a request names by path. It is named after its folder, since the request's name for it is
    /// client-supplied text that must stay out of the metrics. This may block.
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

    /// Whether the adapter's folder came from a client's request.
    pub(crate) fn is_requested(&self) -> bool {
        matches!(self.weights.version, Version::Requested(_))
    }
}
