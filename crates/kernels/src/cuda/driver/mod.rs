//! The GPU, its memory and its kernels, through the CUDA driver. Only this module touches `cudarc`.

mod cublas;
mod launch;
mod memory;

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

pub(super) use self::cublas::Cublas;
pub(super) use self::launch::{Graph, Grid, Launch};
pub(super) use self::memory::{Array, Pinned, Ptr};
use crate::DeviceError;

/// The driver that understands this PTX: CUDA 13.0.
const MIN_DRIVER: i32 = 13_000;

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
    /// The PTX of each module. The driver compiles it for the card, and caches the result.
    pub fn ptx(self) -> &'static [&'static str] {
        macro_rules! modules {
            ($target:literal: $($name:literal),*) => {
                &[$(include_str!(concat!(env!("OUT_DIR"), "/", $name, ".", $target, ".ptx"))),*]
            };
        }
        match self {
            Self::Ampere => modules!("80": "attention", "experts", "gemm", "mxfp4", "pick", "rows"),
            Self::Hopper => modules!("90a": "attention", "experts", "gemm", "pick", "rows"),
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
    pub(super) multiprocessors: usize,
}

impl Gpu {
    /// Opens the first visible GPU, and loads these kernels, or else the best that it can run.
    pub(super) fn open(target: Option<Target>) -> Result<Self, DeviceError> {
        let refuse = |why: String| Err(DeviceError::Unsupported(why));
        // SAFETY: it only tries to load the driver's library. Without one, any other call would panic.
        if !unsafe { sys::is_culib_present() } {
            return refuse("no NVIDIA driver (libcuda.so) was found".into());
        }
        // Asked first, since an old driver lacks functions that come later, and that too would panic.
        let mut version = 0;
        // SAFETY: the pointer is to an integer.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
        if version < MIN_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return refuse(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but 13.0 is needed (driver 580 or later)"
            ));
        }
        let context = match CudaContext::new(0) {
            Ok(context) => context,
            Err(error) => return refuse(format!("the NVIDIA driver opens no GPU: {error:?}")),
        };
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        if major < 8 {
            return refuse(format!(
                "the {name} has compute capability {major}.{minor}, but 8.0 (Ampere) or later is needed"
            ));
        }
        // SAFETY: all work goes on one stream, so no events are needed to order it.
        unsafe { context.disable_event_tracking() };

        let target = match (target, (major, minor) == (9, 0)) {
            (Some(Target::Hopper) | None, true) => Target::Hopper,
            (Some(Target::Hopper), false) => {
                return refuse(format!(
                    "Hopper's kernels need compute capability 9.0, and the {name} has {major}.{minor}"
                ));
            }
            _ => Target::Ampere,
        };
        let mut kernels = HashMap::new();
        for &ptx in target.ptx() {
            let module = context.load_module(Ptx::from_src(ptx))?;
            let has_dynamic_shared_memory = ptx.contains(".extern .shared");
            for name in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split('(').next()) {
                let kernel = module.load_function(name)?;
                if has_dynamic_shared_memory {
                    let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                    kernel.set_attribute(most, target.shared_bytes() as i32)?;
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
        Ok(Self { stream, kernels, name: format!("{name}, sm_{major}{minor}"), target, multiprocessors })
    }

    /// Waits for all queued work.
    pub(super) fn synchronize(&self) -> Result<(), DeviceError> {
        Ok(self.stream.synchronize()?)
    }
}

impl From<DriverError> for DeviceError {
    fn from(error: DriverError) -> Self {
        Self::Fault(format!("{error:?}"))
    }
}
