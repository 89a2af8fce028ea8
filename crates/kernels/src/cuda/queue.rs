//! A step's tables and launches, which are gathered on the host and go to the GPU together.
//!
//! Everything that differs between two steps of one bucket is in the tables, so their launches are equal, and a CUDA
//! graph captured from the first serves both. The launches are still compared, so a graph is never replayed for
//! different work.

use std::collections::HashMap;

use bytemuck::Pod;

use super::driver::{Array, Gpu, Graph, Grid, Launch, Pinned, Ptr};
use crate::DeviceError;
use crate::exchange::Exchange;

/// The most graphs that a bucket keeps, since it sees many kinds of step. The model's step picks from every row, from
/// some or from none, and may be sent in parts. A draft head has its first guess, its later guesses, and the step that
/// only writes its keys and values. The model's steps also differ if they have adapters, or follow an image. The ranks
/// vote with one bit for each graph.
const GRAPHS_PER_BUCKET: usize = u32::BITS as usize;
/// Tables are sent up to five times before a step is read: for its first layers, its other layers, its picks, and two steps of its
/// draft head. With this many buffers, none is needed again while its copy is waiting behind a step.
const PINNED_BUFFERS: usize = 5;

/// The row count that a bucketed step of this many rows is padded to.
pub(super) fn bucket(rows: usize) -> usize {
    match rows {
        0..=8 => rows.next_power_of_two(),
        9..=128 => rows.next_multiple_of(8),
        _ => rows.next_multiple_of(rows.next_power_of_two() / 8),
    }
}

pub(super) struct Queue {
    /// Tables of a fixed size grow down from `middle`, and the rest grow up, so that one copy takes both.
    tables: Vec<u8>,
    low: usize,
    middle: usize,
    high: usize,
    device: Array<u8>,
    /// The staging buffers, used in rotation since earlier copies may still be pending.
    pinned: Vec<Pinned>,
    launches: Vec<Launch>,
    /// For each bucket, the oldest first.
    graphs: HashMap<usize, Vec<Captured>>,
}

struct Captured {
    launches: Vec<Launch>,
    /// `None` if they could not be captured.
    graph: Option<Graph>,
}

impl Queue {
    /// A queue with room for this many bytes of each kind of table. Alignment adds up to 7 bytes to each table.
    pub(super) fn new(gpu: &Gpu, fixed: usize, variable: usize) -> Result<Self, DeviceError> {
        let middle = fixed.next_multiple_of(8);
        let len = middle + variable;
        Ok(Self {
            tables: vec![0; len],
            low: middle,
            middle,
            high: middle,
            device: gpu.alloc(len)?,
            pinned: (0..PINNED_BUFFERS).map(|_| gpu.pinned(len)).collect::<Result<_, _>>()?,
            launches: Vec::new(),
            graphs: HashMap::new(),
        })
    }

    /// Adds a table whose size depends only on the bucket, and returns its device address. Only such a table may be
    /// passed directly to a launch.
    pub(super) fn fixed_table<T: Pod>(&mut self, values: &[T]) -> Ptr<T> {
        self.low -= size_of_val(values).next_multiple_of(8);
        self.place(self.low, values)
    }

    /// Adds a table of variable size, and returns its device address. It may be reached only through another table.
    pub(super) fn variable_table<T: Pod>(&mut self, values: &[T]) -> Ptr<T> {
        let start = self.high.next_multiple_of(8);
        self.high = start + size_of_val(values);
        self.place(start, values)
    }

    fn place<T: Pod>(&mut self, start: usize, values: &[T]) -> Ptr<T> {
        self.tables[start..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        self.device.ptr.add(start).cast()
    }

    pub(super) fn has_variable_tables(&self) -> bool {
        self.high > self.middle
    }

    pub(super) fn has_variable_room(&self, bytes: usize) -> bool {
        self.high + bytes <= self.tables.len()
    }

    pub(super) fn launch<P: Pod>(&mut self, kernel: &'static str, grid: Grid, parameters: P) {
        self.push(Launch::new(kernel, grid, parameters));
    }

    pub(super) fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    /// The launches that have not been sent yet.
    pub(super) fn launches(&mut self) -> &mut Vec<Launch> {
        &mut self.launches
    }

    /// Sends the tables and then the launches, as the graph of `bucket` if that is given. The tables stay.
    pub(super) fn flush(&mut self, gpu: &Gpu, votes: &Exchange<u32>, bucket: Option<usize>) -> Result<(), DeviceError> {
        if self.launches.is_empty() {
            return Ok(());
        }
        let sent = self.send_tables().and_then(|()| match bucket {
            Some(bucket) => self.replay(gpu, votes, bucket),
            None => gpu.issue(&self.launches),
        });
        self.launches.clear();
        sent
    }

    /// The copy is queued behind the kernels that read what was sent before.
    fn send_tables(&mut self) -> Result<(), DeviceError> {
        let tables = &self.tables[self.low..self.high];
        self.pinned.rotate_left(1);
        self.pinned[0].bytes()?[..tables.len()].copy_from_slice(tables);
        self.pinned[0].send(self.device.ptr.add(self.low), tables.len())
    }

    /// Replays or captures the bucket's graph. NCCL needs either all ranks to replay graphs from the same capture, or
    /// none to use a graph, so the ranks vote on both decisions.
    fn replay(&mut self, gpu: &Gpu, votes: &Exchange<u32>, bucket: usize) -> Result<(), DeviceError> {
        let graphs = self.graphs.entry(bucket).or_default();
        let fitting = graphs.iter().enumerate().filter(|(_, captured)| captured.launches == self.launches);
        let fitting_all = unanimous_bits(votes, fitting.fold(0, |bits, (index, _)| bits | 1 << index))?;
        let mut index = fitting_all.trailing_zeros() as usize;
        if fitting_all == 0 {
            if graphs.len() == GRAPHS_PER_BUCKET {
                graphs.remove(0);
            }
            // The KV pool may have left no memory for a graph. Any worse fault will show in the launches too.
            let graph = gpu.capture(&self.launches);
            let graph = graph.inspect_err(|cause| tracing::warn!("steps of {bucket} rows will have no graph: {cause}"));
            let all_have_one = unanimous_bits(votes, graph.is_ok().into())? != 0;
            index = graphs.len();
            graphs.push(Captured { launches: self.launches.clone(), graph: graph.ok().filter(|_| all_have_one) });
        }
        graphs[index].graph.as_ref().map_or_else(|| gpu.issue(&self.launches), Graph::replay)
    }

    /// Clears the variable tables. Call it only when no unflushed launch needs them.
    pub(super) fn clear_variable_tables(&mut self) {
        self.high = self.middle;
    }

    /// Clears both kinds of table. Call it only when no unflushed launch needs them.
    pub(super) fn clear_tables(&mut self) {
        (self.low, self.high) = (self.middle, self.middle);
    }
}

/// The bits that every rank has set.
fn unanimous_bits(votes: &Exchange<u32>, own: u32) -> Result<u32, DeviceError> {
    Ok(votes.post(|vote| *vote = vec![own])?.slices().iter().fold(own, |bits, vote| bits & vote[0]))
}
