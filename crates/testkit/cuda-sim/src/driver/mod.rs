//! The part of the driver API that `cudarc` calls for Hilt.
//!
//! Every `unsafe` block here has the same reason: the API's contract makes the caller vouch for its pointers.
#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks)]

mod collectives;
mod nccl;
#[cfg(test)]
mod nccl_tests;
mod state;
mod stream;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::slice;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use self::state::{Code, Device, Outcome, add, get, invalid, pinned, remove};
use self::stream::{Queued, Stream, Work};
use crate::{Counters, TensorMap};

/// The handle of the first GPU's context. Those of the others follow.
const CONTEXT: usize = 1;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared: c_uint,
    stream: usize,
    attributes: *const LaunchAttribute,
    attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: [c_int; 16],
}

const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
const LOCATION_IS_DEVICE: c_int = 1;
const READ_AND_WRITE: c_int = 3;

fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| Mutex::new(Device::new()));
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A call that is blocked is made again from its start, so its `body` must change nothing before it waits.
fn call(needs_context: bool, mut body: impl FnMut(&mut Device) -> Outcome) -> c_int {
    static CHANGED: Condvar = Condvar::new();
    let mut device = device();
    let outcome = loop {
        let current = CURRENT.get().wrapping_sub(CONTEXT);
        device.current = current;
        let progress = device.progress;
        let outcome = match device.gpus.get(current).map(|gpu| &gpu.fault) {
            _ if !needs_context => body(&mut device),
            None => Err((Code::InvalidContext, "this thread has no context".into())),
            Some(Some(fault)) => Err((Code::LaunchFailed, fault.clone())),
            Some(None) => body(&mut device),
        };
        let is_blocked = matches!(outcome, Err((Code::Blocked, _)));
        // Two calls that are still blocked must not wake each other for ever.
        if !is_blocked || device.progress > progress {
            CHANGED.notify_all();
        }
        if !is_blocked {
            break outcome;
        }
        device = CHANGED.wait(device).unwrap_or_else(PoisonError::into_inner);
    };
    let Err((code, cause)) = outcome else { return 0 };
    device.explanations.insert(code as c_int, Box::leak(Box::new(CString::new(cause).unwrap_or_default())));
    code as c_int
}

/// Exports functions, which need a context that is current and has not faulted if the flag says so.
macro_rules! export {
    ($needs_context:literal, |$device:ident| $(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> c_int {
            #[allow(unused_variables, unused_unsafe)]
            call($needs_context, |$device| unsafe {
                $body;
                Ok(())
            })
        }
    )*};
}

export! { false, |device|
    fn cuInit(_flags: c_uint) {
        if device.settings.devices == 0 {
            return Err((Code::NoDevice, "no CUDA-capable device is detected".into()));
        }
    }
    fn cuDriverGetVersion(version: *mut c_int) { *version = device.settings.driver as c_int }
    fn cuGetErrorString(code: c_int, text: *mut *const c_char) {
        *text = device.explanations.get(&code).ok_or_else(|| invalid("no such error has happened".into()))?.as_ptr();
    }
    fn cuDeviceGet(handle: *mut c_int, ordinal: c_int) { *handle = device.check_ordinal(ordinal)? as c_int }
    fn cuDeviceGetCount(count: *mut c_int) { *count = device.gpus.len() as c_int }
    fn cuDeviceGetName(name: *mut c_char, len: c_int, _device: c_int) {
        let own = c"simulator";
        std::ptr::copy_nonoverlapping(own.as_ptr(), name, (own.count_bytes() + 1).min(len as usize));
    }
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, _device: c_int) {
        *value = match attribute {
            16 => device.settings.multiprocessors,
            75 => device.settings.capability / 10,
            76 => device.settings.capability % 10,
            // Memory pools. Real GPUs have them, and cudarc then allocates in stream order.
            115 => 1,
            _ => return Err(invalid(format!("the attribute {attribute} is not simulated"))),
        } as c_int;
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, ordinal: c_int) { *context = CONTEXT + device.check_ordinal(ordinal)? }
    fn cuDevicePrimaryCtxRelease_v2(_device: c_int) {}
    fn cuDeviceCanAccessPeer(can: *mut c_int, ordinal: c_int, peer: c_int) { *can = (ordinal != peer).into() }
    // A pool's handle is its GPU's ordinal, plus one.
    fn cuDeviceGetDefaultMemPool(pool: *mut usize, ordinal: c_int) { *pool = device.check_ordinal(ordinal)? + 1 }
    fn cuMemPoolSetAccess(pool: usize, access: *const [c_int; 3], count: usize) {
        let owner = device.check_ordinal(pool as c_int - 1)?;
        for access in slice::from_raw_parts(access, count) {
            let &[LOCATION_IS_DEVICE, peer, READ_AND_WRITE] = access else { return Err(invalid("this access is not simulated".into())) };
            let peer = device.check_ordinal(peer)?;
            device.gpus[owner].peers.push(peer);
        }
    }
    fn cuCtxGetCurrent(context: *mut usize) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    fn hiltSimCounters(counters: *mut Counters, gpu: usize) { *counters = device.own_stream(gpu).map(|own| own.counters).unwrap_or_default() }
    fn hiltSimBlockTraffic(bytes: *mut [u64; 2], kernel: *const c_char) {
        let kernel = CStr::from_ptr(kernel).to_string_lossy();
        *bytes = device.own_stream(0).and_then(|own| own.block_traffic.get(&*kernel)).copied().unwrap_or_default();
    }
    fn hiltSimPipelineLaps(laps: *mut u32, kernel: *const c_char) {
        let kernel = CStr::from_ptr(kernel).to_string_lossy();
        *laps = device.own_stream(0).and_then(|own| own.pipeline_laps.get(&*kernel)).copied().unwrap_or(0);
    }
}

export! { true, |device|
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { (*free, *total) = device.memory() }
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: usize) { *address = device.alloc(bytes, stream)? }
    fn cuMemFreeAsync(address: u64, stream: usize) { device.enqueue(stream, Work::Free(address))? }
    fn cuMemHostAlloc(start: *mut *mut u8, bytes: usize, _flags: c_uint) { *start = device.alloc_pinned(bytes)? }
    fn cuMemFreeHost(start: usize) {
        device.refuse_in_capture(None, "freeing pinned memory")?;
        device.pinned.remove(&start).ok_or_else(|| invalid("this memory is not pinned".into()))?;
    }
    fn cuMemsetD8Async(to: u64, value: u8, len: usize, stream: usize) { device.enqueue(stream, Work::Set { to, value, len })? }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) { device.enqueue(stream, Work::Copy { to, from, len })? }
    // With memory that is not pinned, the host waits.
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: usize) {
        if pinned(&mut device.pinned, (from.addr(), len)).is_some() {
            return device.enqueue(stream, Work::Upload(to, (from.addr(), len)));
        }
        device.synchronize(stream)?;
        device.global.write(to, slice::from_raw_parts(from, len)).map_err(invalid)?;
        device.stream(stream)?.counters.uploaded += len as u64;
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: usize) {
        if pinned(&mut device.pinned, (to.addr(), len)).is_some() {
            return device.enqueue(stream, Work::Download((to.addr(), len), from));
        }
        device.synchronize(stream)?;
        device.global.read(from, slice::from_raw_parts_mut(to, len)).map_err(invalid)?;
    }

    fn cuStreamCreate(stream: *mut usize, _flags: c_uint) {
        *stream = device.streams.len();
        device.streams.push(Stream::new(device.current));
    }
    fn cuStreamDestroy_v2(stream: usize) { device.synchronize(stream)? }
    fn cuStreamSynchronize(stream: usize) { device.synchronize(stream)? }
    fn cuEventCreate(event: *mut usize, _flags: c_uint) { *event = add(&mut device.events, (0, Some(0))) }
    fn cuEventDestroy_v2(event: usize) { remove(&mut device.events, event)? }
    fn cuEventRecord(event: usize, stream: usize) { *get(&mut device.events, event)? = device.record(stream)? }
    fn cuEventSynchronize(event: usize) {
        let event = *get(&mut device.events, event)?;
        device.wait_for(event)?;
    }

    fn cuStreamBeginCapture_v2(stream: usize, _mode: c_uint) { device.begin_capture(stream)? }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        let work = device.end_capture(stream)?;
        *graph = add(&mut device.graphs, work);
    }
    fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, _flags: u64) {
        if device.settings.refuse_graphs != 0 && device.settings.is_faulty(device.current) {
            return Err((Code::OutOfMemory, "an injected lack of memory".into()));
        }
        let work = get(&mut device.graphs, graph)?.clone();
        *executable = add(&mut device.graphs, work);
    }
    fn cuGraphDestroy(graph: usize) { remove(&mut device.graphs, graph)? }
    fn cuGraphExecDestroy(executable: usize) { remove(&mut device.graphs, executable)? }
    fn cuGraphLaunch(executable: usize, stream: usize) {
        device.refuse_in_capture(Some(stream), "launching a graph")?;
        get(&mut device.graphs, executable)?.clone().into_iter().try_for_each(|work| device.enqueue(stream, work))?;
        device.stream(stream)?.counters.graph_launches += 1;
    }

    fn cuModuleLoadData(module: *mut usize, ptx: *const c_char) { *module = device.load(&CStr::from_ptr(ptx).to_string_lossy())? }
    fn cuModuleUnload(module: usize) { device.unload(module)? }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        *function = device.find(module, &CStr::from_ptr(name).to_string_lossy())?;
    }
    fn cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: usize) {
        device.function(function)?;
        *value = match attribute {
            4 => device.settings.registers as c_int,
            _ => return Err(invalid(format!("the attribute {attribute} is not simulated"))),
        };
    }
    fn cuFuncSetAttribute(function: usize, attribute: c_int, value: c_int) {
        match attribute {
            8 => device.allow_shared(function, value as usize)?,
            // How much of the L1 cache it would like as shared memory.
            9 if (-1..=100).contains(&value) => {}
            _ => return Err(invalid(format!("the attribute {attribute} is not simulated"))),
        }
    }
    fn cuTensorMapEncodeTiled(
        map: *mut [u8; 128], data_type: u32, rank: u32, address: u64, sizes: *const u64, strides: *const u64,
        box_sizes: *const u32, element_strides: *const u32, interleave: u32, swizzle: u32, l2_promotion: u32, fill: u32
    ) {
        if !map.addr().is_multiple_of(64) || !(1..=5).contains(&rank) {
            return Err(invalid("a tensor map must be aligned to 64 bytes, and have a rank from 1 to 5".into()));
        }
        if device.settings.refuse_tensor_maps != 0 {
            return Err(invalid("an injected refusal".into()));
        }
        let rank = rank as usize;
        let [sizes, strides] = [(sizes, rank), (strides, rank - 1)].map(|(start, len)| slice::from_raw_parts(start, len).to_vec());
        let [box_sizes, element_strides] = [box_sizes, element_strides].map(|start| slice::from_raw_parts(start, rank).to_vec());
        let arguments = TensorMap { data_type, address, sizes, strides, box_sizes, element_strides, interleave, swizzle, l2_promotion, fill };
        *map = arguments.encode().map_err(invalid)?;
    }
    fn cuLaunchKernelEx(config: *const LaunchConfig, function: usize, pointers: *const *const u8, _extra: usize) {
        let LaunchConfig { grid, block, shared, stream, attributes, attribute_count } = *config;
        let overlaps = match (attribute_count, attributes.as_ref()) {
            (0, _) => false,
            (1, Some(LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value, .. })) => value[0] != 0,
            _ => return Err(invalid("these launch attributes are not simulated".into())),
        };
        let (kernel, allowed) = device.function(function)?.clone();
        let sizes = kernel.parameters.iter().enumerate();
        let parameters = sizes.map(|(index, &(_, size))| slice::from_raw_parts(*pointers.add(index), size).to_vec()).collect();
        device.launch(stream, Queued { kernel, grid, block, shared: shared as usize, overlaps, parameters }, allowed)?;
    }
}
