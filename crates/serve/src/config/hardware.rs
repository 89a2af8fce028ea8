//! What the models of one server share of its machine.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use hilt_executor::Turns;
use hilt_executor::kernels::Cpu;

/// Clones share it. A backend fills it in as its first model starts.
#[derive(Clone, Default)]
pub(crate) struct SharedHardware(Arc<Hardware>);

#[derive(Default)]
pub(crate) struct Hardware {
    /// Its threads are those of every model on the CPU. Two pools that spin would halve each other.
    pub(crate) cpu: Mutex<Option<Cpu>>,
    pub(crate) turns: Turns,
    /// What the GPU's start-up check found, which takes seconds, and cannot be repeated on a GPU in exclusive mode.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) gpu_check: OnceLock<Result<GpuCheck, String>>,
    /// The liveness of the model that is divided among GPUs, if there is one. The collectives of two could block each other for ever.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) divided_model: Mutex<Weak<()>>,
}

/// The kernels that passed, and why any better ones did not.
#[cfg(feature = "cuda")]
pub(crate) type GpuCheck = (hilt_executor::kernels::Target, Option<hilt_executor::Fallback>);
#[cfg(not(feature = "cuda"))]
pub(crate) type GpuCheck = std::convert::Infallible;

impl std::ops::Deref for SharedHardware {
    type Target = Hardware;

    fn deref(&self) -> &Hardware {
        &self.0
    }
}

impl fmt::Debug for SharedHardware {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SharedHardware")
    }
}
