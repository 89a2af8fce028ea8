//! Programs of two ranks that break one rule of NCCL each, through the exported functions.

use half::bf16;

use super::nccl::{ncclAllGather, ncclAllReduce, ncclCommAbort, ncclCommInitAll};
use super::tests::made;
use super::*;

/// A GPU with a stream, an end of a communicator, and a buffer of four bf16 that are its ordinal plus one.
#[derive(Clone, Copy)]
struct Rank {
    gpu: usize,
    stream: usize,
    communicator: usize,
    buffer: u64,
}

/// A fault is for good, so each test has GPUs of its own.
fn ranks(gpus: [c_int; 2]) -> [Rank; 2] {
    let ends = made([0; 2], |out| unsafe { ncclCommInitAll(out.cast(), 2, gpus.as_ptr()) });
    [0, 1].map(|rank| unsafe {
        let gpu = gpus[rank] as usize;
        cuCtxSetCurrent(CONTEXT + gpu);
        let pool = made(0, |out| cuDeviceGetDefaultMemPool(out, gpus[rank]));
        assert_eq!(cuMemPoolSetAccess(pool, &[LOCATION_IS_DEVICE, gpus[1 - rank], READ_AND_WRITE], 1), 0);
        let stream = made(0, |out| cuStreamCreate(out, 1));
        let buffer = made(0, |out| cuMemAllocAsync(out, 8, stream));
        assert_eq!(cuMemcpyHtoDAsync_v2(buffer, [bf16::from_f32(gpu as f32 + 1.0); 4].as_ptr().cast(), 8, stream), 0);
        Rank { gpu, stream, communicator: ends[rank], buffer }
    })
}

impl Rank {
    fn all_reduce(self) -> c_int {
        unsafe { cuCtxSetCurrent(CONTEXT + self.gpu) };
        ncclAllReduce(self.buffer, self.buffer, 4, 9, 0, self.communicator, self.stream)
    }

    fn all_gather(self, rank: u64) -> c_int {
        unsafe { cuCtxSetCurrent(CONTEXT + self.gpu) };
        ncclAllGather(self.buffer + 4 * rank, self.buffer, 1, 7, self.communicator, self.stream)
    }

    fn read(self) -> Option<[f32; 4]> {
        let mut values = [bf16::ZERO; 4];
        let code = unsafe {
            cuCtxSetCurrent(CONTEXT + self.gpu)
                + cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), self.buffer, 8, self.stream)
        };
        (code == 0).then(|| values.map(f32::from))
    }

    fn fault(self) -> String {
        assert_eq!(self.read(), None);
        device().gpus[self.gpu].fault.clone().unwrap()
    }
}

#[test]
fn a_collective_waits_for_every_rank_or_for_an_abort() {
    let [first, second] = ranks([0, 1]);
    assert_eq!(first.all_gather(0), 0);
    let waiting = std::thread::spawn(move || first.read());
    assert_eq!(second.all_gather(1), 0);
    assert_eq!(waiting.join().unwrap(), Some([1.0, 1.0, 2.0, 2.0]));
    assert_eq!([first.all_reduce(), second.all_reduce()], [0; 2]);
    assert_eq!([first.read(), second.read()], [Some([2.0, 2.0, 4.0, 4.0]); 2]);

    assert_eq!(first.all_reduce(), 0);
    let waiting = std::thread::spawn(move || first.read());
    assert_eq!(ncclCommAbort(first.communicator), 0);
    assert_eq!(waiting.join().unwrap(), Some([2.0, 2.0, 4.0, 4.0]));
    assert_ne!(first.all_reduce(), 0);
}

#[test]
fn collectives_in_a_different_order_are_a_fault() {
    let [first, second] = ranks([2, 3]);
    assert_eq!([first.all_reduce(), first.all_gather(0), second.all_gather(1), second.all_reduce()], [0; 4]);
    assert!([first, second].iter().all(|rank| rank.fault().contains("different order")));
}

#[test]
fn a_graph_on_only_one_rank_is_a_fault() {
    let [first, second] = ranks([4, 5]);
    unsafe {
        assert_eq!([cuStreamBeginCapture_v2(second.stream, 1), second.all_reduce()], [0; 2]);
        let graph = made(0, |out| cuStreamEndCapture(second.stream, out));
        assert_eq!([cuGraphLaunch(graph, second.stream), first.all_reduce()], [0; 2]);
    }
    assert!(first.fault().contains("only one has it from a graph"));
}

#[test]
fn a_buffer_or_a_stream_of_another_gpu_is_refused() {
    let [first, second] = ranks([0, 1]);
    assert_ne!(Rank { buffer: second.buffer, ..first }.all_reduce(), 0);
    assert_ne!(Rank { stream: second.stream, ..first }.all_reduce(), 0);
    assert_eq!(Rank { buffer: second.buffer, ..first }.read(), None);
    // Each rank must send from its own part.
    assert_ne!(second.all_gather(0), 0);
}

#[test]
fn a_result_cannot_be_read_on_another_stream_until_it_is_there() {
    let [first, second] = ranks([6, 7]);
    let other_stream = Rank { stream: made(0, |out| unsafe { cuStreamCreate(out, 1) }), ..second };
    assert_eq!([first.all_reduce(), second.all_reduce()], [0; 2]);
    assert_eq!(other_stream.read(), None);
    assert_eq!([second.read(), other_stream.read()], [Some([15.0; 4]); 2]);
}
