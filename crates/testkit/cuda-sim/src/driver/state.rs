//! The simulated device: what it poses as, what it holds, and whether it has faulted.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex, PoisonError};

use super::stream::{Event, Queued, Stream, Work};
use crate::{Global, Kernel, Module};

/// A `CUresult` other than success.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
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
}

pub(super) type Outcome<T = ()> = Result<T, (Code, String)>;

/// What `HILT_CUDA_SIM` can set.
pub(super) struct Settings {
    memory_mib: usize,
    pub(super) driver: usize,
    pub(super) capability: usize,
    pub(super) devices: usize,
    pub(super) multiprocessors: usize,
    pub(super) fail_launch: usize,
    pub(super) run_kernels: usize,
    pub(super) refuse_graphs: usize,
    pub(super) refuse_tensor_maps: usize,
    /// What it says that the driver's compiler gave each kernel.
    pub(super) registers: usize,
    /// Kernels whose names start with one of these fault, never end, or take the process down.
    pub(super) fail_kernel: Option<String>,
    pub(super) hang_kernel: Option<String>,
    pub(super) crash_kernel: Option<String>,
    /// Whether any launch that may start before the last has ended faults.
    pub(super) fail_early_launch: usize,
}

impl Settings {
    fn read() -> Self {
        let mut settings = Self {
            memory_mib: 16384,
            driver: 13000,
            capability: 80,
            devices: 1,
            multiprocessors: 16,
            fail_launch: 0,
            run_kernels: 1,
            refuse_graphs: 0,
            refuse_tensor_maps: 0,
            registers: 168,
            fail_kernel: None,
            hang_kernel: None,
            crash_kernel: None,
            fail_early_launch: 0,
        };
        for pair in std::env::var("HILT_CUDA_SIM").unwrap_or_default().split(',').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').expect("HILT_CUDA_SIM is a list of KEY=VALUE");
            let number = || value.parse().unwrap_or_else(|_| panic!("in HILT_CUDA_SIM, `{key}` takes a number"));
            match key {
                "memory_mib" => settings.memory_mib = number(),
                "driver" => settings.driver = number(),
                "capability" => settings.capability = number(),
                "devices" => settings.devices = number(),
                "multiprocessors" => settings.multiprocessors = number(),
                "fail_launch" => settings.fail_launch = number(),
                "run_kernels" => settings.run_kernels = number(),
                "refuse_graphs" => settings.refuse_graphs = number(),
                "refuse_tensor_maps" => settings.refuse_tensor_maps = number(),
                "registers" => settings.registers = number(),
                "fail_early_launch" => settings.fail_early_launch = number(),
                "fail_kernel" => settings.fail_kernel = Some(value.into()),
                "hang_kernel" => settings.hang_kernel = Some(value.into()),
                "crash_kernel" => settings.crash_kernel = Some(value.into()),
                _ => panic!("HILT_CUDA_SIM has no key `{key}`"),
            }
        }
        settings
    }
}

pub(super) struct Device {
    pub(super) settings: Settings,
    pub(super) global: Global,
    pub(super) used: usize,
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
    pub(super) launches: usize,
    /// As on hardware, a launch returns before its fault, and every later call reports it.
    pub(super) fault: Option<String>,
    /// What each code last stood for. Never freed, since callers keep the pointers.
    pub(super) explanations: HashMap<c_int, &'static CString>,
}

impl Device {
    pub(super) fn new() -> Self {
        Self {
            settings: Settings::read(),
            global: Global::default(),
            used: 0,
            pinned: BTreeMap::new(),
            streams: vec![Stream::default()],
            modules: Vec::new(),
            functions: Vec::new(),
            events: Vec::new(),
            graphs: Vec::new(),
            launches: 0,
            fault: None,
            explanations: HashMap::new(),
        }
    }

    /// Free and total.
    pub(super) fn memory(&self) -> (usize, usize) {
        let total = self.settings.memory_mib << 20;
        (total - self.used, total)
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
        let address = (bytes <= self.memory().0).then(|| self.global.alloc(bytes)).flatten();
        address.inspect(|_| self.used += bytes).ok_or((Code::OutOfMemory, "out of memory".into()))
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
