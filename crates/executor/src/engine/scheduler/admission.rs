//! Which waiting sequences get to run.

use std::collections::HashSet;

use super::{Scheduler, Sequence};

impl<T> Scheduler<T> {
    /// Admits a waiting health probe. A sequence slot, blocks and rows are reserved for one probe at a time, so it
    /// never queues behind other requests.
    pub(super) fn admit_probe(&mut self) {
        if self.is_probe_slot_taken() {
            return;
        }
        let mut probes = self.waiting.iter().take_while(|sequence| sequence.rank.is_probe());
        if let Some(index) = probes.position(|probe| probe.fits_probe_slot) {
            let mut probe = self.waiting.remove(index).expect("the index was just found");
            probe.prepare_to_admit(&self.cache);
            self.cache.lend_probe_blocks(&mut probe.kv);
            self.insert_running(probe);
        }
    }

    /// Gives slots to waiting sequences whose known tokens fit in the cache. Nothing is reserved for their output.
    ///
    /// Later sequences may overtake one that does not fit, or whose adapter has no slot. Once that sequence has been
    /// overtaken as many times as there are slots, or has waited `max_wait` (it is then "aged"), nothing more is
    /// admitted before it.
    pub(super) fn admit(&mut self) {
        let slots = self.config.max_batch_size;
        let mut promised = 0;
        // The indices of the waiting sequences that were considered and did not fit.
        let mut passed: Vec<usize> = Vec::new();
        while passed.len() < slots
            && let Some(index) = self.next_in_line(&passed)
        {
            self.waiting[index].prepare_to_admit(&self.cache);
            if passed.is_empty() {
                // While an aged sequence heads the queue, preemption for those behind it is left to
                // `admit_behind_the_aged`.
                if index == 0 || !self.waiting[0].rank.is_aged() {
                    self.preempt_for(index);
                }
                promised = self.promised_blocks();
            }
            if self.is_full() {
                return;
            }
            let first = self.waiting[0].rank;
            let sequence = &self.waiting[index];
            // Background work would take the very blocks that the sequence it overtakes is waiting for.
            if sequence.rank.is_background() && !first.is_background() {
                return;
            }
            if self.shortfall(sequence, promised) > 0 || !self.has_room_for_adapter(sequence) {
                if sequence.overtaken >= slots || sequence.rank.is_aged() {
                    return;
                }
                passed.push(index);
                continue;
            }
            if let Some(ahead) = (0..index).find(|earlier| !passed.contains(earlier)) {
                let rank = self.waiting[ahead].rank;
                self.waiting[index].rank.take_place_of(rank);
            }
            promised += self.start(index);
            for overtaken in &mut passed {
                *overtaken -= usize::from(*overtaken > index);
                self.waiting[*overtaken].overtaken += 1;
            }
        }
    }

    /// Lets a high priority preempt a lower one, even while aged sequences are waiting ahead of it.
    ///
    /// An aged sequence is first in the queue but may not preempt, so it would otherwise block all preemption. It loses
    /// nothing by this, since the sequences behind it use only the room that their own preemptions free.
    pub(super) fn admit_behind_the_aged(&mut self) {
        let may_preempt = |sequence: &Sequence<T>| !sequence.rank.is_aged() && !sequence.rank.is_probe();
        while let Some(first @ 1..) = self.waiting.iter().position(may_preempt) {
            let index = self.fairest_from(first, &[]);
            self.waiting[index].prepare_to_admit(&self.cache);
            if !self.preempt_for(index) {
                return;
            }
            self.start(index);
        }
    }

    /// The blocks that running sequences may still need for their known tokens.
    pub(super) fn promised_blocks(&self) -> usize {
        self.running.iter().map(|sequence| sequence.missing_blocks(&self.cache)).sum()
    }

    /// How many more blocks would be needed to admit a sequence, after setting aside the `promised` ones.
    fn shortfall(&self, sequence: &Sequence<T>, promised: usize) -> usize {
        (promised + sequence.blocks_to_admit(&self.cache)).saturating_sub(self.cache.available_blocks())
    }

    /// Makes room for the waiting sequence at `index` by preempting lower ranks, but only if that will be enough.
    /// True if it preempted any, and there is now room.
    fn preempt_for(&mut self, index: usize) -> bool {
        // A preempted sequence ranks lower, and so is queued after `index`, which therefore stays valid.
        let rank = self.waiting[index].rank;
        let policy = self.config.policy;
        let is_victim = |other: &Sequence<T>| rank.may_preempt(other.rank, policy);
        if !self.running.iter().any(is_victim) {
            return false;
        }
        let shortfall = |scheduler: &Self| scheduler.shortfall(&scheduler.waiting[index], scheduler.promised_blocks());
        let gain = |victim: &Sequence<T>| self.cache.exclusive_blocks(&victim.kv) + victim.missing_blocks(&self.cache);
        let total_gain: usize = self.running.iter().filter(|other| is_victim(other)).map(gain).sum();
        if total_gain < shortfall(self) {
            return false;
        }

        let preemptions_before = self.preemptions;
        if !self.has_room_for_adapter(&self.waiting[index]) && !self.preempt_users_of_an_adapter(is_victim) {
            return false;
        }
        while self.is_full() || shortfall(self) > 0 {
            let Some(victim) = self.running.iter().rposition(is_victim) else { return false };
            self.preempt(victim);
        }
        self.preemptions > preemptions_before
    }

    fn has_room_for_adapter(&self, sequence: &Sequence<T>) -> bool {
        self.adapter_users.has_room_for(sequence.adapter, self.config.max_adapters)
    }

    /// Frees an adapter slot by preempting the users of an adapter that only `is_victim` sequences use. Returns false
    /// if there is no such adapter.
    fn preempt_users_of_an_adapter(&mut self, is_victim: impl Fn(&Sequence<T>) -> bool) -> bool {
        let needed: HashSet<_> =
            self.running.iter().filter(|other| !is_victim(other)).map(|other| other.adapter).collect();
        let mut last_in_rank_first = self.running.iter().rev().map(|other| other.adapter);
        let Some(adapter) = last_in_rank_first.find(|adapter| adapter.is_some() && !needed.contains(adapter)) else {
            return false;
        };
        while let Some(victim) = self.running.iter().rposition(|other| other.adapter == adapter) {
            self.preempt(victim);
        }
        true
    }

    /// Moves the waiting sequence at `index` to those running. Gives the blocks that are now promised to it.
    fn start(&mut self, index: usize) -> usize {
        let mut sequence = self.waiting.remove(index).expect("the index is that of a waiting sequence");
        sequence.reuse_cached(&mut self.cache);
        let promised = sequence.missing_blocks(&self.cache);
        self.insert_running(sequence);
        promised
    }

    fn insert_running(&mut self, sequence: Sequence<T>) {
        let index = self.running.partition_point(|other| other.rank < sequence.rank);
        self.adapter_users.add(sequence.adapter);
        self.running.insert(index, sequence);
    }

    fn is_probe_slot_taken(&self) -> bool {
        self.running.iter().take_while(|sequence| sequence.rank.is_probe()).any(Sequence::has_probe_slot)
    }

    fn is_full(&self) -> bool {
        self.running.len() == self.config.max_batch_size + usize::from(self.is_probe_slot_taken())
    }
}
