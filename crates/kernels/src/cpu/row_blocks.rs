//! Takes blocks of rows through a chain of operations, each block on one thread.
//!
//! Normally each operation is divided among the threads, so a row moves between cores and out of their caches several
//! times in a layer. For a small encoder that takes a sixth of the time. Here a block's activations stay in one core's
//! cache, and the weights move instead. Results are unchanged, since no operation depends on how its rows are grouped.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::Cpu;
use super::linear::Linear;
use super::memory::Buffer;
use super::tile::EvenSplit;
use crate::RowOperation;
use crate::device::run_in_order;

/// The most rows in a block. With more, the activations of a small MLP outgrow a core's cache.
const MAX_BLOCK_ROWS: usize = 60;
/// With fewer rows per thread than this, the threads would be bound by reading the weights.
const MIN_THREAD_ROWS: usize = 36;
/// Every thread reads all of the chain's weights for each block, so they must fit in the cache that the cores share.
const MAX_WEIGHT_BYTES: usize = 8 << 20;

type Operation<'a> = RowOperation<'a, Linear, Vec<f32>>;

impl Cpu {
    /// As [`crate::Device::run_chain`].
    pub(super) fn run_by_blocks(&mut self, chain: &[Operation<'_>], buffers: &mut [&mut Buffer], kept: usize) {
        let rows = self.all_rows.len();
        let pool = &self.workspace.pool;
        let threads = pool.threads();
        if rows < threads * MIN_THREAD_ROWS || !suits_blocks(chain) {
            return run_in_order(self, chain, buffers);
        }
        // Each thread starts with an equal share of the rows.
        let shares = Vec::from_iter(EvenSplit::into_parts(rows, threads).ranges(0));
        let blocks_per_share = rows.div_ceil(threads).div_ceil(MAX_BLOCK_ROWS);
        let blocks_of = |share: &Range<usize>| EvenSplit::into_parts(share.len(), blocks_per_share).ranges(share.start);
        let blocks = Vec::from_iter(shares.iter().flat_map(blocks_of));
        let isa = self.workspace.isa;
        let on_one_thread = || Mutex::new(Self::new(isa, NonZeroUsize::MIN).expect("no thread has to be started"));
        self.of_each_thread.resize_with(threads, on_one_thread);

        let (of_each_thread, buffers) = (&self.of_each_thread, &*buffers);
        pool.run(blocks.len(), 1, &|thread, task| {
            let block = blocks[task.start].clone();
            // With several blocks to a share, any block fits in any share. A thread then uses the same working rows for all.
            let first_working_row = if blocks_per_share > 1 { shares[thread].start } else { block.start };
            let working_rows = first_working_row..first_working_row + block.len();
            let mut parts = Vec::with_capacity(buffers.len());
            for (place, buffer) in buffers.iter().enumerate() {
                let rows = if place < kept { block.clone() } else { working_rows.clone() };
                // SAFETY: each block belongs to one task, no two tasks use the same working rows at once, and the buffers are borrowed
                // until all tasks have ended.
                parts.push(unsafe { buffer.alias_rows(rows) });
            }
            let mut device = of_each_thread[thread].lock().unwrap_or_else(PoisonError::into_inner);
            device.all_rows = Vec::from_iter(0..block.len());
            run_in_order(&mut *device, chain, &mut Vec::from_iter(&mut parts));
        });
    }
}

fn suits_blocks(chain: &[Operation<'_>]) -> bool {
    let weight_bytes = |operation: &Operation<'_>| match operation {
        RowOperation::Linear { matrix, .. } => matrix.plain_bytes(),
        _ => Some(0),
    };
    chain.iter().map(weight_bytes).sum::<Option<usize>>().is_some_and(|bytes| bytes <= MAX_WEIGHT_BYTES)
}
