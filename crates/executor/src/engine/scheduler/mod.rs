//! Decides what each step computes. It is a plain state machine, with no tensors, no I/O and no clock.
//!
//! There are no phases. Each sequence catches its computed tokens up to its known tokens, which covers
//! prefill chunks, decoding, and resuming after a preemption.
//!
//! This file keeps the queues. `admission` moves sequences from waiting to running, `plan` fills a step with tokens of
//! those that run, and `drafts` spends what the step has left on speculation. `fairness` decides between tenants,
//! and `images` says what the vision encoder is to do.

mod adapters;
mod admission;
mod budget;
mod drafts;
mod fairness;
mod images;
mod plan;
mod rank;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use hilt_kernels::StateUpdate;

use self::adapters::AdapterUsers;
pub(crate) use self::budget::Budget;
pub use self::rank::QueuePolicy;
use self::rank::{Level, Rank, Urgency};
pub(crate) use self::sequence::Sequence;
use super::cache::{Import, KvManager};
use super::draft::Draft;
use crate::fair_share::FairShares;
use crate::{Request, Status};

#[derive(Clone, Copy, Debug)]
pub(crate) struct SchedulerConfig {
    pub(crate) max_batch_size: usize,
    /// At least `max_batch_size`, so that every running sequence can have a token.
    pub(crate) max_num_tokens: usize,
    /// The most LoRA adapters that the running sequences have between them.
    pub(crate) max_adapters: usize,
    /// Whether a chunk must never end inside an image, because the image's tokens attend to each other bidirectionally.
    /// A step must then have room for a whole image plus one token of every sequence.
    pub(crate) keeps_images_whole: bool,
    pub(crate) policy: QueuePolicy,
    /// While other work is running, background work fills a step only up to this many rows.
    pub(crate) background_rows: usize,
}

/// The part of one sequence that a step computes.
#[derive(Debug)]
pub(crate) struct Chunk {
    /// An index into [`Scheduler::running`], valid until the next `schedule`, `remove` or `age`.
    pub(crate) sequence: usize,
    pub(crate) positions: Range<usize>,
    /// The draft tokens that follow `positions`. Each takes a row too.
    pub(crate) draft: Draft,
}

impl Chunk {
    /// The positions of all its rows.
    pub(crate) fn rows(&self) -> Range<usize> {
        self.positions.start..self.positions.end + self.draft.len()
    }
}

/// A handle that finds a sequence even after its index has changed.
#[derive(Clone, Copy)]
pub(crate) struct SequenceId {
    arrival: u64,
    /// The sequence's last known index in `running`, where the search starts.
    index: usize,
}

/// `T` is what the engine keeps about each request. The scheduler only carries it.
pub(crate) struct Scheduler<T> {
    config: SchedulerConfig,
    cache: KvManager,
    /// Sorted by rank.
    waiting: VecDeque<Sequence<T>>,
    /// Sorted by rank.
    running: Vec<Sequence<T>>,
    adapter_users: AdapterUsers,
    shares: FairShares<Level>,
    /// Imported blocks that the last plan relies on, and that have not been written to the device yet.
    imports: Vec<Import>,
    arrivals: u64,
    /// Counts the steps that allowed prefill. The prefill order alternates from one to the next.
    prefill_turns: u64,
    /// Counts the images given to the encoder, whose order alternates in the same way.
    image_turns: u64,
    /// The rows that background work was allowed recently but did not use. They accumulate so that an image which must
    /// stay whole can eventually fit.
    saved_background_rows: usize,
    /// Whether the last step skipped prefill for the sake of a probe.
    skipped_prefill: bool,
    preemptions: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(config: SchedulerConfig, cache: KvManager) -> Self {
        Self {
            config,
            cache,
            waiting: VecDeque::new(),
            running: Vec::new(),
            adapter_users: AdapterUsers::default(),
            shares: FairShares::new(),
            imports: Vec::new(),
            arrivals: 0,
            prefill_turns: 0,
            image_turns: 0,
            saved_background_rows: 0,
            skipped_prefill: false,
            preemptions: 0,
        }
    }

    pub(crate) fn add(&mut self, request: &Request, state: T) {
        self.arrivals += 1;
        let rank = Rank::new(request, self.arrivals, self.config.policy);
        let account = self.shares.join(&request.tenant, rank.level());
        self.enqueue(Sequence::new(state, request, rank, account, &self.cache));
    }

    /// Adds `elapsed` to the sequences' waiting times. A sequence that has waited too long is then ranked above every
    /// priority.
    pub(crate) fn age(&mut self, elapsed: Duration) {
        let QueuePolicy::Priority { max_wait: Some(max_wait), .. } = self.config.policy else { return };
        // A running sequence is waiting too, if higher priorities take every row.
        let left_out = self.running.iter_mut().filter(|sequence| sequence.was_left_out);
        for sequence in self.waiting.iter_mut().chain(left_out).filter(|sequence| !sequence.rank.is_background()) {
            sequence.waited += elapsed;
            if sequence.waited >= max_wait {
                sequence.rank.urgency = Urgency::Aged;
            }
        }
        self.waiting.make_contiguous().sort_by_key(|sequence| sequence.rank);
        self.running.sort_by_key(|sequence| sequence.rank);
    }

    /// Takes out the sequences that `has_ended` picks, waiting or running, and frees their blocks.
    pub(crate) fn remove(&mut self, has_ended: impl Fn(&Sequence<T>) -> bool) -> Vec<Sequence<T>> {
        let mut removed: Vec<_> = self.running.extract_if(.., |sequence| has_ended(sequence)).collect();
        for sequence in &removed {
            self.adapter_users.remove(sequence.adapter);
        }
        if self.waiting.iter().any(&has_ended) {
            let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
            removed.extend(waiting.extract_if(.., |sequence| has_ended(sequence)));
            self.waiting = waiting.into();
        }
        for sequence in &mut removed {
            // The last token of a reply is never computed, but the tenant received it and is charged for it.
            let last_token = usize::from(sequence.tokens.len() > sequence.prompt_len);
            self.shares.charge(sequence.account, sequence.take_uncharged_tokens() + last_token);
            self.shares.leave(sequence.account);
            sequence.free(&mut self.cache);
        }
        removed
    }

    /// The blocks that must be written before the next step runs. There may be some even if the last plan was empty.
    pub(crate) fn take_imports(&mut self) -> Vec<Import> {
        std::mem::take(&mut self.imports)
    }

    /// Records that a sampled token has replaced its placeholder. The token may complete a block, which can then be
    /// published.
    pub(crate) fn confirm_token(&mut self, id: SequenceId) {
        if let Some(index) = self.running_index(id) {
            let sequence = &mut self.running[index];
            sequence.publish_from(sequence.tokens.len() - 1, &mut self.cache);
        }
    }

    pub(crate) fn id(&self, chunk: &Chunk) -> SequenceId {
        SequenceId { arrival: self.running[chunk.sequence].rank.arrival, index: chunk.sequence }
    }

    /// `None` if the sequence has been removed.
    pub(crate) fn find(&mut self, id: SequenceId) -> Option<&mut Sequence<T>> {
        match self.running_index(id) {
            Some(index) => self.running.get_mut(index),
            None => self.waiting.iter_mut().find(|sequence| sequence.rank.arrival == id.arrival),
        }
    }

    /// A sequence has usually kept its index, or moved down past a few that have ended, so the search goes down first.
    fn running_index(&self, SequenceId { arrival, index }: SequenceId) -> Option<usize> {
        let after = self.running.len().min(index + 1);
        let mut indices = (0..after).rev().chain(after..self.running.len());
        indices.find(|&index| self.running[index].rank.arrival == arrival)
    }

    pub(crate) fn running(&mut self) -> &mut [Sequence<T>] {
        &mut self.running
    }

    /// The sequence that a planned chunk is of.
    pub(crate) fn sequence(&self, chunk: &Chunk) -> &Sequence<T> {
        &self.running[chunk.sequence]
    }

    /// What a planned chunk does with its sequence's recurrent state. `None` if the model has none.
    pub(crate) fn state_update(&self, chunk: &Chunk) -> Option<StateUpdate> {
        self.cache.state_update(&self.sequence(chunk).kv, chunk.rows())
    }

    /// For moving entries of the prefix cache between its tiers.
    pub(crate) fn cache(&mut self) -> &mut KvManager {
        &mut self.cache
    }

    pub(crate) fn max_num_tokens(&self) -> usize {
        self.config.max_num_tokens
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// How many sequences have ever been added.
    pub(crate) fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Writes the load of the queues and of the cache.
    pub(crate) fn report(&self, status: &mut Status) {
        status.running = self.running.len();
        status.waiting = self.waiting.len();
        status.paused = self.waiting.iter().filter(|sequence| sequence.has_run()).count();
        status.preemptions = self.preemptions;
        self.cache.report(status);
    }

    fn enqueue(&mut self, sequence: Sequence<T>) {
        let index = self.waiting.partition_point(|other| other.rank < sequence.rank);
        self.waiting.insert(index, sequence);
    }

    /// Sends a running sequence back to the queue.
    ///
    /// Its full blocks stay cached until someone needs the room, and it resumes from the longest prefix that is left.
    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.adapter_users.remove(sequence.adapter);
        sequence.free(&mut self.cache);
        sequence.was_preempted = true;
        self.preemptions += 1;
        self.enqueue(sequence);
    }
}
