//! The GPU, its memory and its kernels, through the CUDA driver. Only this module touches `cudarc`.

mod card;
mod cublas;
mod launch;
mod memory;

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

use self::card::Card;
pub(super) use self::card::{driver_address, shows_gpu};
pub(super) use self::cublas::Cublas;
pub(super) use self::launch::{Graph, Grid, Launch};
pub(super) use self::memory::{Array, Pinned, Ptr};
use crate::DeviceError;

/// The registers that each thread of a kernel with `setmaxnreg` must start with. Its producer warpgroup goes down to 56
/// and its two consumers up to 224, and they wait for ever if the block does not have that many in all.
const REGISTERS_TO_SHARE: i32 = (56 + 2 * 224) / 3;

/// The most dynamic shared memory that attention asks for. Every GPU since Ampere lets a block have this much.
pub(super) const ATTENTION_SHARED_BYTES: usize = 96 << 10;

/// The architecture that a set of kernels is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// sm_80, whose PTX every later GPU takes too.
    Ampere,
    /// sm_90a, which only compute capability 9.0 takes.
    Hopper,
}

impl Target {
    /// The kernels that the first visible GPU can run, best first. This makes no context on the GPU.
    pub fn available() -> Result<Vec<Self>, DeviceError> {
        Ok(Card::find()?.targets())
    }

    /// The PTX of each module. The driver compiles it for the card, and caches the result.
    pub fn ptx(self) -> &'static [&'static str] {
        macro_rules! modules {
            ($target:literal: $($name:literal),*) => {
                &[$(include_str!(concat!(env!("OUT_DIR"), "/", $name, ".", $target, ".ptx"))),*]
            };
        }
        macro_rules! common_modules_and {
            ($target:literal: $($own:literal),*) => {
                modules!($target: $($own,)* "attention", "by_head", "columns", "convolution", "encoded", "experts",
                    "latent", "pick", "recurrence", "rows")
            };
        }
        match self {
            Self::Ampere => common_modules_and!("80": "gemm", "mxfp4"),
            Self::Hopper => common_modules_and!("90a": "gemm"),
        }
    }

    /// The most dynamic shared memory that a GEMM asks for.
    pub(super) fn shared_bytes(self) -> usize {
        match self {
            Self::Ampere => 64 << 10,
            Self::Hopper => 227 << 10,
        }
    }
}

pub(super) struct Gpu {
    stream: Arc<CudaStream>,
    kernels: HashMap<&'static str, CudaFunction>,
    pub(super) name: String,
    pub(super) target: Target,
    /// Whether a kernel may start before the last has ended.
    pub(super) early_launch: bool,
    pub(super) multiprocessors: usize,
}

impl Gpu {
    /// Opens the first visible GPU, and loads these kernels, or else the best that it can run.
    pub(super) fn open(target: Option<Target>, early_launch: bool) -> Result<Self, DeviceError> {
        let card = Card::find()?;
        let target = card.choose(target)?;
        let context = CudaContext::new(0).map_err(card::no_gpu)?;
        // SAFETY: all work goes on one stream, so no events are needed to order it.
        unsafe { context.disable_event_tracking() };

        let mut kernels = HashMap::new();
        for &ptx in target.ptx() {
            let module = context.load_module(Ptx::from_src(ptx))?;
            let has_dynamic_shared_memory = ptx.contains(".extern .shared");
            for (name, body) in ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('(')) {
                let kernel = module.load_function(name)?;
                if body.contains("setmaxnreg") {
                    check_registers(name, &kernel)?;
                }
                if has_dynamic_shared_memory {
                    let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    let bytes =
                        if name.starts_with("attention") { ATTENTION_SHARED_BYTES } else { target.shared_bytes() };
                    kernel.set_attribute(most, bytes as i32)?;
                }
                if target == Target::Hopper {
                    // Kernels can share a multiprocessor only if they divide its L1 cache and shared memory alike.
                    kernel
                        .set_attribute(CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
                }
                kernels.insert(name, kernel);
            }
        }
        let multiprocessors = context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // The default stream cannot be captured.
        let stream = context.new_stream()?;
        let early_launch = early_launch && target == Target::Hopper;
        Ok(Self { stream, kernels, name: card.to_string(), target, early_launch, multiprocessors })
    }

    /// Waits for all queued work.
    pub(super) fn synchronize(&self) -> Result<(), DeviceError> {
        Ok(self.stream.synchronize()?)
    }
}

/// The driver compiles the PTX itself, and may give a kernel fewer registers than the toolchain that built it did.
fn check_registers(name: &str, kernel: &CudaFunction) -> Result<(), DeviceError> {
    let registers = kernel.num_regs()?;
    if registers >= REGISTERS_TO_SHARE {
        return Ok(());
    }
    Err(DeviceError::Unsupported(format!(
        "the driver compiled {name} with {registers} registers, and it would hang with fewer than {REGISTERS_TO_SHARE}"
    )))
}

impl From<DriverError> for DeviceError {
    fn from(error: DriverError) -> Self {
        Self::Fault(format!("{error:?}"))
    }
}
