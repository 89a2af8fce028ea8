//! The hardware state that all models of a server share.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use hilt_executor::Turns;
use hilt_executor::kernels::Cpu;

/// A shared handle to the hardware state. A backend initializes the state when its first model starts.
#[derive(Clone, Default)]
pub(crate) struct SharedHardware(Arc<Hardware>);

#[derive(Default)]
pub(crate) struct Hardware {
    /// The thread pool shared by every model on the CPU. Two pools of spinning threads would halve each other's speed.
    pub(crate) cpu: Mutex<Option<Cpu>>,
    pub(crate) turns: Turns,
    /// The cached result of the GPU's start-up check, which takes seconds and cannot be repeated on a GPU in exclusive
    /// mode.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) gpu_check: OnceLock<Result<GpuCheck, String>>,
    /// Alive while a model is sharded across GPUs. Only one may be, since the collectives of two models could deadlock.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) divided_model: Mutex<Weak<()>>,
}

/// The kernel target that passed the check, and the reason any better targets failed.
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
