//! A stand-in CUDA driver that interprets PTX, so that the kernels which ship can be run without a GPU.
//!
//! It is stricter than hardware. Any of these is an error that names the line of PTX:
//!
//! - an access out of bounds or out of alignment, or a launch beyond the device's limits;
//! - shared memory read before the wait for its asynchronous copy, or raced over by two warps;
//! - a `wgmma` whose registers or shared memory are used before its wait, or that lacks its fence or a proxy fence;
//! - a tensor map that the driver's documentation forbids, or a call that is not allowed during a graph's capture;
//! - a kernel that starts early, and touches what earlier ones may still be using;
//! - memory or a stream of another GPU;
//! - collectives that differ between ranks in their order, their size or their capture, or a result that another stream reads too early;
//! - a deadlock, or a kernel that never ends;
//! - an instruction or modifier that it does not know.
//!
//! Fresh memory and registers hold NaN. It cannot show speed, the driver's own compiler, the exact rounding of tensor
//! cores and approximate functions, races within a warp, or races between blocks, which it runs one after another.

mod driver;
mod e4m3;
mod machine;
mod memory;
mod ptx;
mod settings;
mod tensor_map;

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL};
pub use machine::Launch;
pub use memory::Global;
pub use ptx::{Kernel, Module};
pub use tensor_map::TensorMap;

/// What one stream has run.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counters {
    /// Kernels, in graphs or not.
    pub launches: u64,
    /// Graphs.
    pub graph_launches: u64,
    /// Graphs that were captured on it.
    pub graph_captures: u64,
    /// Times that the host waited for work that had not run.
    pub round_trips: u64,
    /// Those after which no kernel was left in the queue, so that a GPU would idle until the host gave it more.
    pub drains: u64,
    /// What the kernels read from or wrote to global memory, as if there were no cache.
    pub bytes: u64,
    /// What was copied from the host.
    pub uploaded: u64,
    /// NCCL's all-reduces.
    pub all_reduces: u64,
    /// NCCL's all-gathers.
    pub all_gathers: u64,
}

/// Makes this process's CUDA driver the simulator. It must come before any use of CUDA.
///
/// `HILT_CUDA_SIM` sets what it poses as, for example `memory_mib=64,driver=12040,capability=90,devices=0`.
/// `fail_launch=N` makes the Nth launch fault, and `run_kernels=0` skips them all. `refuse_graphs=1` and
/// `refuse_tensor_maps=1` fail those calls. `fail_kernel=NAME`, `hang_kernel=NAME` and `crash_kernel=NAME` make the kernels
/// whose names start so fault, hang or end the process. `fail_early_launch=1` makes early launches fault, and
/// `registers=N` is how many registers each kernel is said to have.
///
/// There are 8 GPUs unless `devices` says otherwise, and a stand-in NCCL. `nccl=N` sets its version code, and `nccl=0` takes it away.
/// `hang_launch=N` makes a GPU's Nth launch hang, and `faulty_device=N` keeps the faults of launches and graphs to that GPU.
///
/// `HILT_CUDA_SIM_PLANT=FROM=>TO` plants a bug, by replacing that text in all PTX as it loads.
pub fn install() -> Result<(), String> {
    library().map(drop)
}

/// The counters of the last stream that this thread made on the first GPU, whichever thread has used it since.
pub fn counters() -> Result<Counters, String> {
    counters_on(0)
}

/// The same on any GPU.
#[allow(unsafe_code)]
pub fn counters_on(gpu: usize) -> Result<Counters, String> {
    let mut counters = Counters::default();
    // SAFETY: `driver` exports it with this type.
    unsafe {
        let read = library()?.get::<unsafe extern "C" fn(*mut Counters, usize) -> c_int>(b"hiltSimCounters");
        read.map_err(|error| error.to_string())?(&raw mut counters, gpu);
    }
    Ok(counters)
}

/// How many times every block of this kernel has gone round all the stages of its pipeline, in a launch with a block for
/// every multiprocessor. It is the best such launch on the stream that [`counters`] is about.
#[allow(unsafe_code)]
pub fn pipeline_laps(kernel: &CStr) -> Result<u32, String> {
    let mut laps = 0;
    // SAFETY: `driver` exports it with this type.
    unsafe {
        let read = library()?.get::<unsafe extern "C" fn(*mut u32, *const c_char) -> c_int>(b"hiltSimPipelineLaps");
        read.map_err(|error| error.to_string())?(&raw mut laps, kernel.as_ptr());
    }
    Ok(laps)
}

/// For the last launch of this kernel on that stream: the bytes of global memory that its busiest block moved, and the mean of
/// all its blocks.
#[allow(unsafe_code)]
pub fn block_traffic(kernel: &CStr) -> Result<[u64; 2], String> {
    let mut bytes = [0; 2];
    // SAFETY: `driver` exports it with this type.
    unsafe {
        let read =
            library()?.get::<unsafe extern "C" fn(*mut [u64; 2], *const c_char) -> c_int>(b"hiltSimBlockTraffic");
        read.map_err(|error| error.to_string())?(&raw mut bytes, kernel.as_ptr());
    }
    Ok(bytes)
}

/// The driver's state is in the copy of this crate that is loaded under the driver's name.
fn library() -> Result<&'static Library, String> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let load = || {
        // Cargo leaves a dependency's library in `deps`, where tests are, and binaries are one folder up.
        let program = std::env::current_exe().map_err(|error| error.to_string())?;
        let files = ["deps/libhilt_cuda_sim.so", "libhilt_cuda_sim.so"].map(|name| program.with_file_name(name));
        let file =
            files.into_iter().find(|file| file.exists()).ok_or("libhilt_cuda_sim.so is not beside this program")?;
        // Hilt looks for NCCL among the process's global symbols before it looks for the library.
        let scope = if settings::Settings::read().nccl == 0 { RTLD_LOCAL } else { RTLD_GLOBAL };
        // SAFETY: it is this crate, which runs nothing when loaded, and it is never unloaded.
        #[allow(unsafe_code)]
        unsafe { Library::open(Some(file), RTLD_LAZY | scope) }.map_err(|error| error.to_string())
    };
    LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
}
