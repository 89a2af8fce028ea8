//! A stand-in CUDA driver that interprets PTX, so that the kernels which ship can be run without a GPU.
//!
//! It is stricter than hardware. Any of these is an error that names the line of PTX:
//!
//! - an access out of bounds or out of alignment, or a launch beyond the device's limits;
//! - shared memory read before the wait for its asynchronous copy, or raced over by two warps;
//! - a deadlock, or a kernel that never ends;
//! - an instruction or modifier that it does not know.
//!
//! Fresh memory and registers hold NaN. It cannot show speed, the driver's own compiler, the exact rounding of tensor
//! cores and approximate functions, races within a warp, or races between blocks, which it runs one after another.

mod driver;
mod machine;
mod memory;
mod ptx;

use std::sync::OnceLock;

pub use machine::Launch;
pub use memory::Global;
pub use ptx::{Kernel, Module};

/// Makes this process's CUDA driver the simulator. It must come before any use of CUDA.
///
/// `HILT_CUDA_SIM` sets what it poses as, for example `memory_mib=64,driver=12040,capability=75,devices=0`.
/// `fail_launch=N` makes the Nth launch fault.
pub fn install() -> Result<(), String> {
    static LIBRARY: OnceLock<Result<libloading::Library, String>> = OnceLock::new();
    let load = || {
        // Cargo leaves a dependency's library in `deps`, where tests are, and binaries are one folder up.
        let program = std::env::current_exe().map_err(|error| error.to_string())?;
        let files = ["deps/libhilt_cuda_sim.so", "libhilt_cuda_sim.so"].map(|name| program.with_file_name(name));
        let file =
            files.into_iter().find(|file| file.exists()).ok_or("libhilt_cuda_sim.so is not beside this program")?;
        // SAFETY: it is this crate, which runs nothing when loaded, and it is never unloaded.
        #[allow(unsafe_code)]
        unsafe { libloading::Library::new(file) }.map_err(|error| error.to_string())
    };
    LIBRARY.get_or_init(load).as_ref().map(|_| ()).map_err(Clone::clone)
}
