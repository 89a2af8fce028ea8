//! Fills a step with tokens of the running sequences: first those that decode, and then prompts.

use std::collections::HashSet;

use super::{Budget, Chunk, Scheduler, Sequence};
use crate::engine::draft::Draft;

impl<T> Scheduler<T> {
    /// Plans the next step, which must be submitted before this is called again.
    ///
    /// A sequence that is not ready keeps its slot, and is left out of the step. If all are ready, the plan is empty
    /// only if there are no sequences, or all are waiting for the step in flight, for a lower tier of the cache or for the
    /// vision encoder.
    pub(crate) fn schedule(&mut self, mut budget: Budget, mut is_ready: impl FnMut(&mut T) -> bool) -> Vec<Chunk> {
        while let Some(index) = self.running.iter().position(|sequence| sequence.has_outgrown_kv(&self.cache)) {
            self.preempt(index);
        }
        // Skip sequences with an unverified draft: which of its recurrent states to keep is not known yet.
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.has_open_draft) {
            self.cache.settle(&mut sequence.kv, sequence.computed);
        }
        self.update_shares();
        self.admit_probe();
        self.admit();
        self.admit_behind_the_aged();
        for sequence in &mut self.running {
            sequence.images.release_before(sequence.computed);
            sequence.is_ready =
                sequence.has_work() && !sequence.awaits_lower_tiers(&mut self.cache) && is_ready(&mut sequence.state);
        }

        let mut background_rows = self.background_rows();
        let mut chunks = self.schedule_decoding(&mut background_rows);
        // To keep a probe fast, its step skips prefill. Two steps in a row never skip, so probes cannot starve prompts.
        let has_probe = chunks.iter().any(|chunk| self.running[chunk.sequence].has_probe_slot());
        self.skipped_prefill = has_probe && !self.skipped_prefill;
        if !self.skipped_prefill {
            for chunk in &chunks {
                budget.spend(&chunk.positions);
            }
            self.schedule_prefill(budget, background_rows, &mut chunks);
            self.prefill_turns += 1;
        }

        for sequence in &mut self.running {
            sequence.was_left_out = sequence.is_ready;
        }
        for chunk in &chunks {
            self.running[chunk.sequence].was_left_out = false;
        }
        chunks
    }

    /// The rows that background work may have in this step.
    fn background_rows(&self) -> usize {
        let is_foreground =
            |sequence: &&Sequence<T>| sequence.is_ready && !sequence.rank.is_background() && !sequence.has_probe_slot();
        match self.running.iter().filter(is_foreground).map(Sequence::remaining).sum::<usize>() {
            0 => usize::MAX,
            foreground_rows => self.config.background_rows.saturating_sub(foreground_rows),
        }
    }

    /// The rows that a plan has yet to use. A probe's rows are extra, and do not count.
    pub(super) fn rows_left(&self, chunks: &[Chunk]) -> usize {
        let counted = chunks.iter().filter(|chunk| !self.running[chunk.sequence].has_probe_slot());
        self.config.max_num_tokens - counted.map(|chunk| chunk.positions.len()).sum::<usize>()
    }

    /// Gives a row to every sequence that has one token left to compute, and gives the health probe rows for all its
    /// remaining tokens.
    ///
    /// If the blocks run out, the sequences that are last in rank are preempted.
    fn schedule_decoding(&mut self, background_rows: &mut usize) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let is_background = sequence.rank.is_background();
            let has_row = !is_background || *background_rows > 0;
            let lacks_one_token =
                sequence.remaining() == 1 && sequence.has_embeddings_for(sequence.computed..sequence.tokens.len());
            if sequence.is_ready && has_row && (lacks_one_token || sequence.has_probe_slot()) {
                let positions = sequence.advance(sequence.remaining(), &mut self.cache);
                if positions.is_empty() {
                    self.preempt(self.running.len() - 1);
                    continue;
                }
                *background_rows -= usize::from(is_background);
                chunks.push(Chunk { sequence: index, positions, draft: Draft::default() });
            }
            index += 1;
        }
        chunks
    }

    /// Spends the rest of the budget on prompts.
    fn schedule_prefill(&mut self, mut budget: Budget, mut background_rows: usize, chunks: &mut Vec<Chunk>) {
        let block_size = self.cache.block_size();
        let mut rows_left = self.rows_left(chunks);
        let mut least_len = budget.least_prefill;
        // The blocks that sequences in this step will compute next. Other sequences that need the same blocks wait and
        // then share them.
        let mut claimed = HashSet::new();

        for index in self.prefill_order() {
            let sequence = &mut self.running[index];
            sequence.reuse_cached(&mut self.cache);
            let Some(imports) = sequence.import_blocks(&mut self.cache) else { continue };
            self.imports.extend(imports);
            let is_next_claimed = sequence.next_reusable_hash().is_some_and(|hash| claimed.contains(&hash));
            if is_next_claimed || sequence.awaits_snapshot(&self.cache) {
                continue;
            }

            let affordable = budget.tokens_from(sequence.computed).max(least_len);
            let is_background = sequence.rank.is_background();
            let most_rows = if is_background { rows_left.min(background_rows) } else { rows_left };
            let mut len = sequence.remaining().min(affordable).min(most_rows);
            // Only whole blocks can be shared, so a chunk that does not end the prompt stops at the end of a block,
            // unless that would leave much of the step unused.
            let overhang = (sequence.computed + len) % block_size;
            if len < sequence.remaining() && overhang <= len / 4 {
                len -= overhang;
            }

            // Only the first prompt may go over the budget for the sake of an image.
            let saved_rows = if is_background { self.saved_background_rows } else { 0 };
            let longest = if least_len > 0 { rows_left.min(most_rows + saved_rows) } else { len };
            let len = self.fit_to_images(&self.running[index], len, longest);

            let sequence = &mut self.running[index];
            let positions = sequence.advance(len, &mut self.cache);
            if !positions.is_empty() {
                if is_background {
                    self.saved_background_rows -= positions.len().saturating_sub(background_rows);
                    background_rows = background_rows.saturating_sub(positions.len());
                }
                claimed.extend(sequence.next_hash());
                rows_left -= positions.len();
                least_len = 0;
                budget.spend(&positions);
                chunks.push(Chunk { sequence: index, positions, draft: Draft::default() });
            }
        }
        self.saved_background_rows =
            self.saved_background_rows.saturating_add(background_rows).min(self.config.max_num_tokens);
    }

    /// The indices of the running sequences that have tokens left to compute, in the order that they get rows.
    ///
    /// Within a priority and a tenant, steps alternate between first come, first served and shortest first. So a long
    /// prompt neither delays short ones nor starves behind them.
    fn prefill_order(&self) -> Vec<usize> {
        let wants_rows = |&index: &usize| self.running[index].is_ready && self.running[index].remaining() > 0;
        let mut order: Vec<usize> = (0..self.running.len()).filter(wants_rows).collect();
        if self.prefill_turns % 2 == 1 {
            order.sort_by_key(|&index| (self.running[index].rank.level(), self.running[index].remaining()));
        }
        self.order_by_service(&mut order);
        order
    }
}
