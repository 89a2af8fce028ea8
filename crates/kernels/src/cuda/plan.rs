//! The per-step tables that tell the attention kernels where to read and write in the KV pool.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use super::driver::Ptr;
use super::pieces::{self, Room};
use super::{
    AttentionMerge, AttentionPiece, AttentionTask, Cuda, DECODE_ROWS, LATENT_ROWS, LatentMerge, NONE, PAGE,
    latent_pieces, padded,
};
use crate::{Heads, KvLayer, StepLimits};

/// The fewest query rows that any kernel of prefill has in a task.
const LEAST_PREFILL_ROWS: usize = 32;
/// A sequence with no more query rows than this goes to the kernels of decoding, which can split its positions.
const MOST_DECODED_ROWS: u32 = 4 * DECODE_ROWS;
/// Decoding is split until each multiprocessor has this many blocks, which keep enough loads in flight to saturate memory.
const BLOCKS_PER_MULTIPROCESSOR: usize = 6;

/// A list that will be on the device.
#[derive(Clone, Copy)]
pub(super) struct Table<T> {
    pub(super) ptr: Ptr<T>,
    pub(super) len: usize,
}

/// The work of decoding attention.
#[derive(Clone, Copy)]
pub(super) struct Decoding {
    /// The table's length counts only each thread block's first piece.
    pub(super) pieces: Table<AttentionPiece>,
    pub(super) merges: Table<AttentionMerge>,
}

#[derive(Clone, Copy)]
pub(super) struct LatentWork {
    pub(super) pieces: Table<AttentionPiece>,
    pub(super) merges: Table<LatentMerge>,
}

/// Where one step's tokens go in a pool, and the attention that follows. The layers of a group share it.
pub(super) struct Plan {
    /// The first layer that needed it.
    layer: KvLayer,
    slots: Ptr<u32>,
    /// A task for each sequence, with all its query rows. A query row is one head of one token.
    sequences: Vec<AttentionTask>,
    prefill: Option<Table<AttentionTask>>,
    /// The tasks of the step's images, and the position at which each task's image ends.
    images: Option<(Table<AttentionTask>, Ptr<u32>)>,
    /// The decoding work by window: one entry for the window of the first layer that attended, and then one for no
    /// window, which serves layers with any other window.
    decoding: Vec<(u32, Decoding)>,
    /// A pool of latents uses this instead of the prefill and decoding tables. It takes less room than they do.
    latent: Option<LatentWork>,
}

impl Plan {
    /// The most that a plan for layers with these heads takes, in fixed and in variable tables.
    pub(super) fn bytes(limits: &StepLimits, heads: Heads, multiprocessors: usize) -> (usize, usize) {
        let prefill = (limits.rows + limits.rows * heads.group() / LEAST_PREFILL_ROWS) * size_of::<AttentionTask>();
        let blocks = limits.rows * heads.group().div_ceil(DECODE_ROWS as usize) + busy_blocks(heads, multiprocessors);
        let decoding =
            pieces::PIECES_PER_BLOCK * blocks * size_of::<AttentionPiece>() + limits.rows * size_of::<AttentionMerge>();
        let tables = limits.sequences * (limits.context.div_ceil(PAGE as usize) + 2);
        // There are no more image tasks than prefill tasks, and each one's end position is smaller than a task.
        (3 * prefill + 2 * decoding + limits.rows * size_of::<u32>() + 8, tables * size_of::<u32>())
    }
}

/// The blocks for each KV head that keep the GPU busy.
fn busy_blocks(heads: Heads, multiprocessors: usize) -> usize {
    (BLOCKS_PER_MULTIPROCESSOR * multiprocessors / heads.kv.max(1)).max(1)
}

impl Cuda {
    /// Each row's place in the pool.
    pub(super) fn kv_slots(&mut self, layer: KvLayer) -> Ptr<u32> {
        self.plan(layer).slots
    }

    /// Tasks of up to `task_rows` for the sequences that are not [decoded](Self::decoding), longest first.
    pub(super) fn prefill_tasks(&mut self, layer: KvLayer, task_rows: usize) -> Table<AttentionTask> {
        let is_decoded = self.is_decoded(layer);
        let plan = self.plan(layer);
        if let Some(table) = plan.prefill {
            return table;
        }
        let sequences = plan.sequences.iter().filter(|sequence| !is_decoded(sequence));
        let mut tasks: Vec<_> = sequences.flat_map(|&sequence| pieces::tasks_of(sequence, task_rows as u32)).collect();
        let group = layer.layout.heads.group() as u32;
        tasks.sort_by_key(|task| Reverse(task.start + (task.first_row + task.rows) / group));
        let table = self.table(&tasks);
        *self.plan(layer).prefill.insert(table)
    }

    /// Tasks of up to `task_rows` for the step's images, and the position at which each task's image ends.
    pub(super) fn image_tasks(&mut self, layer: KvLayer, task_rows: usize) -> (Table<AttentionTask>, Ptr<u32>) {
        let images = self.step.images.clone();
        let plan = self.plan(layer);
        if let Some(tables) = plan.images {
            return tables;
        }
        let group = layer.layout.heads.group() as u32;
        let mut tasks = Vec::new();
        let mut ends = Vec::new();
        for image in images {
            let (first_row, len) = (image.start as u32, image.len() as u32);
            let sequence = plan.sequences.iter().rfind(|sequence| sequence.first_token <= first_row);
            let sequence = *sequence.expect("an image's rows are those of one sequence");
            let start = sequence.start + first_row - sequence.first_token;
            let whole = AttentionTask { first_token: first_row, start, rows: len * group, ..sequence };
            tasks.extend(pieces::tasks_of(whole, task_rows as u32));
            ends.resize(tasks.len(), start + len);
        }
        let tables = (self.table(&tasks), self.table(&ends).ptr);
        *self.plan(layer).images.insert(tables)
    }

    /// The work of latent attention, which has one kernel for prefill and decoding.
    pub(super) fn latent_work(&mut self, layer: KvLayer) -> LatentWork {
        let plan = self.plan(layer);
        if let Some(work) = plan.latent {
            return work;
        }
        let tasks: Vec<_> =
            plan.sequences.iter().flat_map(|&sequence| pieces::tasks_of(sequence, LATENT_ROWS)).collect();
        let multiprocessors = if self.options.deterministic { 0 } else { self.gpu.multiprocessors };
        let (mut pieces, mut merges) = latent_pieces::cut(&tasks, layer.layout.heads.query as u32, multiprocessors);
        if let Some(most_tasks) = self.most_tasks_of_bucket(layer, LATENT_ROWS as usize) {
            pieces.resize(most_tasks + multiprocessors, Zeroable::zeroed());
            merges.resize(most_tasks.min(2 * multiprocessors / 3), Zeroable::zeroed());
        }
        let work = LatentWork { pieces: self.table(&pieces), merges: self.table(&merges) };
        *self.plan(layer).latent.insert(work)
    }

    /// The work for the sequences that have few rows.
    pub(super) fn decoding(&mut self, layer: KvLayer, window: u32) -> Decoding {
        let known = &self.plan(layer).decoding;
        let window = if known.first().is_none_or(|first| first.0 == window) { window } else { u32::MAX };
        if let Some(&(_, decoding)) = known.iter().find(|known| known.0 == window) {
            return decoding;
        }

        let heads = layer.layout.heads;
        let is_decoded = self.is_decoded(layer);
        let sequences: Vec<_> = self.plan(layer).sequences.iter().copied().filter(is_decoded).collect();
        let most_tasks = self.most_tasks_of_bucket(layer, DECODE_ROWS as usize);
        let slot_len = padded(heads.query_width()) + 2 * heads.query;
        let room = Room {
            busy_blocks: busy_blocks(heads, self.gpu.multiprocessors),
            // Where a context is cut depends on the rest of the batch, and decides how its sums round.
            slots: if self.options.deterministic { 0 } else { self.partials.len() / slot_len },
            most_tasks,
        };
        let pieces::Work { mut pieces, blocks, mut merges } =
            pieces::cut(&sequences, heads.group() as u32, window, room);
        if most_tasks.is_some() {
            pieces.resize(pieces::PIECES_PER_BLOCK * blocks, Zeroable::zeroed());
            merges.resize(if room.slots > 0 { self.step.rows } else { 0 }, Zeroable::zeroed());
        }
        let decoding = Decoding { pieces: Table { len: blocks, ..self.table(&pieces) }, merges: self.table(&merges) };
        self.plan(layer).decoding.push((window, decoding));
        decoding
    }

    fn is_decoded(&self, layer: KvLayer) -> impl Fn(&AttentionTask) -> bool + use<> {
        let most_rows =
            if self.step.is_bucketed { u32::MAX } else { MOST_DECODED_ROWS.max(layer.layout.heads.group() as u32) };
        move |sequence| sequence.rows <= most_rows
    }

    /// For a bucketed step, the most tasks that any step of that bucket has. All are padded to that many, so that they
    /// have the same launches.
    fn most_tasks_of_bucket(&self, layer: KvLayer, task_rows: usize) -> Option<usize> {
        self.step.is_bucketed.then(|| self.step.rows * layer.layout.heads.group().div_ceil(task_rows))
    }

    fn table<T: Pod>(&mut self, values: &[T]) -> Table<T> {
        Table { ptr: self.queue().fixed_table(values), len: values.len() }
    }

    /// The plan for this layer's group. The first layer that needs it creates it, since only the pool knows its layout.
    fn plan(&mut self, layer: KvLayer) -> &mut Plan {
        if let Some(index) = self.step.plans.iter().position(|plan| plan.layer.group == layer.group) {
            let plan = &mut self.step.plans[index];
            assert!(plan.layer.shares_slots_with(&layer), "the KV pools of one step must have one layout");
            return plan;
        }
        let layout = layer.layout;
        let batch = &self.step.batch;
        let queue = &mut self.reserved.as_mut().expect("the step has begun").queue;
        let mut slots: Vec<u32> = batch.kv_slots(&layer).into_iter().map(|slot| slot as u32).collect();
        slots.resize(self.step.rows, NONE);
        let mut sequences = Vec::with_capacity(batch.sequences.len());
        let mut first_token = 0;
        for sequence in batch.sequences.iter().filter(|sequence| sequence.len > 0) {
            let blocks = (sequence.start + sequence.len).div_ceil(layout.tokens_per_block);
            sequences.push(AttentionTask {
                table: queue.variable_table(&layer.block_table(&sequence.blocks)[..blocks]),
                first_token,
                start: sequence.start as u32,
                first_row: 0,
                rows: (sequence.len * layout.heads.group()) as u32,
            });
            first_token += sequence.len as u32;
        }
        let plan = Plan {
            layer,
            slots: queue.fixed_table(&slots),
            sequences,
            prefill: None,
            images: None,
            decoding: Vec::new(),
            latent: None,
        };
        self.step.plans.push_mut(plan)
    }
}
