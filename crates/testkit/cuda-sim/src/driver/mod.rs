//! The part of the driver API that `cudarc` calls for Hilt. All work is done by the time that a call returns.
//!
//! Every `unsafe` block here has the same reason: the API's contract makes the caller vouch for its pointers.
#![allow(unsafe_code, non_snake_case, clippy::undocumented_unsafe_blocks)]

mod state;

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use self::state::{Code, Device, Outcome, invalid};
use crate::Launch;

/// The one context's handle.
const CONTEXT: usize = 1;

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| Mutex::new(Device::new()));
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn call(needs_context: bool, body: impl FnOnce(&mut Device) -> Outcome) -> c_int {
    let mut device = device();
    let outcome = match &device.fault {
        _ if !needs_context => body(&mut device),
        _ if CURRENT.get() != CONTEXT => Err((Code::InvalidContext, "this thread has no context".into())),
        Some(fault) => Err((Code::LaunchFailed, fault.clone())),
        None => body(&mut device),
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
        if device.setting("devices") == 0 {
            return Err((Code::NoDevice, "no CUDA-capable device is detected".into()));
        }
    }
    fn cuDriverGetVersion(version: *mut c_int) { *version = device.setting("driver") as c_int }
    fn cuGetErrorString(code: c_int, text: *mut *const c_char) {
        *text = device.explanations.get(&code).ok_or_else(|| invalid("no such error has happened".into()))?.as_ptr();
    }
    fn cuDeviceGet(handle: *mut c_int, ordinal: c_int) { *handle = ordinal }
    fn cuDeviceGetName(name: *mut c_char, len: c_int, _device: c_int) {
        let own = c"simulator";
        std::ptr::copy_nonoverlapping(own.as_ptr(), name, (own.count_bytes() + 1).min(len as usize));
    }
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, _device: c_int) {
        *value = match attribute {
            16 => device.setting("multiprocessors"),
            75 => device.setting("capability") / 10,
            76 => device.setting("capability") % 10,
            // Memory pools. Real GPUs have them, and cudarc then allocates in stream order.
            115 => 1,
            _ => return Err(invalid(format!("the attribute {attribute} is not simulated"))),
        } as c_int;
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, _device: c_int) { *context = CONTEXT }
    fn cuDevicePrimaryCtxRelease_v2(_device: c_int) {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
}

export! { true, |device|
    fn cuStreamSynchronize(_stream: usize) {}
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { (*free, *total) = device.memory() }
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, _stream: usize) { *address = device.alloc(bytes)? }
    fn cuMemFreeAsync(address: u64, _stream: usize) { device.free(address)? }
    fn cuMemsetD8Async(address: u64, value: u8, len: usize, _stream: usize) {
        device.global.write(address, &vec![value; len]).map_err(invalid)?;
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, _stream: usize) {
        device.global.write(to, std::slice::from_raw_parts(from, len)).map_err(invalid)?;
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, _stream: usize) {
        device.global.read(from, std::slice::from_raw_parts_mut(to, len)).map_err(invalid)?;
    }
    fn cuModuleLoadData(module: *mut usize, ptx: *const c_char) { *module = device.load(&CStr::from_ptr(ptx).to_string_lossy())? }
    fn cuModuleUnload(module: usize) { *device.module(module)? = None }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        *function = device.find(module, &CStr::from_ptr(name).to_string_lossy())?;
    }
    fn cuFuncSetAttribute(function: usize, attribute: c_int, value: c_int) {
        match attribute {
            8 => device.allow_shared(function, value as usize)?,
            _ => return Err(invalid(format!("the attribute {attribute} is not simulated"))),
        }
    }
    fn cuLaunchKernel(
        function: usize, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared: c_uint, _stream: usize, pointers: *const *const u8, _extra: usize
    ) {
        let sizes = device.function(function)?.0.parameters.iter().enumerate();
        let parameters: Vec<_> = sizes.map(|(index, &(_, size))| std::slice::from_raw_parts(*pointers.add(index), size)).collect();
        let (grid, block, shared) = ([grid_x, grid_y, grid_z], [x, y, z], shared as usize);
        device.launch(function, &Launch { grid, block, shared, parameters: &parameters })?;
    }
}
