//! Guesses a sequence's next tokens with an MTP or Eagle3 head, from the model's own hidden states.
//!
//! The head's attention is one more layer of the model's KV pool. Its keys and values are therefore shared, evicted, offloaded and
//! handed off with the model's, and this proposer keeps no cache of its own. After each of the model's steps, a short step of the
//! head writes them for the tokens that were kept. A draft then begins from the hidden state that the model's step has left on the
//! device.
//!
//! With overlap, that short step is submitted right after the model's, and reads the tokens from the model's picks on
//! the device. At that point the host does not know how much of the draft was accepted, so a pipelined head makes a
//! first guess after every row that samples a token. Once the model's step has been read, the next draft begins with
//! the guess that follows the last accepted token.
//!
//! The head's KV at a position is computed from the token after it. So the last entry of a shared block belongs to the
//! sequence that computed it, and is slightly wrong for a sequence that continues with a different token. At worst that
//! causes a wrong guess.

use std::collections::HashMap;
use std::ops::Range;

use hilt_kernels::{DeviceError, Draw, Input, Pick, Picked, Select, Sequence};

use super::chain::{Chain, Drafting, Guesser, Pipeline, PipelinedGuesser};
use super::{Computed, Draft, DraftInput, Guessing, HeadRunner, Load, PendingDraws, Proposer};
use crate::engine::draft::UNKNOWN_TOKEN;
use crate::engine::speculation_config::DraftHead;
use crate::model::{DraftVocab, HeadStep, HiddenSource};

pub(crate) struct HeadProposer {
    chain: Chain,
    vocab: Option<DraftVocab>,
    is_pipelined: bool,
    /// Set while a step that has guesses is in flight.
    pipeline: Option<Pipeline>,
    /// For each sequence of the model's latest step, the rows that its next draft may begin from. Those are rows of the pipeline's
    /// first step if there is one, and otherwise of the model's.
    beginnings: HashMap<u64, Rows>,
}

/// Consecutive rows of one sequence.
struct Rows {
    positions: Range<usize>,
    first_row: usize,
}

impl Rows {
    fn row_at(&self, position: usize) -> Option<usize> {
        self.positions.contains(&position).then(|| self.first_row + position - self.positions.start)
    }
}

/// The head's working state while it builds the drafts for one step.
struct Head<'a> {
    runner: &'a mut dyn HeadRunner,
    vocab: Option<&'a DraftVocab>,
    source: HiddenSource,
    /// For each of the step's inputs, the row of the source that its next guess begins from.
    source_rows: Vec<usize>,
}

impl HeadProposer {
    /// `model_vocab` is the size of the model's vocabulary. `vocab` is set if the head has a different vocabulary.
    pub(in crate::engine) fn new(
        settings: &DraftHead,
        model_vocab: usize,
        vocab: Option<DraftVocab>,
        is_pipelined: bool,
    ) -> Self {
        let chain = Chain::new(settings.max_draft_len, settings.adapts_length, model_vocab);
        Self { chain, vocab, is_pipelined, pipeline: None, beginnings: HashMap::new() }
    }

    /// Adds a row to `step` for each of a sequence's pending draws, which guesses the token after the one that is drawn.
    fn add_first_guesses(
        &mut self,
        step: &mut HeadStep,
        part: &Computed<'_>,
        pending: &PendingDraws<'_>,
        input: &DraftInput<'_>,
    ) {
        let positions = part.positions.end - pending.picks.len()..part.positions.end;
        let first_row = step.source_rows.len();
        add_rows(step, part, positions.clone());
        for accepted in 0..positions.len() {
            let draw = input.draws.after(&[&pending.draft[..accepted], &[UNKNOWN_TOKEN]].concat());
            step.batch.picks.push(guess_at(first_row + accepted, draw, self.vocab.as_ref()));
        }
        self.beginnings.insert(part.id, Rows { positions, first_row });
    }
}

impl Proposer for HeadProposer {
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        runner: &mut dyn HeadRunner,
    ) -> Result<Vec<Draft>, DeviceError> {
        let payoff = self.chain.begin_step(sequences, load);
        let mut active = Vec::new();
        let mut source_rows = vec![0; sequences.len()];
        for (index, input) in sequences.iter().enumerate() {
            // A sequence that was not in the latest step has no hidden state on the device, and gets a draft in the next.
            let Some((cache, rows)) = input.cache.zip(self.beginnings.get(&input.id)) else { continue };
            // The newest token has not been computed, so the draft begins from the position before it.
            let Some(position) = input.tokens.len().checked_sub(2) else { continue };
            let Some(row) = rows.row_at(position) else { continue };
            // Each guess writes one position.
            let max_len = self.chain.max_len(input, sequences.len(), &payoff).min(cache.capacity - position);
            if max_len > 0 {
                source_rows[index] = row;
                active.push(Drafting::new(index, input, position..position + 1, max_len));
            }
        }

        let vocab = self.vocab.as_ref();
        let Some(pipeline) = &mut self.pipeline else {
            let head = &mut Head { runner, vocab, source: HiddenSource::Model, source_rows };
            return self.chain.draft(head, active, sequences.len(), &payoff);
        };
        // The next step of the head overwrites what these rows hold.
        self.beginnings.clear();
        // Every row of the first step has a pick.
        let first_picks: Vec<_> = active.iter().map(|drafting| source_rows[drafting.index]).collect();
        let active = active.into_iter().zip(first_picks).collect();
        let head = &mut Head { runner, vocab, source: HiddenSource::Head, source_rows };
        self.chain.draft_pipelined(head, pipeline, active, sequences.len(), &payoff)
    }

    fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, load: Load) -> f64 {
        self.chain.expected_gain(input, sequences, &self.chain.payoff(load))
    }

    fn guessing(&self) -> Guessing {
        if self.is_pipelined { Guessing::Pipelined } else { Guessing::AfterWaiting }
    }

    fn read_pending_guesses(&mut self, runner: &mut dyn HeadRunner) -> Result<Vec<Option<Picked>>, DeviceError> {
        let Some(pipeline) = self.pipeline.take() else { return Ok(Vec::new()) };
        let picks = runner.wait_for_head()?;
        self.chain.finish_pipeline(pipeline, &picks);
        Ok(picks)
    }

    /// The first two guesses write the positions of the last two known tokens, so only the later guesses need extra
    /// room.
    fn lookahead(&self) -> usize {
        self.chain.max_draft_len().saturating_sub(2)
    }

    fn observe(&mut self, computed: &[Computed<'_>], runner: &mut dyn HeadRunner) {
        self.beginnings.clear();
        // Only the few rows that make a guess need the head's whole layer. The others, such as a prompt's, only write
        // KV, in a separate step.
        let mut writing = HeadStep::new(HiddenSource::Model);
        let mut guessing = HeadStep::new(HiddenSource::Model);
        for part @ Computed { id, positions, first_row, .. } in computed {
            let mut written = positions.clone();
            match &part.pending {
                Some(pending @ PendingDraws { next_draft: Some(input), .. }) if self.is_pipelined => {
                    written.end -= pending.picks.len();
                    self.add_first_guesses(&mut guessing, part, pending, input);
                }
                Some(_) => {}
                None => _ = self.beginnings.insert(*id, Rows { positions: positions.clone(), first_row: *first_row }),
            }
            if !written.is_empty() {
                add_rows(&mut writing, part, written);
            }
        }
        if !writing.source_rows.is_empty() {
            runner.submit_head(writing);
        }
        if !guessing.source_rows.is_empty() {
            self.pipeline = Some(Pipeline::new(guessing.batch.sequences.len()));
            runner.submit_head(guessing);
        }
    }

    fn forget(&mut self, id: u64) {
        self.chain.forget(id);
    }
}

/// Adds the head's rows for these of the positions that the model's step has computed.
fn add_rows(step: &mut HeadStep, part: &Computed<'_>, positions: Range<usize>) {
    step.batch.tokens.extend(positions.clone().map(|position| token_after(part, position)));
    step.batch.sequences.push(Sequence {
        start: positions.start,
        len: positions.len(),
        blocks: part.kv.block_tables(),
    });
    step.source_rows.extend(positions.map(|position| part.first_row + position - part.positions.start));
}

/// The token that follows a position which a step has computed.
fn token_after(Computed { tokens, pending, .. }: &Computed<'_>, position: usize) -> Input {
    if let Some(&token) = tokens.get(position + 1) {
        return Input::Token(token);
    }
    match pending.as_ref().and_then(|pending| pending.picks.clone().nth(position + 1 - tokens.len())) {
        Some(pick) => Input::Picked(pick),
        // A sequence that ends without sampling a token has no token after its last. Its block may be reused, so the
        // position must still be written, and any token will do.
        None => Input::Token(tokens[position]),
    }
}

/// The pick that guesses a token, with the same sampling parameters as the model's `draw`.
fn guess_at(row: usize, mut draw: Draw, vocab: Option<&DraftVocab>) -> Pick {
    if let Some(vocab) = vocab {
        vocab.restrict(&mut draw);
    }
    Pick { row, select: Select::Draw(draw), logprobs: Some(0) }
}

impl PipelinedGuesser for Head<'_> {
    fn submit(&mut self, active: &[Drafting<'_>], drafts: &[Draft]) {
        let mut step = HeadStep::new(std::mem::replace(&mut self.source, HiddenSource::Head));
        for (row, Drafting { index, input, positions, .. }) in active.iter().enumerate() {
            let draft = &drafts[*index];
            let cache = input.cache.expect("only a sequence that has its cache is drafted for");
            let newest_token = Input::Token(input.tokens[input.tokens.len() - 1]);
            step.batch.tokens.push(draft.inputs().last().unwrap_or(newest_token));
            step.batch.sequences.push(Sequence { start: positions.start, len: 1, blocks: cache.kv.block_tables() });
            step.batch.picks.push(guess_at(row, input.draws.after(&draft.tokens), self.vocab));
            step.source_rows.push(std::mem::replace(&mut self.source_rows[*index], row));
        }
        self.runner.submit_head(step);
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.runner.wait_for_head()
    }
}

impl Guesser for Head<'_> {
    fn step(&mut self, active: &[Drafting<'_>], drafts: &[Draft]) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.submit(active, drafts);
        self.wait()
    }
}
