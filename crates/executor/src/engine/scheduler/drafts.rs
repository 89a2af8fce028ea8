//! Spends a step's leftover budget on draft tokens.

use super::{Budget, Chunk, Scheduler, Sequence, SequenceId};
use crate::engine::draft::Draft;

/// What a planned step has not used.
struct Leftovers {
    rows: usize,
    budget: Budget,
    /// Blocks that running sequences need for their known tokens, which no draft may take.
    promised_blocks: usize,
}

impl<T> Scheduler<T> {
    /// Allocates blocks for `lookahead` extra positions to each sequence that could have a draft, as far as spare
    /// blocks last. A proposer that writes to the KV cache while it drafts needs them.
    pub(crate) fn reserve_lookahead(&mut self, chunks: &[Chunk], budget: Budget, lookahead: usize) {
        let left = Leftovers { rows: self.rows_left(chunks), budget, promised_blocks: self.promised_blocks() };
        for chunk in chunks {
            let end = chunk.positions.end + self.draft_room(chunk, &left).min(lookahead);
            let sequence = &mut self.running[chunk.sequence];
            self.cache.allocate(&mut sequence.kv, end.min(sequence.most_tokens));
        }
    }

    /// Adds drafts to the chunks that reach the end of their sequence.
    ///
    /// `propose` receives those sequences, each with its maximum draft length, and returns a draft for each. If the
    /// drafts do not all fit, the later ones are truncated. Once the step's results have been read, the caller must
    /// pass each chunk that has a draft to [`commit_draft`](Self::commit_draft).
    pub(crate) fn add_drafts<E>(
        &mut self,
        chunks: &mut [Chunk],
        mut budget: Budget,
        propose: impl FnOnce(&[(&Sequence<T>, usize)]) -> Result<Vec<Draft>, E>,
    ) -> Result<(), E> {
        for chunk in &*chunks {
            budget.spend(&chunk.positions);
        }
        let mut left = Leftovers { rows: self.rows_left(chunks), budget, promised_blocks: self.promised_blocks() };
        let chunks: Vec<&mut Chunk> = chunks.iter_mut().filter(|chunk| self.draft_room(chunk, &left) > 0).collect();
        let candidates: Vec<_> =
            chunks.iter().map(|chunk| (&self.running[chunk.sequence], self.draft_room(chunk, &left))).collect();
        let drafts = propose(&candidates)?;

        for (chunk, mut draft) in chunks.into_iter().zip(drafts) {
            draft.truncate(self.draft_room(chunk, &left));
            let positions = chunk.positions.end..chunk.positions.end + draft.len();
            let sequence = &mut self.running[chunk.sequence];
            sequence.has_open_draft = !draft.is_empty();
            let kv = &mut sequence.kv;
            self.cache.allocate(kv, positions.end);
            self.cache.plan_draft_states(kv, positions.clone());
            left.rows -= draft.len();
            left.budget.spend(&positions);
            chunk.draft = draft;
        }
        Ok(())
    }

    /// Takes note of the tokens that a draft has added to its sequence.
    pub(crate) fn commit_draft(&mut self, id: SequenceId) {
        if let Some(index) = self.running_index(id) {
            self.running[index].commit_draft(&mut self.cache);
        }
    }

    /// Whether every running sequence could have a row while drafts still hold their blocks and states.
    pub(crate) fn has_room_beside_drafts(&self) -> bool {
        self.cache.has_room_for_rows(self.running.len())
    }

    /// The longest draft that could follow a chunk.
    fn draft_room(&self, chunk: &Chunk, left: &Leftovers) -> usize {
        let sequence = &self.running[chunk.sequence];
        if sequence.remaining() > 0 || sequence.pending_pick.is_some() || sequence.has_probe_slot() {
            return 0;
        }
        let spare_blocks = self.cache.available_blocks().saturating_sub(left.promised_blocks);
        let end = self.cache.room_with(&sequence.kv, spare_blocks).min(self.cache.valid_until(&sequence.kv));
        let in_cache = (end - chunk.positions.end).min(self.cache.spare_states(&sequence.kv));
        in_cache.min(left.rows).min(left.budget.tokens_from(chunk.positions.end))
    }
}
