//! The part of NCCL's API that Hilt calls. Its numbers are those of `nccl.h`, and are not shared with Hilt's own bindings.

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::slice;

use super::collectives::Operation;
use super::state::{Code, Device, Outcome, invalid};
use super::{call, device};

const UNHANDLED_CUDA_ERROR: c_int = 1;
const INVALID_ARGUMENT: c_int = 4;
const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;
const SUM: c_int = 0;

/// A driver's call, with its result as an `ncclResult_t`.
fn nccl_call(needs_context: bool, body: impl FnMut(&mut Device) -> Outcome) -> c_int {
    match call(needs_context, body) {
        0 => 0,
        code if code == Code::InvalidValue as c_int => INVALID_ARGUMENT,
        _ => UNHANDLED_CUDA_ERROR,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> c_int {
    unsafe { *version = device().settings.nccl as c_int };
    0
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    let code = if result == INVALID_ARGUMENT { Code::InvalidValue } else { Code::LaunchFailed };
    device().explanations.get(&(code as c_int)).map_or(c"unhandled cuda error", |text| text).as_ptr()
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ncclCommInitAll(handles: *mut usize, count: c_int, ordinals: *const c_int) -> c_int {
    nccl_call(false, |device| {
        let ordinals = unsafe { slice::from_raw_parts(ordinals, count as usize) };
        let gpus = ordinals.iter().map(|&ordinal| device.check_ordinal(ordinal)).collect::<Outcome<Vec<_>>>()?;
        for (rank, handle) in device.connect(&gpus)?.enumerate() {
            unsafe { *handles.add(rank) = handle };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ncclCommAbort(handle: usize) -> c_int {
    // Tests of a whole server look for this. It is one write, so that lines do not mix.
    let _ = std::io::stderr().write_all(format!("simulator: communicator {handle} is aborted\n").as_bytes());
    ncclCommDestroy(handle)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> c_int {
    nccl_call(false, |device| device.communicator(handle).map(|end| end.is_closed = true))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ncclAllReduce(
    send: u64,
    receive: u64,
    count: usize,
    data_type: c_int,
    op: c_int,
    handle: usize,
    stream: usize,
) -> c_int {
    nccl_call(true, |device| {
        if (data_type, op) != (BFLOAT16, SUM) {
            return Err(invalid("only sums of bf16 are simulated".into()));
        }
        device.enqueue_collective(handle, Operation::AllReduce(count), [send, receive], stream)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ncclAllGather(
    send: u64,
    receive: u64,
    count: usize,
    data_type: c_int,
    handle: usize,
    stream: usize,
) -> c_int {
    nccl_call(true, |device| {
        if data_type != FLOAT32 {
            return Err(invalid("only gathering f32 is simulated".into()));
        }
        let bytes = count * size_of::<f32>();
        let ends = device.communicator(handle)?.ends.clone();
        let own_place = receive + ((handle - 1 - ends.start) * bytes) as u64;
        if send != own_place && (receive..receive + (ends.len() * bytes) as u64).contains(&send) {
            return Err(invalid("an all-gather in place must send from its rank's own part of the result".into()));
        }
        device.enqueue_collective(handle, Operation::AllGather(bytes), [send, receive], stream)
    })
}
