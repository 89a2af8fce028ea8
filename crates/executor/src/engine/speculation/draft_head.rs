//! Guesses a sequence's next tokens with an MTP or Eagle3 head, from the model's own hidden states.
//!
//! The head's attention is one more layer of the model's KV pool. Its keys and values are therefore shared, evicted, offloaded and
//! handed off with the model's, and this proposer keeps no cache of its own. After each of the model's steps, a short step of the
//! head writes them for the tokens that were kept. A draft then begins from the hidden state that the model's step has left on the
//! device.
//!
//! Under overlap that short step is submitted right behind the model's, and takes the tokens from its picks on the device. The
//! model's next step then overwrites the hidden states, so a draft can only follow a step that was waited for.
//!
//! The head's entry at a position is made from the token after it. So the last entry of a shared block is that of the sequence
//! which computed it, and is slightly off for one that goes on with another token. That can only cost a guess.

use std::collections::HashMap;

use hilt_kernels::{Batch, DeviceError, Input, Pick, Picked, Select, Sequence};

use super::chain::{Chain, Drafting, Guesser};
use super::{Computed, DraftInput, HeadRunner, Load, Proposer};
use crate::engine::speculation_config::DraftHead;
use crate::model::{DraftVocab, HeadStep, HiddenSource};

pub(crate) struct HeadProposer {
    chain: Chain,
    vocab: Option<DraftVocab>,
    /// For each sequence of the model's latest step, the last hidden state that was kept. It is empty if that step was not waited for.
    newest: HashMap<u64, HiddenState>,
}

#[derive(Clone, Copy)]
struct HiddenState {
    position: usize,
    /// Its row in the step that computed it.
    row: usize,
}

/// The head, in the midst of one step's drafts.
struct Guessing<'a> {
    runner: &'a mut dyn HeadRunner,
    vocab: Option<&'a DraftVocab>,
    source: HiddenSource,
    /// For each of the step's inputs, the row of the source that its next guess begins from.
    source_rows: Vec<usize>,
}

impl HeadProposer {
    /// The model has `model_vocab` logits. `vocab` is set if the head has others.
    pub(in crate::engine) fn new(settings: &DraftHead, model_vocab: usize, vocab: Option<DraftVocab>) -> Self {
        let chain = Chain::new(settings.max_draft_len, settings.adapts_length, model_vocab);
        Self { chain, vocab, newest: HashMap::new() }
    }
}

impl Proposer for HeadProposer {
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        runner: &mut dyn HeadRunner,
    ) -> Result<Vec<Vec<u32>>, DeviceError> {
        let payoff = self.chain.begin_step(sequences, load);
        let mut active = Vec::new();
        let mut source_rows = vec![0; sequences.len()];
        for (index, input) in sequences.iter().enumerate() {
            // A sequence that was not in the latest step has no hidden state on the device, and gets a draft in the next.
            let Some((cache, &HiddenState { position, row })) = input.cache.zip(self.newest.get(&input.id)) else {
                continue;
            };
            // Each guess writes one position.
            let max_len = self.chain.max_len(input, sequences.len(), &payoff).min(cache.capacity - position);
            if max_len > 0 && position + 2 == input.tokens.len() {
                source_rows[index] = row;
                active.push(Drafting::new(index, input, position..position + 1, max_len));
            }
        }
        let mut guessing = Guessing { runner, vocab: self.vocab.as_ref(), source: HiddenSource::Model, source_rows };
        self.chain.draft(&mut guessing, active, sequences.len(), &payoff)
    }

    fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, load: Load) -> f64 {
        self.chain.expected_gain(input, sequences, &self.chain.payoff(load))
    }

    fn needs_idle_model(&self) -> bool {
        true
    }

    /// The first two guesses write the positions of the last two tokens that are known.
    fn lookahead(&self) -> usize {
        self.chain.max_draft_len().saturating_sub(2)
    }

    fn observe(&mut self, computed: &[Computed<'_>], runner: &mut dyn HeadRunner) -> Result<(), DeviceError> {
        self.newest.clear();
        let mut batch = Batch::default();
        let mut source_rows = Vec::new();
        for part @ Computed { id, kv, positions, first_row, pending_draws, .. } in computed {
            batch.tokens.extend(positions.clone().map(|position| token_after(part, position)));
            batch.sequences.push(Sequence { start: positions.start, len: positions.len(), blocks: kv.block_tables() });
            let rows = *first_row..first_row + positions.len();
            if pending_draws.is_none() {
                self.newest.insert(*id, HiddenState { position: positions.end - 1, row: rows.end - 1 });
            }
            source_rows.extend(rows);
        }
        if !source_rows.is_empty() {
            runner.run_head(HeadStep { batch, source: HiddenSource::Model, source_rows })?;
        }
        Ok(())
    }

    fn forget(&mut self, id: u64) {
        self.chain.forget(id);
    }
}

/// The token that follows a position which a step has computed.
fn token_after(Computed { tokens, pending_draws, .. }: &Computed<'_>, position: usize) -> Input {
    if let Some(&token) = tokens.get(position + 1) {
        return Input::Token(token);
    }
    match pending_draws.clone().and_then(|mut draws| draws.nth(position + 1 - tokens.len())) {
        Some(pick) => Input::Picked(pick),
        // A sequence that ends without a token has none after its last. Its block may be reused, so any will have to do.
        None => Input::Token(tokens[position]),
    }
}

impl Guesser for Guessing<'_> {
    fn step(&mut self, active: &[Drafting<'_>], drafts: &[Vec<u32>]) -> Result<Vec<Option<Picked>>, DeviceError> {
        let mut batch = Batch::default();
        let mut source_rows = Vec::new();
        for (row, Drafting { index, input, positions, .. }) in active.iter().enumerate() {
            let draft = &drafts[*index];
            let cache = input.cache.expect("only a sequence that has its cache is drafted for");
            batch.tokens.push(Input::Token(*draft.last().unwrap_or(&input.tokens[input.tokens.len() - 1])));
            batch.sequences.push(Sequence { start: positions.start, len: 1, blocks: cache.kv.block_tables() });
            source_rows.push(std::mem::replace(&mut self.source_rows[*index], row));

            let mut draw = input.draws.after(draft);
            if let Some(vocab) = self.vocab {
                vocab.restrict(&mut draw);
            }
            batch.picks.push(Pick { row, select: Select::Draw(draw), logprobs: Some(0) });
        }

        let source = std::mem::replace(&mut self.source, HiddenSource::Head);
        let mut picks = self.runner.run_head(HeadStep { batch, source, source_rows })?;
        if let Some(vocab) = self.vocab {
            for pick in picks.iter_mut().flatten() {
                pick.token = vocab.token_of(pick.token);
            }
        }
        Ok(picks)
    }
}
