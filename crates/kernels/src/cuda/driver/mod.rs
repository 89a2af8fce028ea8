//! The GPU, its memory and its kernels, through the CUDA driver. Only this module touches `cudarc`.

mod card;
mod cublas;
mod launch;
mod memory;
mod nccl;

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError};
use cudarc::nvrtc::Ptx;

use self::card::Card;
pub(super) use self::card::{count_gpus, driver_address, shows_gpu};
pub(super) use self::cublas::Cublas;
pub(super) use self::launch::{Graph, Grid, Launch, Output};
pub(super) use self::memory::{Array, Pinned, Ptr};
pub(super) use self::nccl::{Collective, Communicator};
use crate::DeviceError;

/// The registers that each thread of a kernel with `setmaxnreg` must start with. The producer warpgroup goes down to 72
/// and the two consumers go up to 216, and they deadlock if the block does not have that many in total.
const REGISTERS_TO_SHARE: i32 = (72 + 2 * 216) / 3;

/// The most dynamic shared memory that attention on `mma` asks for. Every GPU since Ampere lets a block have this much.
pub(super) const ATTENTION_SHARED_BYTES: usize = 96 << 10;

/// Includes a built file for each of an architecture's own modules, and then for each common module.
macro_rules! modules {
    ($include:ident, $ending:literal: $($own:literal),*) => {
        modules!(@each $include, $ending: $($own,)* "adapters", "bidirectional", "by_head", "columns", "convolution", "decode", "merge", "encoded",
            "encoder", "experts", "latent", "pick", "prefill", "ranks", "recurrence", "rows", "vision")
    };
    (@each $include:ident, $ending:literal: $($name:literal),*) => {
        &[$($include!(concat!(env!("OUT_DIR"), "/", $name, ".", $ending))),*]
    };
}

macro_rules! hopper_modules {
    ($include:ident, $ending:literal) => {
        modules!($include, $ending: "attention", "embed", "gemm_floats", "gemm_fp4", "gemm_integers", "reorder")
    };
}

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
        Ok(Card::find(0)?.targets())
    }

    /// The PTX of each module. The driver compiles Ampere's for the card, and caches the result.
    pub fn ptx(self) -> &'static [&'static str] {
        static AMPERE: &[&str] = modules!(include_str, "80.ptx": "gemm", "mxfp4");
        static HOPPER: &[&str] = hopper_modules!(include_str, "90a.ptx");
        match self {
            Self::Ampere => AMPERE,
            Self::Hopper => HOPPER,
        }
    }

    /// The machine code of each module, in the same order. Only Hopper's kernels are for one kind of GPU.
    fn machine_code(self) -> &'static [&'static [u8]] {
        static HOPPER: &[&[u8]] = hopper_modules!(include_bytes, "90a.cubin");
        match self {
            Self::Ampere => &[],
            Self::Hopper => HOPPER,
        }
    }

    /// The most dynamic shared memory that any other kernel asks for.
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
    /// Its place among the visible GPUs.
    pub(super) ordinal: usize,
    /// Set if it is one of several ranks.
    pub(super) communicator: Option<Arc<Communicator>>,
    pub(super) name: String,
    pub(super) target: Target,
    /// Whether a kernel may start before the previous one has ended (programmatic dependent launch).
    pub(super) early_launch: bool,
    pub(super) multiprocessors: usize,
}

impl Gpu {
    /// Opens a visible GPU, and loads these kernels, or else the best that it can run.
    pub(super) fn open(ordinal: usize, target: Option<Target>, early_launch: bool) -> Result<Self, DeviceError> {
        let card = Card::find(ordinal)?;
        let target = card.choose(target)?;
        let context = CudaContext::new(ordinal).map_err(card::no_gpu)?;
        // SAFETY: all work goes on one stream, so no events are needed to order it.
        unsafe { context.disable_event_tracking() };

        let mut kernels = HashMap::new();
        for (index, &ptx) in target.ptx().iter().enumerate() {
            // Machine code saves a minute of compiling at the first start. The simulator takes only PTX.
            let compiled = target.machine_code().get(index).map(|&code| Ptx::from_binary(code.into()));
            let module = match compiled.map(|code| context.load_module(code)) {
                None | Some(Err(DriverError(CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU))) => {
                    context.load_module(Ptx::from_src(ptx))?
                }
                Some(loaded) => loaded?,
            };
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
        Ok(Self {
            stream,
            kernels,
            ordinal,
            communicator: None,
            name: card.to_string(),
            target,
            early_launch,
            multiprocessors,
        })
    }

    /// Lets a peer use this GPU's memory, where the two have a direct link.
    ///
    /// Within one process NCCL may read and write a peer's buffers directly. They come from the driver's pool, which no peer can reach by default.
    pub(super) fn open_memory_to(&self, peer: &Self) -> Result<(), DeviceError> {
        let [own, peer] = [self, peer].map(|gpu| gpu.stream.context().cu_device());
        let access = sys::CUmemAccessDesc {
            location: sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: peer },
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut has_link = 0;
        let mut pool = std::ptr::null_mut();
        // SAFETY: each pointer is to one value of the type that the driver expects.
        unsafe {
            sys::cuDeviceCanAccessPeer(&raw mut has_link, peer, own).result()?;
            if has_link != 0 {
                sys::cuDeviceGetDefaultMemPool(&raw mut pool, own).result()?;
                sys::cuMemPoolSetAccess(pool, &raw const access, 1).result()?;
            }
        }
        Ok(())
    }

    /// Waits for all queued work.
    pub(super) fn synchronize(&self) -> Result<(), DeviceError> {
        Ok(self.stream.synchronize()?)
    }
}

/// A driver that compiles the PTX itself may give a kernel fewer registers than the toolchain that built it did.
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
