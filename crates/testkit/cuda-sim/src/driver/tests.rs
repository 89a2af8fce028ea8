//! Programs that break one rule of streams or of capture each, through the exported functions.

use std::ptr::{null, null_mut};

use super::*;

/// Adds its second parameter to the word that its first points to.
const ADD: &CStr = c".version 9.0 .target sm_80 .address_size 64 .visible .entry add(.param .u64 at, .param .u32 term) {
    .reg .b32 %r<2>; .reg .b64 %rd<1>; ld.param.u64 %rd0, [at]; ld.param.u32 %r0, [term]; atom.global.add.u32 %r1, [%rd0], %r0; }";

/// A stream, a word on the device that starts at 0, a pinned word, and the kernel.
struct Program {
    stream: usize,
    word: u64,
    pinned: *mut u32,
    add: usize,
}

/// What a call that must succeed writes to its first argument.
pub(super) fn made<T>(mut value: T, call: impl FnOnce(*mut T) -> c_int) -> T {
    assert_eq!(call(&raw mut value), 0);
    value
}

impl Program {
    fn new() -> Self {
        unsafe {
            cuCtxSetCurrent(CONTEXT);
            let stream = made(0, |out| cuStreamCreate(out, 1));
            let module = made(0, |out| cuModuleLoadData(out, ADD.as_ptr()));
            let word = made(0, |out| cuMemAllocAsync(out, 4, stream));
            assert_eq!(cuMemsetD8Async(word, 0, 4, stream), 0);
            let add = made(0, |out| cuModuleGetFunction(out, module, c"add".as_ptr()));
            Self { stream, word, pinned: made(null_mut(), |out| cuMemHostAlloc(out, 4, 0)).cast(), add }
        }
    }

    fn add(&self, term: &u32) -> c_int {
        let config = LaunchConfig {
            grid: [1; 3],
            block: [1; 3],
            shared: 0,
            stream: self.stream,
            attributes: null(),
            attribute_count: 0,
        };
        unsafe {
            cuLaunchKernelEx(
                &config,
                self.add,
                [(&raw const self.word).cast(), std::ptr::from_ref(term).cast()].as_ptr(),
                0,
            )
        }
    }

    fn read(&self) -> u32 {
        made(0, |out: *mut u32| unsafe { cuMemcpyDtoHAsync_v2(out.cast(), self.word, 4, self.stream) })
    }
}

#[test]
fn a_graph_keeps_its_parameters_and_runs_only_when_launched() {
    let program = Program::new();
    let mut term = 5;
    unsafe {
        assert_eq!([cuStreamBeginCapture_v2(program.stream, 1), program.add(&term)], [0; 2]);
        term += 1;
        let graph = made(0, |out| cuStreamEndCapture(program.stream, out));
        let executable = made(0, |out| cuGraphInstantiateWithFlags(out, graph, 0));
        assert_eq!(program.read(), 0);
        assert_eq!(
            [cuGraphLaunch(executable, program.stream), cuGraphLaunch(executable, program.stream), program.add(&term)],
            [0; 3]
        );
    }
    assert_eq!(program.read(), 16);
}

#[test]
fn whatever_waits_or_allocates_spoils_a_capture() {
    let bugs: [fn(&Program) -> c_int; 7] = unsafe {
        [
            |program| cuStreamSynchronize(program.stream),
            |program| cuMemcpyDtoHAsync_v2([0; 4].as_mut_ptr(), program.word, 4, program.stream),
            |program| cuMemcpyHtoDAsync_v2(program.word, [0; 4].as_ptr(), 4, program.stream),
            |program| cuMemAllocAsync(&mut 0, 4, program.stream),
            |program| cuMemFreeAsync(program.word, program.stream),
            |_| cuMemHostAlloc(&mut null_mut(), 4, 0),
            |program| {
                let event = made(0, |out| cuEventCreate(out, 0));
                cuEventRecord(event, program.stream) + cuEventSynchronize(event)
            },
        ]
    };
    for (index, bug) in bugs.into_iter().enumerate() {
        let program = Program::new();
        assert_eq!(unsafe { cuStreamBeginCapture_v2(program.stream, 1) }, 0);
        assert!([Code::CaptureUnsupported as c_int, Code::CapturedEvent as c_int].contains(&bug(&program)), "{index}");
        let later = [program.add(&1), unsafe { cuStreamEndCapture(program.stream, &mut 0) }];
        assert_eq!(later, [Code::CaptureInvalidated as c_int; 2], "{index}");
    }
}

#[test]
fn a_capture_begins_once_on_a_stream_of_its_own_and_ends_on_its_thread() {
    let stream = Program::new().stream;
    unsafe {
        assert_eq!(cuStreamBeginCapture_v2(0, 1), Code::CaptureUnsupported as c_int);
        assert_eq!(cuStreamEndCapture(stream, &mut 0), Code::IllegalState as c_int);
        assert_eq!(
            [cuStreamBeginCapture_v2(stream, 1), cuStreamBeginCapture_v2(stream, 1)],
            [0, Code::IllegalState as c_int]
        );
        let elsewhere = std::thread::spawn(move || cuCtxSetCurrent(CONTEXT) + cuStreamEndCapture(stream, &mut 0));
        assert_eq!(elsewhere.join().unwrap(), Code::CaptureWrongThread as c_int);
    }
}

#[test]
fn pinned_memory_is_copied_only_when_the_host_waits() {
    let program @ Program { stream, word, pinned, .. } = Program::new();
    unsafe {
        pinned.write_unaligned(1);
        assert_eq!(cuMemcpyHtoDAsync_v2(word, pinned.cast(), 4, stream), 0);
        // Reused too soon, and then read too soon.
        pinned.write_unaligned(2);
        assert_eq!(program.read(), 2);
        assert_eq!([program.add(&1), cuMemcpyDtoHAsync_v2(pinned.cast(), word, 4, stream)], [0; 2]);
        assert_eq!(pinned.read_unaligned(), 2);
        assert_eq!((cuStreamSynchronize(stream), pinned.read_unaligned()), (0, 3));
    }
}
