//! Fair scheduling between tenants that have work at the same priority.
//!
//! Two things are shared out: the slots that come free, and the rows that a step has for prompts. A sequence that is decoding gets its
//! row in every step, and its tenant is charged for it.

use super::Scheduler;
use crate::fair_share::AccountId;

/// When slots are given out, a running sequence counts as if it had already computed its prompt and up to this many more tokens.
/// Otherwise, slots that come free together would all go to one tenant.
const EXPECTED_OUTPUT: usize = 256;

impl<T> Scheduler<T> {
    /// Charges the tenants for the last step, and records which of them have work waiting.
    pub(super) fn update_shares(&mut self) {
        let mut decoding = vec![0; self.shares.len()];
        for sequence in &mut self.running {
            self.shares.charge(sequence.account, sequence.take_uncharged_tokens());
            decoding[sequence.account.index()] += usize::from(sequence.remaining() <= 1);
        }
        self.shares.update(|account, sequences| sequences > decoding[account.index()]);
    }

    /// The index of the waiting sequence that is next in line for a slot, leaving out those at the indices `passed`.
    ///
    /// The head of the queue decides the priority level. Within that level, the tenant that has received the least
    /// service goes next.
    pub(super) fn next_in_line(&self, passed: &[usize]) -> Option<usize> {
        if !self.shares.has_several_tenants() {
            // The passed sequences are the first ones in the queue, so the next index is their count.
            return (passed.len() < self.waiting.len()).then_some(passed.len());
        }
        let first = (0..self.waiting.len()).find(|index| !passed.contains(index))?;
        Some(self.fairest_from(first, passed))
    }

    /// The index of the sequence to admit when the one at `first` is next in the queue: either that one, or a later one
    /// from a tenant that has received less service.
    pub(super) fn fairest_from(&self, first: usize, passed: &[usize]) -> usize {
        if !self.shares.has_several_tenants() {
            return first;
        }
        let level = self.shares.level(self.waiting[first].account);

        let mut expected_tokens = vec![0; self.shares.len()];
        for sequence in &self.running {
            expected_tokens[sequence.account.index()] += sequence.expected_tokens(EXPECTED_OUTPUT);
        }
        let service = |account: AccountId| self.shares.service_after(account, expected_tokens[account.index()]);

        let mut is_seen = vec![false; self.shares.len()];
        let first_of_each_tenant = self.waiting.iter().enumerate().skip(first).filter(|(index, sequence)| {
            let is_candidate = !is_seen[sequence.account.index()]
                && self.shares.level(sequence.account) == level
                && !passed.contains(index);
            is_seen[sequence.account.index()] |= is_candidate;
            is_candidate
        });
        // A newly arrived tenant ties with the others on service. Break the tie in favour of its few requests over
        // another tenant's backlog.
        let fairest = first_of_each_tenant.min_by(|(_, one), (_, other)| {
            let by_service = service(one.account).total_cmp(&service(other.account));
            by_service.then(self.shares.requests(one.account).cmp(&self.shares.requests(other.account)))
        });
        fairest.map_or(first, |(index, _)| index)
    }

    /// Within each priority, moves the prompts of the least served tenants to the front. `order` holds indices of
    /// running sequences.
    pub(super) fn order_by_service(&self, order: &mut [usize]) {
        if !self.shares.has_several_tenants() {
            return;
        }
        order.sort_by(|&one, &other| {
            let [one, other] = [&self.running[one], &self.running[other]];
            let [service, other_service] = [one, other].map(|each| self.shares.service_after(each.account, 0));
            one.rank.level().cmp(&other.rank.level()).then(service.total_cmp(&other_service))
        });
    }
}
