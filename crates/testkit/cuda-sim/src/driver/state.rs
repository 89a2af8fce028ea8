//! The simulated machine: what its GPUs hold, and whether they have faulted.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex, PoisonError};

use super::collectives::Communicator;
use super::stream::{Event, Queued, Stream, Work};
use crate::settings::Settings;
use crate::{Global, Kernel, Module};

/// A `CUresult` other than success.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidPtx = 218,
    NoBinaryForGpu = 209,
    IllegalState = 401,
    NotFound = 500,
    LaunchFailed = 719,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    CapturedEvent = 907,
    CaptureWrongThread = 908,
    /// No caller sees this. The call has to wait for another thread, and is then made again.
    Blocked = -1,
}

pub(super) type Outcome<T = ()> = Result<T, (Code, String)>;

/// What each GPU has for itself.
#[derive(Clone, Default)]
pub(super) struct Gpu {
    pub(super) used: usize,
    pub(super) launches: usize,
    /// As on hardware, a launch returns before its fault, and every later call reports it.
    pub(super) fault: Option<String>,
    /// Whether it is in a kernel that never ends.
    pub(super) hangs: bool,
    /// The other GPUs that may use its pool of memory.
    pub(super) peers: Vec<usize>,
}

pub(super) struct Device {
    pub(super) settings: Settings,
    pub(super) global: Global,
    pub(super) gpus: Vec<Gpu>,
    /// The GPU whose context the calling thread has.
    pub(super) current: usize,
    /// Counts the work that has been run or tried, on all streams.
    pub(super) progress: usize,
    /// Pinned host memory, by address.
    pub(super) pinned: BTreeMap<usize, Box<[u8]>>,
    /// A handle is an index into this, and 0 is the default stream.
    pub(super) streams: Vec<Stream>,
    /// A handle is an index into one of these, plus one.
    modules: Vec<Option<Module>>,
    /// With the dynamic shared memory that each may have.
    functions: Vec<(Arc<Kernel>, usize)>,
    pub(super) events: Vec<Option<Event>>,
    /// Captured and instantiated ones alike.
    pub(super) graphs: Vec<Option<Vec<Work>>>,
    /// The ends of every communicator. A handle is an index into this, plus one.
    pub(super) communicators: Vec<Communicator>,
    /// What each code last stood for. Never freed, since callers keep the pointers.
    pub(super) explanations: HashMap<c_int, &'static CString>,
}

impl Device {
    pub(super) fn new() -> Self {
        let settings = Settings::read();
        Self {
            gpus: vec![Gpu::default(); settings.devices],
            current: 0,
            progress: 0,
            settings,
            global: Global::default(),
            pinned: BTreeMap::new(),
            streams: vec![Stream::default()],
            modules: Vec::new(),
            functions: Vec::new(),
            events: Vec::new(),
            graphs: Vec::new(),
            communicators: Vec::new(),
            explanations: HashMap::new(),
        }
    }

    pub(super) fn check_ordinal(&self, ordinal: c_int) -> Outcome<usize> {
        let found = usize::try_from(ordinal).ok().filter(|&ordinal| ordinal < self.gpus.len());
        found.ok_or_else(|| (Code::InvalidDevice, format!("there is no GPU {ordinal}")))
    }

    /// Free and total, on the current GPU.
    pub(super) fn memory(&self) -> (usize, usize) {
        let total = self.settings.memory_mib << 20;
        (total - self.gpus[self.current].used, total)
    }

    pub(super) fn alloc(&mut self, bytes: usize, stream: usize) -> Outcome<u64> {
        self.refuse_in_capture(Some(stream), "allocating memory")?;
        if bytes > self.memory().0 {
            // What the stream is about to free can be used again.
            self.synchronize(stream)?;
        }
        if bytes == 0 {
            return Err((Code::InvalidValue, "an allocation of no bytes".into()));
        }
        self.check_context(stream)?;
        self.act_as(stream);
        let address = (bytes <= self.memory().0).then(|| self.global.alloc(bytes)).flatten();
        address.inspect(|_| self.gpus[self.current].used += bytes).ok_or((Code::OutOfMemory, "out of memory".into()))
    }

    pub(super) fn alloc_pinned(&mut self, bytes: usize) -> Outcome<*mut u8> {
        self.refuse_in_capture(None, "allocating pinned memory")?;
        let mut memory = vec![0xff; bytes.max(1)].into_boxed_slice();
        let start = memory.as_mut_ptr();
        self.pinned.insert(start.addr(), memory);
        Ok(start)
    }

    pub(super) fn load(&mut self, ptx: &str) -> Outcome<usize> {
        // Tests open many devices, and parsing all the kernels takes far longer than anything else in that.
        static PARSED: Mutex<Vec<(String, Module)>> = Mutex::new(Vec::new());
        if ptx.starts_with("\x7fELF") {
            return Err((Code::NoBinaryForGpu, "machine code is not simulated".into()));
        }
        let planted = std::env::var("HILT_CUDA_SIM_PLANT").ok();
        let planted = planted.as_deref().and_then(|bug| bug.split_once("=>")).map(|(from, to)| ptx.replace(from, to));
        let ptx = planted.as_deref().unwrap_or(ptx);
        let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
        let module = match parsed.iter().find(|(known, _)| known == ptx) {
            Some((_, module)) => module.clone(),
            None => {
                parsed.push_mut((ptx.into(), Module::parse(ptx).map_err(|cause| (Code::InvalidPtx, cause))?)).1.clone()
            }
        };
        if module.is_hopper() && self.settings.capability != 90 {
            return Err((Code::NoBinaryForGpu, "code for sm_90a runs only on compute capability 9.0".into()));
        }
        Ok(add(&mut self.modules, module))
    }

    pub(super) fn unload(&mut self, module: usize) -> Outcome {
        remove(&mut self.modules, module)
    }

    pub(super) fn find(&mut self, module: usize, name: &str) -> Outcome<usize> {
        let kernel = get(&mut self.modules, module)?.kernel(name);
        let kernel = kernel.ok_or_else(|| (Code::NotFound, format!("no kernel `{name}`")))?;
        let allowed = (48_usize << 10).saturating_sub(kernel.static_shared);
        self.functions.push((kernel, allowed));
        Ok(self.functions.len())
    }

    pub(super) fn function(&mut self, handle: usize) -> Outcome<&mut (Arc<Kernel>, usize)> {
        self.functions.get_mut(handle.wrapping_sub(1)).ok_or_else(|| invalid("no such function".into()))
    }

    pub(super) fn allow_shared(&mut self, function: usize, bytes: usize) -> Outcome {
        let (kernel, allowed) = self.function(function)?;
        if kernel.static_shared + bytes > kernel.max_shared() {
            return Err(invalid(format!("{bytes} bytes are more shared memory than every GPU has")));
        }
        *allowed = bytes;
        Ok(())
    }

    /// `allowed` is the dynamic shared memory that its function may have.
    pub(super) fn launch(&mut self, stream: usize, queued: Queued, allowed: usize) -> Outcome {
        let Queued { kernel, shared, overlaps, .. } = &queued;
        if *shared > allowed {
            return Err(invalid(format!("{} is allowed {allowed} bytes of shared memory, not {shared}", kernel.name)));
        }
        if *overlaps && self.settings.capability < 90 {
            return Err(invalid("a launch can overlap the last only from compute capability 9.0 on".into()));
        }
        queued.with_launch(false, |launch| launch.check(kernel)).map_err(invalid)?;
        self.enqueue(stream, Work::Launch(Arc::new(queued)))
    }
}

/// These bytes of the host's, if they are pinned.
pub(super) fn pinned(all: &mut BTreeMap<usize, Box<[u8]>>, (address, len): (usize, usize)) -> Option<&mut [u8]> {
    let (start, memory) = all.range_mut(..=address).next_back()?;
    memory.get_mut(address - start..)?.get_mut(..len)
}

/// Gives its handle.
pub(super) fn add<T>(table: &mut Vec<Option<T>>, value: T) -> usize {
    table.push(Some(value));
    table.len()
}

pub(super) fn get<T>(table: &mut [Option<T>], handle: usize) -> Outcome<&mut T> {
    table.get_mut(handle.wrapping_sub(1)).and_then(Option::as_mut).ok_or_else(|| invalid("no such handle".into()))
}

pub(super) fn remove<T>(table: &mut [Option<T>], handle: usize) -> Outcome {
    get(table, handle)?;
    table[handle - 1] = None;
    Ok(())
}

pub(super) fn invalid(cause: String) -> (Code, String) {
    (Code::InvalidValue, cause)
}
