//! Decides what each step computes. A plain state machine: no tensors, no I/O, no clock.
//!
//! There are no phases. Each sequence catches its computed tokens up to its known tokens, which covers
//! prefill chunks, decoding, and resuming after a preemption.

mod admission;
mod rank;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

pub use self::rank::QueuePolicy;
use self::rank::{Rank, Urgency};
pub(crate) use self::sequence::Sequence;
use super::kv::{BlockId, BlockPool};
use crate::{KvBlocks, Request};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) max_batch_size: usize,
    /// At least `max_batch_size`, so that every running sequence can have a token.
    pub(crate) max_num_tokens: usize,
    /// Enough for the longest sequence, so that the oldest can always finish.
    pub(crate) blocks: usize,
    pub(crate) block_size: usize,
    pub(crate) reuse_blocks: bool,
    pub(crate) policy: QueuePolicy,
    /// While anyone else is running, background work fills a step only up to this many rows.
    pub(crate) spare_rows: usize,
}

/// How much work a step may hold, counted in tokens that have no context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) work: f64,
    /// What each position of context adds to the work of a token.
    pub(crate) attention_cost: f64,
}

impl Budget {
    pub(crate) fn cost(self, positions: &Range<usize>) -> f64 {
        positions.len() as f64 * (1.0 + self.attention_cost * (positions.start + positions.end) as f64 / 2.0)
    }

    /// About how many tokens from `start` on it pays for.
    fn tokens_from(self, start: usize) -> usize {
        let at = |position: f64| self.work.max(0.0) / (1.0 + self.attention_cost * position);
        at(start as f64 + at(start as f64) / 2.0) as usize
    }
}

/// The part of one sequence that a step computes.
#[derive(Debug)]
pub(crate) struct Chunk {
    /// An index into [`Scheduler::running`], valid until the next `schedule`, `remove` or `age`.
    pub(crate) sequence: usize,
    pub(crate) positions: Range<usize>,
    /// Guesses at the tokens after those, each of which takes a row too.
    pub(crate) draft: Vec<u32>,
}

impl Chunk {
    /// The positions of all its rows.
    pub(crate) fn rows(&self) -> Range<usize> {
        self.positions.start..self.positions.end + self.draft.len()
    }
}

/// A block that must be written before the next step runs.
pub(crate) struct Import {
    from: KvBlocks,
    index: usize,
    pub(crate) to: BlockId,
}

impl Import {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.from.0[self.index]
    }
}

/// Finds a sequence again, wherever it has moved.
#[derive(Clone, Copy)]
pub(crate) struct SequenceId {
    arrival: u64,
    /// Where it was among those running.
    index: usize,
}

pub(crate) struct Scheduler<T> {
    capacity: Capacity,
    pool: BlockPool,
    /// Sorted by rank.
    waiting: VecDeque<Sequence<T>>,
    /// Sorted by rank.
    running: Vec<Sequence<T>>,
    imports: Vec<Import>,
    arrivals: u64,
    prefill_turns: u64,
    prefill_sat_out: bool,
    preemptions: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(capacity: Capacity) -> Self {
        let pool = BlockPool::new(capacity.blocks);
        Self {
            capacity,
            pool,
            waiting: VecDeque::new(),
            running: Vec::new(),
            imports: Vec::new(),
            arrivals: 0,
            prefill_turns: 0,
            prefill_sat_out: false,
            preemptions: 0,
        }
    }

    pub(crate) fn add(&mut self, request: &Request, owner: T) {
        self.arrivals += 1;
        let root = self.capacity.reuse_blocks.then(|| self.pool.root_hash(request.cache_salt.as_deref()));
        let rank = Rank::new(request, self.arrivals, self.capacity.policy);
        self.enqueue(Sequence::new(owner, request, rank, self.capacity.block_size, root));
    }

    /// Tells it that this much time has passed.
    pub(crate) fn age(&mut self, elapsed: Duration) {
        let QueuePolicy::Priority { max_wait: Some(max_wait), .. } = self.capacity.policy else { return };
        // A slot is worth nothing while higher priorities take every row.
        let left_out = self.running.iter_mut().filter(|sequence| sequence.was_left_out);
        for sequence in self.waiting.iter_mut().chain(left_out).filter(|sequence| !sequence.rank.is_background()) {
            sequence.waited += elapsed;
            if sequence.waited >= max_wait {
                sequence.rank.standing.1 = Urgency::Aged;
            }
        }
        self.waiting.make_contiguous().sort_by_key(|sequence| sequence.rank);
        self.running.sort_by_key(|sequence| sequence.rank);
    }

    /// Takes out the sequences that `ended` picks, waiting or running, and frees their blocks.
    pub(crate) fn remove(&mut self, ended: impl Fn(&Sequence<T>) -> bool) -> Vec<Sequence<T>> {
        let mut removed: Vec<_> = self.running.extract_if(.., |sequence| ended(sequence)).collect();
        if self.waiting.iter().any(&ended) {
            let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
            removed.extend(waiting.extract_if(.., |sequence| ended(sequence)));
            self.waiting = waiting.into();
        }
        removed.iter_mut().for_each(|sequence| sequence.release(&mut self.pool));
        removed
    }

    /// Plans the next step, which must then be run. Sequences that are not ready keep their slots and sit it
    /// out. If all are ready, the plan is empty only if there are none.
    pub(crate) fn schedule(&mut self, mut budget: Budget, mut is_ready: impl FnMut(&mut T) -> bool) -> Vec<Chunk> {
        self.admit_probe();
        self.admit();
        self.admit_past_the_aged();
        for sequence in &mut self.running {
            // One with nothing left is waiting for its last token.
            sequence.is_ready = sequence.remaining() > 0 && is_ready(&mut sequence.owner);
        }
        let mut spare = self.spare_rows();
        let mut chunks = self.schedule_decoding(&mut spare);
        // Prompts would make a probe's step a long one. They never sit out two in a row, however often probes come.
        let has_probe = chunks.iter().any(|chunk| self.running[chunk.sequence].has_reserve);
        self.prefill_sat_out = has_probe && !self.prefill_sat_out;
        if !self.prefill_sat_out {
            budget.work -= chunks.iter().map(|chunk| budget.cost(&chunk.positions)).sum::<f64>();
            self.schedule_prefill(budget, spare, &mut chunks);
            self.prefill_turns += 1;
        }
        self.running.iter_mut().for_each(|sequence| sequence.was_left_out = sequence.is_ready);
        chunks.iter().for_each(|chunk| self.running[chunk.sequence].was_left_out = false);
        chunks
    }

    /// What the last plan counts on, even if it is empty.
    pub(crate) fn take_imports(&mut self) -> Vec<Import> {
        std::mem::take(&mut self.imports)
    }

    /// Spends what a plan has left on drafts, which `draft` gives for a decoding sequence, up to a length. They take
    /// no block that another sequence needs. Once read, each is [`settle`](Self::settle)d.
    pub(crate) fn speculate(
        &mut self,
        chunks: &mut [Chunk],
        mut budget: Budget,
        mut draft: impl FnMut(&Sequence<T>, usize) -> Vec<u32>,
    ) {
        let mut tokens = self.tokens_left(chunks);
        budget.work -= chunks.iter().map(|chunk| budget.cost(&chunk.positions)).sum::<f64>();
        let promised = self.promised();
        for chunk in chunks {
            let (sequence, end) = (&mut self.running[chunk.sequence], chunk.positions.end);
            if sequence.remaining() > 0 || sequence.has_reserve {
                continue;
            }
            let blocks = sequence.blocks.len() + self.pool.available().saturating_sub(promised);
            let room = tokens.min(budget.tokens_from(end)).min(blocks * self.capacity.block_size - end);
            if room > 0 {
                chunk.draft = draft(sequence, room);
                tokens -= sequence.make_room(chunk.draft.len(), &mut self.pool);
                budget.work -= budget.cost(&(end..end + chunk.draft.len()));
            }
        }
    }

    /// Takes note of the tokens that a draft has added to its sequence.
    pub(crate) fn settle(&mut self, chunk: &Chunk) {
        self.running[chunk.sequence].settle(&mut self.pool);
    }

    /// Takes note of a token that was awaited. It may have completed a block that a later step has already filled.
    pub(crate) fn confirm(&mut self, id: SequenceId) {
        if let Some(index) = self.position(id) {
            let sequence = &mut self.running[index];
            sequence.publish_from(sequence.tokens.len() - 1, &mut self.pool);
        }
    }

    /// `None` if it has been removed.
    pub(crate) fn find(&mut self, id: SequenceId) -> Option<&mut Sequence<T>> {
        match self.position(id) {
            Some(index) => self.running.get_mut(index),
            None => self.waiting.iter_mut().find(|sequence| sequence.rank.arrival == id.arrival),
        }
    }

    /// It has mostly stayed, or moved down past a few that have ended.
    fn position(&self, SequenceId { arrival, index }: SequenceId) -> Option<usize> {
        let after = self.running.len().min(index + 1);
        (0..after).rev().chain(after..self.running.len()).find(|&index| self.running[index].rank.arrival == arrival)
    }

    pub(crate) fn id(&self, chunk: &Chunk) -> SequenceId {
        SequenceId { arrival: self.running[chunk.sequence].rank.arrival, index: chunk.sequence }
    }

    pub(crate) fn running(&mut self) -> &mut [Sequence<T>] {
        &mut self.running
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// How many sequences have ever been added.
    pub(crate) fn arrivals(&self) -> u64 {
        self.arrivals
    }

    pub(crate) fn report(&self, status: &mut crate::Status) {
        status.running = self.running.len();
        status.waiting = self.waiting.len();
        status.paused = self.waiting.iter().filter(|sequence| sequence.has_run()).count();
        status.kv = self.pool.counts;
        status.preemptions = self.preemptions;
        status.kv_blocks_total = self.pool.total();
        status.kv_blocks_used = self.pool.total() - self.pool.available();
    }

    fn enqueue(&mut self, sequence: Sequence<T>) {
        self.waiting.insert(self.waiting.partition_point(|other| other.rank < sequence.rank), sequence);
    }

    /// The rows that background work may have in this step.
    fn spare_rows(&self) -> usize {
        let others = self.running.iter().filter(|one| one.is_ready && !one.rank.is_background() && !one.has_reserve);
        match others.map(Sequence::remaining).sum::<usize>() {
            0 => usize::MAX,
            rows => self.capacity.spare_rows.saturating_sub(rows),
        }
    }

    /// The rows that a plan has yet to use. The reserve has its own.
    fn tokens_left(&self, chunks: &[Chunk]) -> usize {
        let counted = chunks.iter().filter(|chunk| !self.running[chunk.sequence].has_reserve);
        self.capacity.max_num_tokens - counted.map(|chunk| chunk.positions.len()).sum::<usize>()
    }

    /// Every sequence that lacks one token gets it, if need be with the blocks of the last in rank. The
    /// probe gets all that it lacks.
    fn schedule_decoding(&mut self, spare: &mut usize) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let is_background = sequence.rank.is_background();
            if sequence.is_ready
                && (!is_background || *spare > 0)
                && (sequence.remaining() == 1 || sequence.has_reserve)
            {
                let positions = sequence.advance(sequence.remaining(), &mut self.pool);
                if positions.is_empty() {
                    self.preempt(self.running.len() - 1);
                    continue;
                }
                *spare -= usize::from(is_background);
                chunks.push(Chunk { sequence: index, positions, draft: Vec::new() });
            }
            index += 1;
        }
        chunks
    }

    /// Spends the rest of the budget on prompts.
    ///
    /// Steps take turns between order of arrival and shortest first, within a priority, so a long prompt neither
    /// holds up short ones nor starves behind them.
    fn schedule_prefill(&mut self, mut budget: Budget, mut spare: usize, chunks: &mut Vec<Chunk>) {
        let block_size = self.capacity.block_size;
        let mut tokens = self.tokens_left(chunks);
        let mut order: Vec<usize> =
            (0..self.running.len()).filter(|&i| self.running[i].is_ready && self.running[i].remaining() > 0).collect();
        if self.prefill_turns % 2 == 1 {
            order.sort_by_key(|&index| (self.running[index].rank.standing, self.running[index].remaining()));
        }

        // However slow the device, the first prompt moves by a block.
        let mut at_least = block_size;
        // The blocks that sequences in this step will compute next. Others that need them wait, then share.
        let mut claimed = HashSet::new();
        for index in order {
            let sequence = &mut self.running[index];
            sequence.adopt_cached(&mut self.pool);
            if !sequence.adopt_imported(&mut self.pool, &mut self.imports)
                || sequence.reusable().first().is_some_and(|hash| claimed.contains(hash))
            {
                continue;
            }
            let mut len = budget.tokens_from(sequence.computed).max(at_least).min(tokens).min(sequence.remaining());
            if sequence.rank.is_background() {
                len = len.min(spare);
                spare -= len;
            }
            let overhang = (sequence.computed + len) % block_size;
            if len < sequence.remaining() && overhang < len {
                // Only whole blocks can be shared, so stop at the end of one.
                len -= overhang;
            }
            let positions = sequence.advance(len, &mut self.pool);
            if !positions.is_empty() {
                claimed.extend(sequence.next_hash());
                (tokens, at_least) = (tokens - positions.len(), 0);
                budget.work -= budget.cost(&positions);
                chunks.push(Chunk { sequence: index, positions, draft: Vec::new() });
            }
        }
    }

    /// Its full blocks stay cached until someone needs the room, so it often resumes with little to redo.
    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.release(&mut self.pool);
        self.preemptions += 1;
        self.enqueue(sequence);
    }
}
