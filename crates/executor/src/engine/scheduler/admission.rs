//! Which waiting sequences get to run.

use super::{Scheduler, Sequence};

impl<T> Scheduler<T> {
    fn is_reserve_taken(&self) -> bool {
        self.running.iter().take_while(|sequence| sequence.rank.is_probe()).any(|sequence| sequence.has_reserve)
    }

    fn is_full(&self) -> bool {
        self.running.len() == self.capacity.max_batch_size + usize::from(self.is_reserve_taken())
    }

    fn start(&mut self, sequence: Sequence<T>) {
        self.running.insert(self.running.partition_point(|other| other.rank < sequence.rank), sequence);
    }

    /// One probe at a time has a slot, a block and rows of its own, however full the rest are.
    pub(super) fn admit_probe(&mut self) {
        let mut probes = self.waiting.iter().take_while(|sequence| sequence.rank.is_probe());
        if let Some(index) = probes.position(|probe| probe.fits_reserve).filter(|_| !self.is_reserve_taken()) {
            let mut probe = self.waiting.remove(index).expect("the index was just found");
            (probe.has_reserve, probe.blocks) = (true, vec![self.pool.reserve()]);
            self.start(probe);
        }
    }

    /// Gives slots to waiting sequences whose known tokens fit. Nothing is reserved for their output.
    ///
    /// Smaller ones may pass one that does not fit, but only so many times or until it has aged: then it holds the
    /// queue.
    pub(super) fn admit(&mut self) {
        let slots = self.capacity.max_batch_size;
        let (mut promised, mut passed) = (0, 0);
        while passed < slots.min(self.waiting.len()) {
            self.waiting[passed].hash_full_blocks(&self.pool);
            if passed == 0 {
                self.displace_for(0);
                promised = self.promised();
            }
            if self.is_full() {
                return;
            }
            let sequence = &self.waiting[passed];
            // Background work would take the very blocks that the one it passed is waiting for.
            if sequence.rank.is_background() && !self.waiting[0].rank.is_background() {
                return;
            }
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
            self.start(sequence);
        }
    }

    /// The blocks that running sequences have yet to take for their known tokens.
    pub(super) fn promised(&self) -> usize {
        self.running.iter().map(Sequence::missing_blocks).sum()
    }

    /// How many blocks too few there are to admit it, once those `promised` are taken.
    fn shortfall(&self, sequence: &Sequence<T>, promised: usize) -> usize {
        let shared = sequence.reusable().iter().take_while(|&&hash| self.pool.is_held(hash)).count();
        (promised + sequence.missing_blocks() - shared).saturating_sub(self.pool.available())
    }

    /// The aged come first and displace nobody. That must not stop those behind them, who take only what they free.
    pub(super) fn admit_past_the_aged(&mut self) {
        while let Some(index @ 1..) = self.waiting.iter().position(|one| !one.rank.is_aged() && !one.rank.is_probe()) {
            self.waiting[index].hash_full_blocks(&self.pool);
            if !self.displace_for(index) {
                return;
            }
            let mut sequence = self.waiting.remove(index).expect("the index was just used");
            sequence.adopt_cached(&mut self.pool);
            self.start(sequence);
        }
    }

    /// Makes room for one in the queue at the cost of the last in rank, but only if that will be enough. True if it did.
    fn displace_for(&mut self, index: usize) -> bool {
        // A displaced sequence ranks lower, so the index holds.
        let (rank, policy, before) = (self.waiting[index].rank, self.capacity.policy, self.preemptions);
        let is_victim = |other: &Sequence<T>| rank.may_displace(other.rank, policy);
        let shortfall = |all: &Self| all.shortfall(&all.waiting[index], all.promised());
        let gain = |other: &Sequence<T>| self.pool.held_alone(&other.blocks) + other.missing_blocks();
        let gain = self.running.iter().filter(|other| is_victim(other)).map(gain).reduce(|a, b| a + b);
        if gain.is_none_or(|gain| gain < shortfall(self)) {
            return false;
        }
        while self.is_full() || shortfall(self) > 0 {
            let Some(victim) = self.running.iter().rposition(is_victim) else { return false };
            self.preempt(victim);
        }
        self.preemptions > before
    }
}
