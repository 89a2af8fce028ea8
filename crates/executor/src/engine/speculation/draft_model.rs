//! Guesses a sequence's next tokens with a smaller model that has the same tokenizer.
//!
//! The draft model draws as the model will, with the same settings and the same noise, so the two often agree even when
//! they sample. It goes on for as long as the chance that all its guesses are right pays for another.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use hilt_kernels::{Device, DeviceError, Input, Pick, Picked, Select, Sequence};

use super::acceptance::Acceptance;
use super::draft_cache::DraftCache;
use super::payoff::Payoff;
use super::{DraftInput, Load, Proposer, StepCost};
use crate::engine::cache::KvManager;
use crate::engine::runner::ModelRunner;
use crate::engine::sizes::Sizes;
use crate::engine::speculation_config::DraftModel;
use crate::engine::step_cost::StepSize;
use crate::model::Step;

/// However slow the draft model is, it may read this many tokens in a step to catch up.
const MIN_CATCH_UP_ROWS: usize = 64;

pub(crate) struct DraftProposer<D: Device> {
    runner: ModelRunner<D>,
    cache: DraftCache,
    max_draft_len: usize,
    adapts_length: bool,
    max_seq_len: usize,
    max_rows: usize,
    vocabs: Vocabs,
    cost: StepCost,
    /// For draws that sample, and for greedy ones.
    acceptance: [Acceptance; 2],
    /// Each sequence's last guesses, which are scored when its next tokens are known.
    unscored: HashMap<u64, Guesses>,
}

/// The two models' numbers of logits, which may differ in their padding.
pub(crate) struct Vocabs {
    pub(crate) draft: usize,
    pub(crate) target: usize,
}

/// What has been guessed for one sequence.
struct Guesses {
    /// The position of the first.
    start: usize,
    is_greedy: bool,
    /// Each with the probability that the draft model gave it.
    tokens: Vec<(u32, f64)>,
}

/// A sequence that is being drafted for.
struct Drafting<'a> {
    /// Its place among the step's inputs.
    index: usize,
    input: &'a DraftInput<'a>,
    /// The positions that the draft model's next step computes.
    positions: Range<usize>,
    max_len: usize,
    /// The chance that its whole draft so far is right.
    chance: f64,
}

impl<D: Device> Proposer for DraftProposer<D> {
    fn propose(&mut self, sequences: &[DraftInput<'_>], load: Load) -> Result<Vec<Vec<u32>>, DeviceError> {
        for input in sequences {
            self.score_guesses(input);
        }
        self.acceptance.iter_mut().for_each(Acceptance::decay);
        let payoff = if self.adapts_length { Payoff { load, draft_cost: self.cost } } else { Payoff::free(load) };

        let mut drafts = vec![Vec::new(); sequences.len()];
        let mut draft_rows = 0;
        let mut active = self.choose(sequences, &payoff);
        while !active.is_empty() {
            let picks = self.step(&active, &drafts)?;
            let mut going_on = Vec::new();
            for (mut drafting, pick) in active.into_iter().zip(picks) {
                let draft = &mut drafts[drafting.index];
                let Some(token) = pick.and_then(|pick| self.note_guess(&mut drafting, &pick)) else { continue };
                if drafting.chance < payoff.to_check(draft_rows) {
                    continue;
                }
                draft.push(token);
                draft_rows += 1;
                if draft.len() < drafting.max_len {
                    let end = drafting.positions.end;
                    going_on.push(Drafting { positions: end..end + 1, ..drafting });
                }
            }
            let least = payoff.to_guess(draft_rows, going_on.len().max(1));
            going_on.retain(|drafting| drafting.chance * self.acceptance_of(drafting.input).overall() >= least);
            going_on.retain(|drafting| {
                drafts[drafting.index].last().is_some_and(|&guess| self.cache.plan_guess(drafting.input.id, guess))
            });
            active = going_on;
        }
        Ok(drafts)
    }

    fn forget(&mut self, id: u64) {
        self.cache.forget(id);
        self.unscored.remove(&id);
    }
}

impl<D: Device> DraftProposer<D> {
    pub(in crate::engine) fn new(runner: ModelRunner<D>, sizes: Sizes, settings: &DraftModel, vocabs: Vocabs) -> Self {
        Self {
            runner,
            max_draft_len: settings.max_draft_len,
            adapts_length: settings.adapts_length,
            max_seq_len: sizes.max_seq_len,
            max_rows: sizes.scheduler.max_num_tokens,
            cache: DraftCache::new(KvManager::new(sizes.cache)),
            vocabs,
            cost: StepCost::default(),
            acceptance: Default::default(),
            unscored: HashMap::new(),
        }
    }

    fn acceptance_of(&self, input: &DraftInput<'_>) -> &Acceptance {
        &self.acceptance[usize::from(input.draws.is_greedy())]
    }

    /// Compares a sequence's last guesses with its tokens, up to the first that was wrong.
    fn score_guesses(&mut self, input: &DraftInput<'_>) {
        let Some(Guesses { start, is_greedy, tokens }) = self.unscored.remove(&input.id) else { return };
        for ((guess, confidence), &token) in tokens.into_iter().zip(&input.tokens[start..]) {
            self.acceptance[usize::from(is_greedy)].record(confidence, guess == token);
            if guess != token {
                break;
            }
        }
    }

    /// The sequences that are worth drafting for, each with the tokens that the draft model has yet to read.
    ///
    /// One that is far behind reads only some of them in this step, so that no stream stalls, and gets no draft yet.
    fn choose<'a>(&mut self, sequences: &'a [DraftInput<'a>], payoff: &Payoff) -> Vec<Drafting<'a>> {
        let least = payoff.to_guess(0, sequences.len().max(1));
        let mut rows_left = payoff.rows_in_a_step().max(MIN_CATCH_UP_ROWS + sequences.len()).min(self.max_rows);
        let mut chosen = Vec::new();
        for (index, input) in sequences.iter().enumerate() {
            let known = input.tokens.len();
            if known > self.max_seq_len {
                self.cache.forget(input.id);
                continue;
            }
            let max_len = input.max_len.min(self.max_draft_len).min(self.max_seq_len + 1 - known);
            if max_len == 0 || rows_left == 0 || self.acceptance_of(input).overall() < least {
                continue;
            }
            let computed = self.cache.update(input);
            // The last guess is never computed.
            let end = known + max_len - 1;
            if payoff.should_catch_up(known - computed, input.tokens_left)
                && self.cache.reserve(input.id, end, sequences)
            {
                let positions = computed..known.min(computed + rows_left);
                rows_left -= positions.len();
                chosen.push(Drafting { index, input, positions, max_len, chance: 1.0 });
            }
        }
        // Planning comes last, so that no sequence above finds what this step has yet to write.
        chosen.retain(|drafting| self.cache.plan_tokens(drafting.input.id, drafting.positions.end));
        chosen
    }

    /// Runs a step of the draft model, and gives its guess for each sequence that it has caught up with.
    fn step(&mut self, active: &[Drafting<'_>], drafts: &[Vec<u32>]) -> Result<Vec<Option<Picked>>, DeviceError> {
        let vocab = self.vocabs.draft;
        let has_caught_up = |drafting: &Drafting<'_>| drafting.positions.end >= drafting.input.tokens.len();
        let mut step = Step::default();
        let batch = &mut step.batch;
        for drafting in active {
            let Drafting { input, positions, .. } = drafting;
            let draft = &drafts[drafting.index];
            let tokens = match draft.last() {
                Some(guess) => std::slice::from_ref(guess),
                None => &input.tokens[positions.clone()],
            };
            // An id in the model's padding means nothing, so any other will do for it.
            batch.tokens.extend(tokens.iter().map(|&token| Input::Token(token.min(vocab as u32 - 1))));
            let blocks = self.cache.block_tables(input.id);
            batch.sequences.push(Sequence { start: positions.start, len: positions.len(), blocks });
            step.is_long.push(self.cache.is_long(input.id));
            step.states.extend(self.cache.state_update(input.id, positions.clone()));
            if has_caught_up(drafting) {
                let mut draw = input.draws.after(draft);
                draw.adjustments.retain(|adjustment| (adjustment.token as usize) < vocab);
                batch.picks.push(Pick { row: batch.tokens.len() - 1, select: Select::Draw(draw), logprobs: Some(0) });
            }
        }

        let size = StepSize { sequences: active.len(), rows: batch.tokens.len() };
        let started = Instant::now();
        self.runner.submit_step(step);
        let mut picks = self.runner.wait()?.into_iter();
        self.cost.observe(size, started.elapsed());
        Ok(active.iter().map(|drafting| if has_caught_up(drafting) { picks.next().flatten() } else { None }).collect())
    }

    /// Updates the chance of a sequence's draft, and gives the guess unless no token could follow it.
    fn note_guess(&mut self, drafting: &mut Drafting<'_>, pick: &Picked) -> Option<u32> {
        let input = drafting.input;
        let confidence = f64::from(pick.logprob?).exp();
        drafting.chance *= self.acceptance_of(input).given(confidence);
        let new = || Guesses { start: input.tokens.len(), is_greedy: input.draws.is_greedy(), tokens: Vec::new() };
        self.unscored.entry(input.id).or_insert_with(new).tokens.push((pick.token, confidence));
        Some(pick.token).filter(|&token| (token as usize) < self.vocabs.target && !input.draws.is_stop(token))
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::time::Duration;

    use hilt_kernels::{Cpu, Isa};

    use super::*;
    use crate::EngineConfig;
    use crate::engine::runner::LoadedModel;
    use crate::engine::speculation::greedy_input;
    use crate::model::{Checkpoint, ModelSpec};

    /// How many of 100 steps get a draft, if the model's next token is `actual(guess)`.
    fn steps_with_drafts(actual: impl Fn(u32) -> u32) -> usize {
        let model = ModelSpec::with_mixed_layers();
        let config = EngineConfig::default();
        let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
        let loaded = LoadedModel::load(cpu, &model, &Checkpoint::random(1.0), &config).unwrap();
        let (runner, sizes) = loaded.with_kv_pool(&config, 1.0).unwrap();
        let vocabs = Vocabs { draft: model.vocab, target: model.vocab };
        let mut proposer = DraftProposer::new(runner, sizes, &DraftModel::new("", 1), vocabs);

        // The model's steps are made up to be so long that the draft model's real ones count for nothing.
        let mut cost = StepCost::default();
        for (rows, hours) in [(1, 10), (100, 300)].repeat(4) {
            cost.observe(StepSize { sequences: 1, rows }, Duration::from_hours(hours));
        }
        let mut tokens = vec![1; 200];
        let mut steps = 0;
        for _ in 0..100 {
            let drafts = proposer.propose(&[greedy_input(0, &tokens)], Load { rows: 1, row_cost: 1, cost }).unwrap();
            tokens.extend(drafts[0].iter().map(|&guess| actual(guess)));
            tokens.push(2);
            steps += drafts[0].len();
        }
        steps
    }

    #[test]
    fn a_draft_model_is_asked_for_as_long_as_it_is_right() {
        let when_right = steps_with_drafts(|guess| guess);
        let when_wrong = steps_with_drafts(|guess| guess ^ 1);
        assert!(when_right > 95 && (5..30).contains(&when_wrong), "{when_right} and {when_wrong}");
    }
}
