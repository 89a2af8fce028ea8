//! The trait that every backend implements.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use hilt_executor::benchmark::Benchmark;
use hilt_executor::kernels::check::Finding;
use hilt_executor::{Executor, Timings};

use crate::config::Settings;

/// How much memory a device has left.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct FreeMemory {
    pub(crate) bytes: usize,
    pub(crate) is_on_gpu: bool,
}

/// Starts an executor. `--backend` picks one by name.
pub trait Backend: Send + Sync {
    /// The name that `--backend` selects this backend by.
    fn name(&self) -> &str;

    /// Starts an executor for the model in `folder`, which is a file path for a GGUF model. This may block.
    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>>;

    /// Starts an executor for `hilt bench`. A backend that knows its machine's peak performance also reports that.
    #[doc(hidden)]
    fn benchmark(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Benchmark> {
        Ok(Benchmark::new(self.start(folder, settings)?, None))
    }

    /// For `hilt check`: each operation's deviation from the reference implementation, grouped by device name.
    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        bail!("the backend `{}` has no check", self.name())
    }

    /// For `hilt check --timings`: measures the backend's speed, at realistic sizes or at `tiny` ones.
    fn timings(&self, _tiny: bool) -> anyhow::Result<Timings> {
        bail!("the backend `{}` has no timings; they are for `--backend cuda`", self.name())
    }

    /// Whether the backend can serve embedding models and rerankers. If not, every model is loaded for generation.
    fn can_pool(&self) -> bool {
        false
    }

    /// Whether the backend can shard a model across devices as `tp_size` requests. If not, a size above 1 is rejected.
    fn can_shard(&self) -> bool {
        false
    }

    /// The free memory of the device that this backend loads models on, or `None` if unknown.
    #[doc(hidden)]
    fn free_memory(&self, _settings: &Settings) -> Option<FreeMemory> {
        None
    }

    /// The folder to serve in place of the default model when the command line names none.
    fn default_model(&self) -> Option<PathBuf> {
        None
    }
}
