//! What the stand-in NCCL does.
//!
//! A collective runs once the host waits for it and every rank has queued its own. Until then the waiting thread blocks, as it would on a GPU.

use half::bf16;

use super::state::{Device, Outcome, invalid};
use super::stream::Work;

/// One GPU's end of a communicator.
pub(super) struct Communicator {
    pub(super) gpu: usize,
    /// The indices of all the ends, in the order of their ranks.
    pub(super) ends: std::ops::Range<usize>,
    /// Whether it has been aborted or destroyed.
    pub(super) is_closed: bool,
    /// The stream that has its collectives.
    stream: Option<usize>,
    /// How many of those have been captured in graphs.
    captured: usize,
}

/// What must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    /// Of this many bf16.
    AllReduce(usize),
    /// Of this many bytes from each rank.
    AllGather(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Collective {
    end: usize,
    operation: Operation,
    /// Its place among its rank's captured collectives, if it is one. NCCL needs that to be the same on every rank too.
    capture: Option<usize>,
    send: u64,
    receive: u64,
}

impl Device {
    /// Gives the handles of a new communicator's ends.
    pub(super) fn connect(&mut self, gpus: &[usize]) -> Outcome<std::ops::Range<usize>> {
        if (1..gpus.len()).any(|index| gpus[..index].contains(&gpus[index])) {
            return Err(invalid(format!("two ranks have the same GPU, in {gpus:?}")));
        }
        let ends = self.communicators.len()..self.communicators.len() + gpus.len();
        let end = |&gpu| Communicator { gpu, ends: ends.clone(), is_closed: false, stream: None, captured: 0 };
        self.communicators.extend(gpus.iter().map(end));
        Ok(ends.start + 1..ends.end + 1)
    }

    pub(super) fn communicator(&mut self, handle: usize) -> Outcome<&mut Communicator> {
        let found = self.communicators.get_mut(handle.wrapping_sub(1)).filter(|end| !end.is_closed);
        found.ok_or_else(|| invalid("no such communicator".into()))
    }

    pub(super) fn enqueue_collective(
        &mut self,
        handle: usize,
        operation: Operation,
        [send, receive]: [u64; 2],
        stream: usize,
    ) -> Outcome {
        let queue = self.stream(stream)?;
        let (gpu, is_capturing) = (queue.gpu, queue.is_capturing());
        let end = self.communicator(handle)?;
        if end.gpu != gpu {
            return Err(invalid(format!(
                "wrong device: the communicator is on GPU {}, and the stream on GPU {gpu}",
                end.gpu
            )));
        }
        if *end.stream.get_or_insert(stream) != stream {
            return Err(invalid("a communicator on two streams is not simulated".into()));
        }
        end.captured += usize::from(is_capturing);
        let capture = is_capturing.then_some(end.captured);
        self.enqueue(stream, Work::Collective(Collective { end: handle - 1, operation, capture, send, receive }))
    }

    /// Checks the result's buffer of a collective that is being queued, and keeps other streams from it.
    pub(super) fn announce(&mut self, stream: usize, collective: &Collective) -> Outcome {
        let len = match collective.operation {
            Operation::AllReduce(count) => count * size_of::<bf16>(),
            Operation::AllGather(bytes) => bytes * self.communicators[collective.end].ends.len(),
        };
        let Communicator { gpu, ref ends, .. } = self.communicators[collective.end];
        let mut peers = ends.clone().map(|end| self.communicators[end].gpu);
        if let Some(peer) = peers.find(|peer| *peer != gpu && !self.gpus[gpu].peers.contains(peer)) {
            return Err(invalid(format!(
                "NCCL may use a buffer of GPU {gpu} from GPU {peer}, which has no access to its pool"
            )));
        }
        self.act_as(stream);
        self.global.begin_collective(collective.receive, len).map_err(invalid)
    }

    /// Runs the collective that is next on a stream, after the work that the other ranks have before theirs. False if one is not there yet.
    pub(super) fn try_collective(&mut self, stream: usize, own: Collective) -> bool {
        let Communicator { gpu, is_closed, ref ends, .. } = self.communicators[own.end];
        if is_closed {
            // An aborted collective ends at once, with no result.
            self.gpus[gpu].fault = self.finish(stream, own).err();
            return true;
        }
        let mut all = Vec::new();
        for end in ends.clone() {
            let Some(arrival) = self.run_up_to_collective(end) else { return false };
            all.push(arrival);
        }
        self.progress += 1;
        if let Err(fault) = self.run_together(&all) {
            for (stream, _) in all {
                self.gpus[self.streams[stream].gpu].fault = Some(fault.clone());
            }
        }
        true
    }

    /// Gives a rank's stream and its next collective, if it gets that far.
    fn run_up_to_collective(&mut self, end: usize) -> Option<(usize, Collective)> {
        let Communicator { gpu, is_closed, stream, .. } = self.communicators[end];
        let stream = stream.filter(|_| !is_closed && self.gpus[gpu].fault.is_none())?;
        self.streams[stream].pending.iter().find(|work| matches!(work, Work::Collective(_)))?;
        loop {
            if let Work::Collective(collective) = self.streams[stream].pending[0] {
                return self.gpus[gpu].fault.is_none().then_some((stream, collective));
            }
            self.run_next(stream).then_some(())?;
        }
    }

    fn run_together(&mut self, all: &[(usize, Collective)]) -> Result<(), String> {
        let (_, first) = all[0];
        let mut sent = Vec::new();
        for (rank, &(stream, own)) in all.iter().enumerate() {
            if (own.operation, own.end) != (first.operation, first.end + rank) {
                return Err(format!(
                    "collectives in a different order: rank 0 has {:?}, and rank {rank} has {:?}",
                    first.operation, own.operation
                ));
            }
            if own.capture != first.capture {
                return Err(format!(
                    "ranks 0 and {rank} have a collective from different captures, or only one has it from a graph"
                ));
            }
            let (Operation::AllReduce(count) | Operation::AllGather(count)) = own.operation;
            let element = if own.operation == Operation::AllReduce(count) { size_of::<bf16>() } else { 1 };
            self.act_as(stream);
            self.global.read(own.send, sent.push_mut(vec![0; count * element]))?;
        }
        let result = match first.operation {
            Operation::AllReduce(_) => sent.into_iter().reduce(add_rounded).unwrap_or_default(),
            Operation::AllGather(_) => sent.concat(),
        };
        for &(stream, own) in all {
            self.finish(stream, own)?;
            self.global.write(own.receive, &result)?;
            let counters = &mut self.streams[stream].counters;
            match own.operation {
                Operation::AllReduce(_) => counters.all_reduces += 1,
                Operation::AllGather(_) => counters.all_gathers += 1,
            }
        }
        Ok(())
    }

    fn finish(&mut self, stream: usize, collective: Collective) -> Result<(), String> {
        self.streams[stream].pop();
        self.act_as(stream);
        self.global.end_collective(collective.receive)
    }
}

/// Each partial sum is rounded to bf16, as it is on its way round NCCL's ring.
fn add_rounded(mut sums: Vec<u8>, terms: Vec<u8>) -> Vec<u8> {
    for (sum, term) in sums.as_chunks_mut().0.iter_mut().zip(terms.as_chunks().0) {
        *sum = (bf16::from_le_bytes(*sum) + bf16::from_le_bytes(*term)).to_le_bytes();
    }
    sums
}
