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
    /// The name that picks it.
    fn name(&self) -> &str;

    /// Starts it on the model in `folder`, which is a file if the model is in GGUF. This may block.
    fn start(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Arc<dyn Executor>>;

    /// The same for `hilt bench`. A backend that knows its machine's ceilings adds them.
    #[doc(hidden)]
    fn benchmark(&self, folder: &Path, settings: &Settings) -> anyhow::Result<Benchmark> {
        Ok(Benchmark::new(self.start(folder, settings)?, None))
    }

    /// For `hilt check`: how far each operation is from the reference, under the name of each device checked.
    fn check(&self) -> anyhow::Result<Vec<(String, Vec<Finding>)>> {
        bail!("the backend `{}` has no check", self.name())
    }

    /// For `hilt check --timings`: how fast it is, at real sizes or at `tiny` ones.
    fn timings(&self, _tiny: bool) -> anyhow::Result<Timings> {
        bail!("the backend `{}` has no timings; they are for `--backend cuda`", self.name())
    }

    /// Whether its executors serve embedding models and rerankers. If not, it is asked to generate with any model.
    fn can_pool(&self) -> bool {
        false
    }

    /// Whether it divides a model among devices as `tp_size` asks. If not, a size above 1 is refused.
    fn can_shard(&self) -> bool {
        false
    }

    /// The memory that its models would take theirs from. `None` if it does not know.
    #[doc(hidden)]
    fn free_memory(&self, _settings: &Settings) -> Option<FreeMemory> {
        None
    }

    /// A folder to serve in place of the default model, when the command line names none.
    fn default_model(&self) -> Option<PathBuf> {
        None
    }
}
