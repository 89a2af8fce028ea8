//! The tuned CPU device.
//!
//! Results are batch-invariant: within one instruction set, a token's logits do not depend on the rest of the batch,
//! on how its prompt was chunked, or on the number of threads. `tile` and `attention` say how.
#![allow(unsafe_code)]

mod activation;
mod adapters;
mod attention;
mod bidirectional;
mod by_head;
mod ceilings;
mod codes;
mod convolution;
mod device;
mod entry;
mod experts;
mod host;
mod kv;
mod linear;
mod logits;
mod matmul;
mod matrix;
mod memory;
mod mxfp4;
mod narrow;
mod pairs;
mod pick;
mod planes;
mod pool;
mod ranks;
mod recurrence;
mod rope;
mod round;
mod routing;
mod row_blocks;
mod rows;
mod simd;
mod states;
mod tile;
mod topology;
mod transfer;
// Under an emulator, loading its weights would take minutes.
#[cfg(all(test, target_arch = "x86_64"))]
mod work_for_every_thread;

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Mutex;

use self::adapters::Adapters;
pub use self::ceilings::Ceilings;
pub use self::host::memory_left;
use self::kv::Slots;
use self::linear::{Activations, Linear, Product, Workspace};
use self::logits::Logits;
use self::memory::{Arena, Buffer, Disjoint};
use self::pool::Pool;
pub use self::simd::Isa;
use self::simd::with_simd;
pub use self::topology::default_threads;
use crate::exchange::Exchange;
use crate::state::StateRun;
use crate::{Batch, DeviceError, Picked, Write};

/// Logits are computed this many rows at a time, which bounds their memory however many are wanted.
const LOGIT_ROWS: usize = 48;
/// The most rows that a task takes in the operations that go row by row.
const ROW_GRAIN: usize = 16;

/// The processor, as a [`Device`]. Operations run as they are called.
pub struct Cpu {
    workspace: Workspace,
    /// For each thread, a single-threaded device on which it runs its blocks of rows. They are created on first use.
    of_each_thread: Vec<Mutex<Cpu>>,
    weights: Arena,
    /// Buffers of logits, keyed by width, since a draft head may have a smaller vocabulary than its model.
    logits: HashMap<usize, Buffer>,
    /// Activation buffers for expert layers and per-head layers, keyed by their rows and two widths.
    activations: HashMap<[usize; 3], Activations>,
    batch: Batch,
    /// `0..rows` of the current batch.
    all_rows: Vec<usize>,
    /// Where the current batch's rows go in the KV pool, for each group of layers that has asked.
    slots: Vec<Slots>,
    /// The state runs of each sequence in the current batch.
    state_runs: Vec<Vec<StateRun>>,
    /// For each row of a batch that has images, how many later tokens of its image there are.
    later_image_tokens: Vec<usize>,
    adapters: Option<Adapters>,
    exchange: Exchange<f32>,
    /// The core to pin the calling thread to, if this device is one of several ranks and its workers are pinned.
    own_core: topology::Core,
    last_picked: Vec<Option<u32>>,
    submitted: VecDeque<Vec<Option<Picked>>>,
    fault: Option<DeviceError>,
}

fn no_threads(threads: NonZeroUsize, error: &std::io::Error) -> DeviceError {
    DeviceError::Fault(format!("could not start {threads} threads: {error}"))
}

impl Cpu {
    /// Starts `threads - 1` workers. The thread that calls an operation is the last.
    pub fn new(isa: Isa, threads: NonZeroUsize) -> Result<Self, DeviceError> {
        Ok(Self::on_pool(isa, Pool::new(threads.get()).map_err(|error| no_threads(threads, &error))?))
    }

    /// Devices to be the ranks of one model, which divide the threads evenly. With a thread for every core and a rank for every NUMA node, each
    /// rank's threads and memory are on a node of its own.
    pub fn for_ranks(isa: Isa, threads: NonZeroUsize, ranks: NonZeroUsize) -> Result<Vec<Self>, DeviceError> {
        let pools = Pool::for_ranks(threads.get(), ranks.get()).map_err(|error| no_threads(threads, &error))?;
        Ok(pools.into_iter().map(|(pool, own_core)| Self { own_core, ..Self::on_pool(isa, pool) }).collect())
    }

    /// Another device on the same threads, with these kernels.
    #[must_use]
    pub fn share_with(&self, isa: Isa) -> Self {
        Self::on_pool(isa, self.workspace.pool.clone())
    }

    /// The kernels that it uses.
    pub fn isa(&self) -> Isa {
        self.workspace.isa
    }

    /// Measures the peak memory bandwidth and arithmetic rates of the threads. That takes a few seconds, and a gibibyte
    /// of memory.
    pub fn measure_ceilings(&self) -> Result<Ceilings, DeviceError> {
        ceilings::measure(self.isa(), &self.workspace.pool)
    }

    fn on_pool(isa: Isa, pool: Pool) -> Self {
        Self {
            workspace: Workspace::new(isa, pool),
            of_each_thread: Vec::new(),
            weights: Arena::default(),
            logits: HashMap::new(),
            activations: HashMap::new(),
            batch: Batch::default(),
            all_rows: Vec::new(),
            slots: Vec::new(),
            state_runs: Vec::new(),
            later_image_tokens: Vec::new(),
            adapters: None,
            exchange: Exchange::default(),
            own_core: Vec::new(),
            last_picked: Vec::new(),
            submitted: VecDeque::new(),
            fault: None,
        }
    }

    fn end_step(&mut self, picked: Result<Vec<Option<Picked>>, DeviceError>) {
        match picked {
            Ok(picked) => {
                if !picked.is_empty() {
                    self.last_picked = picked.iter().map(|picked| picked.as_ref().map(|picked| picked.token)).collect();
                }
                self.submitted.push_back(picked);
            }
            Err(error) => self.fault = Some(error),
        }
    }

    fn pick_all(
        &mut self,
        hidden: &Buffer,
        head: &Linear,
        softcap: Option<f32>,
    ) -> Result<Vec<Option<Picked>>, DeviceError> {
        let isa = self.isa();
        let vocab = head.whole_table.unwrap_or(head.outputs());
        for width in [head.outputs(), vocab] {
            if let Entry::Vacant(entry) = self.logits.entry(width) {
                entry.insert(Buffer::new(LOGIT_ROWS, width)?);
            }
        }
        let mut picked = vec![None; self.batch.picks.len()];
        for (picks, picked) in self.batch.picks.chunks(LOGIT_ROWS).zip(picked.chunks_mut(LOGIT_ROWS)) {
            let rows: Vec<usize> = picks.iter().map(|pick| pick.row).collect();
            let out = self.logits.get_mut(&head.outputs()).expect("each width has a buffer");
            Product { x: hidden, rows: &rows, groups: &[(head, rows.len())], write: Write::Replace, out }
                .run(&mut self.workspace);
            let post = |_| ranks::post_rows(&self.exchange, &self.workspace.pool, out, rows.len());
            let shares = head.whole_table.map(post).transpose()?;
            let logits = self.logits.get_mut(&vocab).expect("each width has a buffer");
            if let Some(shares) = shares {
                ranks::join_shares(&self.workspace.pool, &shares.slices(), logits, rows.len());
            }

            let logits = logits.share();
            let picked = Disjoint::new(picked);
            let pick_row = |row: usize, pool: Option<&Pool>| {
                // SAFETY: each row is picked from once.
                let (values, picked) = unsafe { (logits.row(row), picked.part(row, 1)) };
                picked[0] = with_simd!(isa, |simd| {
                    let mut logits = Logits { simd, values, pool };
                    if let Some(cap) = softcap {
                        logits.softcap(cap);
                    }
                    pick::pick(logits, vocab, &picks[row])
                });
            };
            // Splitting one row across threads takes several extra jobs, which pays only if most threads would
            // otherwise be idle.
            let pool = &self.workspace.pool;
            if picks.len().pow(2) < pool.threads() {
                (0..picks.len()).for_each(|row| pick_row(row, Some(pool)));
            } else {
                pool.run(picks.len(), 1, &|_, rows| pick_row(rows.start, None));
            }
        }
        Ok(picked)
    }

    fn reserve_activations(&mut self, needs: [usize; 3]) -> Result<(), DeviceError> {
        if let Entry::Vacant(entry) = self.activations.entry(needs) {
            entry.insert(Activations::new(needs)?);
        }
        Ok(())
    }

    fn adapters(&mut self) -> &mut Adapters {
        self.adapters.as_mut().expect("`reserve_adapters` comes first")
    }

    fn positions(&self) -> Vec<usize> {
        self.batch.rows().map(|(_, position)| position).collect()
    }

    /// Calls `operation(row, out[row])` for each row of the batch.
    fn for_each_row(&self, out: &mut Buffer, operation: impl Fn(usize, &mut [f32]) + Sync) {
        self.for_rows(0..self.all_rows.len(), out, operation);
    }

    /// Like `for_each_row`, for these rows of `out`. `operation` gets indices that start from 0.
    fn for_rows(&self, rows: Range<usize>, out: &mut Buffer, operation: impl Fn(usize, &mut [f32]) + Sync) {
        let out = out.share();
        let pool = &self.workspace.pool;
        pool.run(rows.len(), pool.grain(rows.len(), ROW_GRAIN), &|_, own| {
            for index in own {
                // SAFETY: each row belongs to one task.
                operation(index, unsafe { out.row(rows.start + index) });
            }
        });
    }
}
