//! Decides what each step computes. A plain state machine: no tensors, no I/O, no clock.
//!
//! There are no phases. Each sequence catches its computed tokens up to its known tokens, which covers
//! prefill chunks, decoding, and resuming after a preemption.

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
use super::kv::BlockPool;
use crate::Request;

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
    /// An index into [`Scheduler::running`], valid until the next call that takes `&mut self`.
    pub(crate) sequence: usize,
    pub(crate) positions: Range<usize>,
}

pub(crate) struct Scheduler<T> {
    capacity: Capacity,
    pool: BlockPool,
    /// Sorted by rank.
    waiting: VecDeque<Sequence<T>>,
    /// Sorted by rank.
    running: Vec<Sequence<T>>,
    arrivals: u64,
    steps: u64,
    preemptions: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(capacity: Capacity) -> Self {
        let pool = BlockPool::new(capacity.blocks);
        Self { capacity, pool, waiting: VecDeque::new(), running: Vec::new(), arrivals: 0, steps: 0, preemptions: 0 }
    }

    pub(crate) fn add(&mut self, request: &Request, owner: T) {
        self.arrivals += 1;
        let root = self.capacity.reuse_blocks.then(|| self.pool.root_hash(request.cache_salt.as_deref()));
        let (rank, scores_prompt) =
            (Rank::new(request, self.arrivals, self.capacity.policy), request.prompt_logprobs.is_some());
        self.enqueue(Sequence::new(
            owner,
            request.prompt.to_vec(),
            rank,
            scores_prompt,
            self.capacity.block_size,
            root,
        ));
    }

    /// Tells it that this much time has passed.
    pub(crate) fn age(&mut self, elapsed: Duration) {
        let QueuePolicy::Priority { max_wait: Some(max_wait), .. } = self.capacity.policy else { return };
        for sequence in &mut self.waiting {
            sequence.waited += elapsed;
            if sequence.waited >= max_wait {
                sequence.rank.standing.1 = Urgency::Aged;
            }
        }
        self.waiting.make_contiguous().sort_by_key(|sequence| sequence.rank);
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
        self.admit();
        self.running.iter_mut().for_each(|sequence| sequence.is_ready = is_ready(&mut sequence.owner));
        let mut chunks = self.schedule_decoding();
        budget.work -= chunks.iter().map(|chunk| budget.cost(&chunk.positions)).sum::<f64>();
        self.schedule_prefill(budget, &mut chunks);
        self.steps += 1;
        chunks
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
        status.preemptions = self.preemptions;
        status.kv_blocks_total = self.pool.total();
        status.kv_blocks_used = self.pool.total() - self.pool.available();
    }

    fn enqueue(&mut self, sequence: Sequence<T>) {
        self.waiting.insert(self.waiting.partition_point(|other| other.rank < sequence.rank), sequence);
    }

    /// Gives slots to waiting sequences whose known tokens fit. Nothing is reserved for their output.
    ///
    /// Smaller ones may pass one that does not fit, but only so many times or until it has aged: then it holds the
    /// queue.
    fn admit(&mut self) {
        let slots = self.capacity.max_batch_size;
        let mut promised = self.promised();
        let mut passed = 0;
        while passed < slots.min(self.waiting.len()) {
            self.waiting[passed].hash_full_blocks(&self.pool);
            if passed == 0 && matches!(self.capacity.policy, QueuePolicy::Priority { displaces: true, .. }) {
                self.displace_for_first();
                promised = self.promised();
            }
            if self.running.len() == slots {
                return;
            }
            let sequence = &self.waiting[passed];
            if self.shortfall(sequence, promised) > 0 {
                passed += 1;
                if sequence.overtaken >= slots || sequence.rank.is_aged() {
                    return;
                }
                continue;
            }
            let mut sequence = self.waiting.remove(passed).expect("the index was just used");
            sequence.adopt_cached(&mut self.pool);
            promised += sequence.missing_blocks();
            self.waiting.range_mut(..passed).for_each(|other| other.overtaken += 1);
            self.running.insert(self.running.partition_point(|other| other.rank < sequence.rank), sequence);
        }
    }

    /// The blocks that running sequences have yet to take for their known tokens.
    fn promised(&self) -> usize {
        self.running.iter().map(Sequence::missing_blocks).sum()
    }

    /// How many blocks too few there are to admit it, once those `promised` are taken.
    fn shortfall(&self, sequence: &Sequence<T>, promised: usize) -> usize {
        let shared = sequence.reusable().iter().take_while(|&&hash| self.pool.is_held(hash)).count();
        (promised + sequence.missing_blocks() - shared).saturating_sub(self.pool.available())
    }

    /// Makes room for the first in the queue at the cost of the last in rank, but only if that will be enough.
    fn displace_for_first(&mut self) {
        // A displaced sequence ranks lower, so the first stays first.
        let rank = self.waiting[0].rank;
        let is_victim = |other: &Sequence<T>| rank.may_displace(other.rank);
        let shortfall = |all: &Self| all.shortfall(&all.waiting[0], all.promised());
        let victims = self.running.iter().filter(|other| is_victim(other));
        let gain: usize = victims.map(|other| self.pool.held_alone(&other.blocks) + other.missing_blocks()).sum();
        if gain < shortfall(self) {
            return;
        }
        while (self.running.len() == self.capacity.max_batch_size || shortfall(self) > 0)
            && let Some(index) = self.running.iter().rposition(is_victim)
        {
            self.preempt(index);
        }
    }

    /// Every sequence that lacks one token gets it, if need be with the blocks of the last in rank.
    fn schedule_decoding(&mut self) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.is_ready && sequence.remaining() == 1 {
                let positions = sequence.advance(1, &mut self.pool);
                if positions.is_empty() {
                    self.preempt(self.running.len() - 1);
                    continue;
                }
                chunks.push(Chunk { sequence: index, positions });
            }
            index += 1;
        }
        chunks
    }

    /// Spends the rest of the budget on prompts.
    ///
    /// Steps take turns between order of arrival and shortest first, within a priority, so a long prompt neither
    /// holds up short ones nor starves behind them.
    fn schedule_prefill(&mut self, mut budget: Budget, chunks: &mut Vec<Chunk>) {
        let block_size = self.capacity.block_size;
        let mut tokens = self.capacity.max_num_tokens - chunks.len();
        let mut order: Vec<usize> =
            (0..self.running.len()).filter(|&i| self.running[i].is_ready && self.running[i].remaining() > 0).collect();
        if self.steps % 2 == 1 {
            order.sort_by_key(|&index| (self.running[index].rank.standing, self.running[index].remaining()));
        }

        // However slow the device, the first prompt moves by a block.
        let mut at_least = block_size;
        // The blocks that sequences in this step will compute next. Others that need them wait, then share.
        let mut claimed = HashSet::new();
        for index in order {
            let sequence = &mut self.running[index];
            sequence.adopt_cached(&mut self.pool);
            if sequence.reusable().first().is_some_and(|hash| claimed.contains(hash)) {
                continue;
            }
            let mut len = budget.tokens_from(sequence.computed).max(at_least).min(tokens).min(sequence.remaining());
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
                chunks.push(Chunk { sequence: index, positions });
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
