//! NCCL, which carries the collectives between GPUs. It is loaded only when a model has several ranks.
//!
//! cudarc's bindings are not used, since they do not look for `libnccl.so.2`, which is the only name in NVIDIA's wheel.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use half::bf16;
use libloading::os::unix::Library;

use super::Ptr;
use crate::DeviceError;

const LIBRARY: &str = "libnccl.so.2";
/// Version 2.10, which brought bf16. Capturing in graphs came just before.
const MIN_VERSION: c_int = 21_000;

type ncclResult_t = c_int;
type ncclDataType_t = c_int;
type ncclRedOp_t = c_int;
type ncclComm_t = *mut c_void;
type cudaStream_t = CUstream;
type size_t = usize;
type Int = c_int;
type MutInt = *mut c_int;
type ConstInt = *const c_int;
type ConstChar = *const c_char;
type MutComm = *mut ncclComm_t;
type MutVoid = *mut c_void;
type ConstVoid = *const c_void;

macro_rules! nccl_api {
    ($(const $constant:ident: $kind:ty = $value:expr;)* --- $(fn $name:ident($($argument:ident: $of:ty),*) -> $output:ty;)*) => {
        $(const $constant: $kind = $value;)*

        struct Nccl {
            $($name: unsafe extern "C" fn($($argument: $of),*) -> $output,)*
            /// It is never unloaded.
            _library: Library,
        }

        impl Nccl {
            fn find_in(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: each function has the type that `nccl.h` gives it.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library }) }
            }
        }
    };
}
include!("nccl_api.rs");

impl Nccl {
    fn get() -> Result<&'static Self, DeviceError> {
        static LOADED: OnceLock<Result<Nccl, String>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(|cause| DeviceError::Unsupported(cause.clone()))
    }

    fn load() -> Result<Self, String> {
        // A program that embeds Hilt may have NCCL already, and so does the simulator.
        let loaded = Self::find_in(Library::this()).or_else(|_| {
            // SAFETY: loading NCCL runs nothing but its own initializers.
            unsafe { Library::new(LIBRARY) }.and_then(Self::find_in)
        });
        let nccl = loaded.map_err(|error| {
            let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            format!("several GPUs need NCCL, which could not be loaded ({cause}); install it, or put its folder in LD_LIBRARY_PATH")
        })?;
        let mut version = 0;
        // SAFETY: the pointer is to an integer.
        let result = unsafe { (nccl.ncclGetVersion)(&raw mut version) };
        if result != ncclSuccess || version < MIN_VERSION {
            return Err(format!("NCCL has the version code {version}, but 2.10 or later is needed"));
        }
        Ok(nccl)
    }

    fn check(&self, call: &str, result: ncclResult_t) -> Result<(), DeviceError> {
        if result == ncclSuccess {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any code.
        let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(result)) }.to_string_lossy();
        Err(DeviceError::Fault(format!("{call} failed: {cause}")))
    }
}

/// A collective operation. Every rank must queue the same ones in the same order. Both kinds work in place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Collective {
    /// Sums this many numbers.
    AllReduce(Ptr<bf16>, usize),
    /// The array has this many numbers for each rank in turn. Each rank gives its own, and gets the others.
    AllGather(Ptr<f32>, usize),
}

/// One GPU's end of a communicator.
pub(crate) struct Communicator {
    nccl: &'static Nccl,
    rank: usize,
    /// `None` once it has been aborted. NCCL allows only one thread at a time to use it.
    handle: Mutex<Option<Handle>>,
}

struct Handle(ncclComm_t);

// SAFETY: any thread may use a communicator.
unsafe impl Send for Handle {}

impl Communicator {
    /// Fails unless NCCL can be loaded.
    pub(crate) fn check_library() -> Result<(), DeviceError> {
        Nccl::get().map(drop)
    }

    /// The ends of a new communicator between the GPUs with these ordinals.
    pub(crate) fn between(ordinals: Vec<c_int>, timeout: Duration) -> Result<Vec<Arc<Self>>, DeviceError> {
        let nccl = Nccl::get()?;
        let initialize = move || {
            let mut handles = vec![std::ptr::null_mut(); ordinals.len()];
            // SAFETY: both lists have that many entries.
            let result =
                unsafe { (nccl.ncclCommInitAll)(handles.as_mut_ptr(), ordinals.len() as c_int, ordinals.as_ptr()) };
            nccl.check("ncclCommInitAll", result)?;
            let end = |(rank, handle)| Arc::new(Self { nccl, rank, handle: Mutex::new(Some(Handle(handle))) });
            Ok(handles.into_iter().enumerate().map(end).collect())
        };
        // Initialization can hang if the GPUs cannot reach each other, and there is nothing to abort until it returns.
        // So it runs on its own thread, with a timeout.
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().name("hilt-nccl-init".into()).spawn(move || sender.send(initialize()))?;
        receiver.recv_timeout(timeout).unwrap_or_else(|_| {
            Err(DeviceError::Fault(format!(
                "NCCL did not connect the GPUs within {timeout:?}; NCCL_DEBUG=INFO shows why"
            )))
        })
    }

    /// Queues it, or adds it to the stream's capture.
    pub(super) fn enqueue(&self, collective: Collective, stream: CUstream) -> Result<(), DeviceError> {
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        let Handle(comm) =
            *handle.as_ref().ok_or_else(|| DeviceError::Fault("the communicator has been aborted".into()))?;
        match collective {
            Collective::AllReduce(data, len) => {
                // SAFETY: the communicator is alive while it is locked, and only the device touches the buffer.
                let result = unsafe {
                    (self.nccl.ncclAllReduce)(data.0 as _, data.0 as _, len, ncclBfloat16, ncclSum, comm, stream)
                };
                self.nccl.check("ncclAllReduce", result)
            }
            Collective::AllGather(all, len) => {
                let own = all.add(self.rank * len);
                // SAFETY: as above.
                let result =
                    unsafe { (self.nccl.ncclAllGather)(own.0 as _, all.0 as _, len, ncclFloat32, comm, stream) };
                self.nccl.check("ncclAllGather", result)
            }
        }
    }

    /// Aborts the running and queued collectives. That can block, on a call in progress or on the other ranks, so it
    /// runs on its own thread.
    pub(crate) fn abort(self: Arc<Self>) {
        let abort = move || {
            let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(Handle(comm)) = handle {
                // SAFETY: no other thread has the handle any more.
                unsafe { (self.nccl.ncclCommAbort)(comm) };
            }
        };
        if let Err(error) = std::thread::Builder::new().name("hilt-nccl-abort".into()).spawn(abort) {
            tracing::error!("the communicator could not be aborted: {error}");
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if let Some(Handle(comm)) = self.handle.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: nothing else has the handle, and the graphs that captured it are gone, since each keeps this alive.
            unsafe { (self.nccl.ncclCommDestroy)(comm) };
        }
    }
}
