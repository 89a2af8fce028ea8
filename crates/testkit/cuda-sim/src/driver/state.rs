//! The simulated device: what it poses as, what it holds, and whether it has faulted.

use std::collections::HashMap;
use std::ffi::{CString, c_int};
use std::sync::Arc;

use crate::machine::MAX_SHARED;
use crate::{Global, Kernel, Launch, Module};

/// A `CUresult` other than success.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidContext = 201,
    InvalidPtx = 218,
    NotFound = 500,
    LaunchFailed = 719,
}

pub(super) type Outcome<T = ()> = Result<T, (Code, String)>;

pub(super) struct Device {
    settings: HashMap<String, usize>,
    pub(super) global: Global,
    used: usize,
    /// A handle is an index into one of these, plus one.
    modules: Vec<Option<Module>>,
    /// With the dynamic shared memory that each may have.
    functions: Vec<(Arc<Kernel>, usize)>,
    launches: usize,
    /// As on hardware, a launch returns before its fault, and every later call reports it.
    pub(super) fault: Option<String>,
    /// What each code last stood for. Never freed, since callers keep the pointers.
    pub(super) explanations: HashMap<c_int, &'static CString>,
}

impl Device {
    pub(super) fn new() -> Self {
        let defaults = "memory_mib=16384,driver=13000,capability=80,devices=1,multiprocessors=16,fail_launch=0";
        let parse = |text: &str| -> Vec<(String, usize)> {
            let pair =
                |pair: &str| pair.split_once('=').and_then(|(key, value)| Some((key.into(), value.parse().ok()?)));
            text.split_terminator(',').map(|each| pair(each).expect("HILT_CUDA_SIM is a list of KEY=NUMBER")).collect()
        };
        let mut settings: HashMap<_, _> = parse(defaults).into_iter().collect();
        for (key, value) in parse(&std::env::var("HILT_CUDA_SIM").unwrap_or_default()) {
            assert!(settings.insert(key, value).is_some(), "HILT_CUDA_SIM takes only the keys of {defaults}");
        }
        Self {
            settings,
            global: Global::default(),
            used: 0,
            modules: Vec::new(),
            functions: Vec::new(),
            launches: 0,
            fault: None,
            explanations: HashMap::new(),
        }
    }

    pub(super) fn setting(&self, key: &str) -> usize {
        self.settings[key]
    }

    /// Free and total.
    pub(super) fn memory(&self) -> (usize, usize) {
        let total = self.setting("memory_mib") << 20;
        (total - self.used, total)
    }

    pub(super) fn alloc(&mut self, bytes: usize) -> Outcome<u64> {
        if bytes == 0 {
            return Err((Code::InvalidValue, "an allocation of no bytes".into()));
        }
        let address = (bytes <= self.memory().0).then(|| self.global.alloc(bytes)).flatten();
        address.inspect(|_| self.used += bytes).ok_or((Code::OutOfMemory, "out of memory".into()))
    }

    pub(super) fn free(&mut self, address: u64) -> Outcome {
        self.global.free(address).map(|bytes| self.used -= bytes).map_err(invalid)
    }

    pub(super) fn load(&mut self, ptx: &str) -> Outcome<usize> {
        self.modules.push(Some(Module::parse(ptx).map_err(|cause| (Code::InvalidPtx, cause))?));
        Ok(self.modules.len())
    }

    pub(super) fn module(&mut self, handle: usize) -> Outcome<&mut Option<Module>> {
        self.modules.get_mut(handle.wrapping_sub(1)).ok_or_else(|| invalid("no such module".into()))
    }

    pub(super) fn find(&mut self, module: usize, name: &str) -> Outcome<usize> {
        let kernel = self.module(module)?.as_ref().and_then(|module| module.kernel(name));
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
        if kernel.static_shared + bytes > MAX_SHARED {
            return Err(invalid(format!("{bytes} bytes are more shared memory than every GPU has")));
        }
        *allowed = bytes;
        Ok(())
    }

    pub(super) fn launch(&mut self, function: usize, launch: &Launch<'_>) -> Outcome {
        let (kernel, allowed) = self.function(function)?.clone();
        if launch.shared > allowed {
            return Err(invalid(format!(
                "{} is allowed {allowed} bytes of shared memory, not {}",
                kernel.name, launch.shared
            )));
        }
        launch.check(&kernel).map_err(invalid)?;
        self.launches += 1;
        self.fault = match self.launches == self.setting("fail_launch") {
            true => Some(format!("an injected fault in {}", kernel.name)),
            false => launch.run(&kernel, &mut self.global).err(),
        };
        Ok(())
    }
}

pub(super) fn invalid(cause: String) -> (Code, String) {
    (Code::InvalidValue, cause)
}
