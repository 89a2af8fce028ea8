//! Cuts the contexts of decoding attention into pieces, so that every block of threads has about as many positions.
//!
//! One long context then cannot stall a step, and a few contexts can keep the whole GPU busy.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{AttentionMerge, AttentionPiece, AttentionTask, DECODE_ROWS, MIN_SPLIT_PAGES, NONE, PAGE};

/// There are never more pieces than this many for each block.
pub(super) const PIECES_PER_BLOCK: usize = 2;

/// The limits that the work must fit in. Thread blocks are counted per KV head.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// The blocks that keep the GPU busy.
    pub(super) busy_blocks: usize,
    /// How many partial results of a token there is memory for.
    pub(super) slots: usize,
    /// If set, the number of thread blocks must depend only on this, and not on the sequences.
    pub(super) most_tasks: Option<usize>,
}

pub(super) struct Work {
    /// First the initial piece of each thread block, with the busiest blocks first, and then the remaining pieces. A
    /// block with no work has an empty piece.
    pub(super) pieces: Vec<AttentionPiece>,
    pub(super) blocks: usize,
    pub(super) merges: Vec<AttentionMerge>,
}

/// A sequence, and the pages that any of its new tokens sees.
struct Context {
    sequence: AttentionTask,
    tokens: u32,
    first_page: u32,
    pages: u32,
}

impl Context {
    fn new(sequence: AttentionTask, group: u32, window: u32) -> Self {
        let tokens = sequence.rows / group;
        let first_page = (sequence.start + 1).saturating_sub(window) / PAGE;
        Self { sequence, tokens, first_page, pages: (sequence.start + tokens).div_ceil(PAGE) - first_page }
    }

    fn tasks(&self) -> usize {
        self.sequence.rows.div_ceil(DECODE_ROWS) as usize
    }

    /// The slots that it needs if a piece may have this many pages.
    fn slots(&self, most_pages: usize) -> usize {
        let parts = (self.pages as usize).div_ceil(most_pages);
        if parts > 1 { parts * self.tokens as usize } else { 0 }
    }
}

/// Cuts a sequence's query rows into tasks of up to `task_rows`.
pub(super) fn tasks_of(sequence: AttentionTask, task_rows: u32) -> impl Iterator<Item = AttentionTask> {
    let task =
        move |first_row: u32| AttentionTask { first_row, rows: task_rows.min(sequence.rows - first_row), ..sequence };
    (0..sequence.rows).step_by(task_rows as usize).map(task)
}

/// Each of `sequences` is a task with all of one sequence's query rows. Each token has `group` rows.
pub(super) fn cut(sequences: &[AttentionTask], group: u32, window: u32, room: Room) -> Work {
    let contexts: Vec<_> = sequences.iter().map(|&sequence| Context::new(sequence, group, window)).collect();
    let tasks: usize = contexts.iter().map(Context::tasks).sum();
    let all_pages: usize = contexts.iter().map(|context| context.tasks() * context.pages as usize).sum();
    let blocks = tasks + room.busy_blocks;

    // Cutting costs a merge, so a context stays whole unless it exceeds 1.5 times a block's even share.
    let for_balance = 3 * all_pages / (2 * blocks);
    let for_parallelism = all_pages.div_ceil(room.busy_blocks);
    let mut most_pages = for_balance.min(for_parallelism).max(MIN_SPLIT_PAGES as usize);
    while contexts.iter().map(|context| context.slots(most_pages)).sum::<usize>() > room.slots {
        most_pages *= 2;
    }

    let mut pieces = Vec::with_capacity(blocks);
    let mut merges = Vec::new();
    let mut first_slot = 0;
    for context @ &Context { sequence, tokens, first_page, pages } in &contexts {
        let parts = (pages as usize).div_ceil(most_pages) as u32;
        let start_of = |part: u32| {
            (first_page + (u64::from(part) * u64::from(pages) / u64::from(parts)) as u32).saturating_mul(PAGE)
        };
        for part in 0..parts {
            let first_slot = if parts > 1 { first_slot + part * tokens } else { NONE };
            let piece =
                |task| AttentionPiece { task, first: start_of(part), end: start_of(part + 1), first_slot, next: NONE };
            pieces.extend(tasks_of(sequence, DECODE_ROWS).map(piece));
        }
        if parts > 1 {
            let merge = |token| AttentionMerge {
                row: sequence.first_token + token,
                first_slot: first_slot + token,
                slot_step: tokens,
                parts,
            };
            merges.extend((0..tokens).map(merge));
        }
        first_slot += context.slots(most_pages) as u32;
    }
    let grid = room.most_tasks.map_or(blocks.min(pieces.len()), |most| most + room.busy_blocks);
    Work { pieces: share_out(pieces, blocks, grid), blocks: grid, merges }
}

/// Gives each piece, longest first, to whichever of `blocks` has the least so far. A grid may have more blocks than that.
fn share_out(mut pieces: Vec<AttentionPiece>, blocks: usize, grid: usize) -> Vec<AttentionPiece> {
    let len = |piece: &AttentionPiece| u64::from(piece.end - piece.first);
    pieces.sort_by_key(|piece| Reverse(len(piece)));
    let mut later = pieces.split_off(blocks.min(pieces.len()));
    if !later.is_empty() {
        let mut loads: BinaryHeap<_> = pieces.iter().map(len).zip(0..).map(Reverse).collect();
        for (index, piece) in later.iter_mut().enumerate() {
            let Reverse((load, block)) = &mut *loads.peek_mut().expect("there are blocks");
            *load += len(piece);
            let first: &mut AttentionPiece = &mut pieces[*block as usize];
            piece.next = std::mem::replace(&mut first.next, (grid + index) as u32);
        }
        // The GPU starts blocks in order, and the long ones must not be left for the end.
        pieces = loads
            .into_sorted_vec()
            .into_iter()
            .map(|Reverse((_, block)): Reverse<(u64, u32)>| pieces[block as usize])
            .collect();
    }
    pieces.resize(grid, bytemuck::Zeroable::zeroed());
    pieces.extend(later);
    pieces
}
