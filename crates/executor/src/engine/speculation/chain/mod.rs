//! Builds drafts one guess at a time, for any proposer that runs a network: a draft model or a draft head.
//!
//! The network samples with the same settings and the same random numbers as the target model, so the two often agree
//! even when sampling is not greedy. A draft grows for as long as the chance that all its guesses are right justifies
//! the cost of another.

mod pipelined;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use hilt_kernels::{DeviceError, Picked};

pub(super) use self::pipelined::{Pipeline, PipelinedGuesser};
use super::acceptance::Acceptance;
use super::payoff::Payoff;
use super::{Draft, DraftInput, Load, StepCost};
use crate::engine::step_cost::StepSize;

/// A network that guesses one token for each sequence in a step.
pub(super) trait Guesser {
    /// Runs a step, and returns a guess for each sequence whose known tokens it has all read. `drafts` has one entry
    /// for each input.
    fn step(&mut self, active: &[Drafting<'_>], drafts: &[Draft]) -> Result<Vec<Option<Picked>>, DeviceError>;

    /// Makes room for a step that reads this guess. False if there is none.
    fn plan_guess(&mut self, _input: &DraftInput<'_>, _guess: u32) -> bool {
        true
    }
}

/// Decides how far each draft goes, from what it has learned of a [`Guesser`].
pub(super) struct Chain {
    max_draft_len: usize,
    adapts_length: bool,
    /// The model's number of logits.
    vocab: usize,
    /// What the guesser's steps have been seen to take.
    cost: StepCost,
    /// Separate acceptance rates for random sampling and for greedy decoding.
    acceptance: [Acceptance; 2],
    /// Each sequence's last guesses, which are scored when its next tokens are known.
    unscored: HashMap<u64, Guesses>,
}

/// What has been guessed for one sequence.
struct Guesses {
    /// The position of the first guess.
    start: usize,
    is_greedy: bool,
    /// Each guessed token, with the probability that the guesser gave it.
    tokens: Vec<(u32, f64)>,
}

/// A sequence that is being drafted for.
pub(super) struct Drafting<'a> {
    /// Its place among the step's inputs.
    pub(super) index: usize,
    pub(super) input: &'a DraftInput<'a>,
    /// The positions that the guesser's next step computes.
    pub(super) positions: Range<usize>,
    max_len: usize,
    /// The chance that its whole draft so far is right.
    chance: f64,
}

impl<'a> Drafting<'a> {
    pub(super) fn new(index: usize, input: &'a DraftInput<'a>, positions: Range<usize>, max_len: usize) -> Self {
        Self { index, input, positions, max_len, chance: 1.0 }
    }

    fn at_next_position(&self) -> Self {
        let end = self.positions.end;
        Self { positions: end..end + 1, ..*self }
    }
}

impl Chain {
    pub(super) fn new(max_draft_len: usize, adapts_length: bool, vocab: usize) -> Self {
        Self {
            max_draft_len,
            adapts_length,
            vocab,
            cost: StepCost::default(),
            acceptance: Default::default(),
            unscored: HashMap::new(),
        }
    }

    pub(super) fn max_draft_len(&self) -> usize {
        self.max_draft_len
    }

    /// Scores the previous guesses, and returns the cost model for guesses in the step being planned.
    pub(super) fn begin_step(&mut self, sequences: &[DraftInput<'_>], load: Load) -> Payoff {
        for input in sequences {
            self.score_guesses(input);
        }
        self.acceptance.iter_mut().for_each(Acceptance::decay);
        self.payoff(load)
    }

    pub(super) fn payoff(&self, load: Load) -> Payoff {
        if self.adapts_length { Payoff { load, draft_cost: self.cost } } else { Payoff::free(load) }
    }

    /// The expected number of tokens that a draft gains for one of a step's `sequences`, minus the cost of its guesses.
    pub(super) fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, payoff: &Payoff) -> f64 {
        // Fixed-length drafts are made whatever their acceptance rate.
        let chance = if self.adapts_length { self.acceptance_of(input).overall() } else { 1.0 };
        let cost = payoff.to_guess(0, sequences);
        let len = self.max_len(input, sequences, payoff);
        (1..=len as i32).map(|guesses| (chance.powi(guesses) - cost).max(0.0)).sum()
    }

    /// The longest draft to attempt for one of a step's `sequences`. It is 0 if not even the first guess is likely to pay.
    pub(super) fn max_len(&self, input: &DraftInput<'_>, sequences: usize, payoff: &Payoff) -> usize {
        let is_worth_guessing = self.acceptance_of(input).overall() >= payoff.to_guess(0, sequences);
        if is_worth_guessing { input.max_len.min(self.max_draft_len) } else { 0 }
    }

    /// Gives a draft for each of a step's `sequences`. Only the `active` ones get any tokens.
    pub(super) fn draft(
        &mut self,
        guesser: &mut impl Guesser,
        mut active: Vec<Drafting<'_>>,
        sequences: usize,
        payoff: &Payoff,
    ) -> Result<Vec<Draft>, DeviceError> {
        let mut drafts = vec![Draft::default(); sequences];
        let mut draft_rows = 0;
        while !active.is_empty() {
            let rows = active.iter().map(|drafting| drafting.positions.len()).sum();
            let started = Instant::now();
            let picks = guesser.step(&active, &drafts)?;
            self.cost.observe(StepSize { sequences: active.len(), rows }, started.elapsed());

            let mut going_on = Vec::new();
            for (mut drafting, pick) in active.into_iter().zip(picks) {
                let draft = &mut drafts[drafting.index].tokens;
                let Some(token) = pick.and_then(|pick| self.note_guess(&mut drafting, &pick)) else { continue };
                if drafting.chance < payoff.to_check(draft_rows) {
                    continue;
                }
                draft.push(token);
                draft_rows += 1;
                if draft.len() < drafting.max_len {
                    going_on.push(drafting.at_next_position());
                }
            }
            let least = payoff.to_guess(draft_rows, going_on.len().max(1));
            going_on.retain(|drafting| drafting.chance * self.acceptance_of(drafting.input).overall() >= least);
            going_on.retain(|drafting| {
                drafts[drafting.index].tokens.last().is_some_and(|&guess| guesser.plan_guess(drafting.input, guess))
            });
            active = going_on;
        }
        Ok(drafts)
    }

    pub(super) fn forget(&mut self, id: u64) {
        self.unscored.remove(&id);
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

    fn unscored_of(&mut self, input: &DraftInput<'_>) -> &mut Vec<(u32, f64)> {
        let new = || Guesses { start: input.tokens.len(), is_greedy: input.draws.is_greedy(), tokens: Vec::new() };
        &mut self.unscored.entry(input.id).or_insert_with(new).tokens
    }

    /// Records a guess and updates the chance that the whole draft is right. Returns the token, unless it is a stop
    /// token or outside the model's vocabulary.
    fn note_guess(&mut self, drafting: &mut Drafting<'_>, pick: &Picked) -> Option<u32> {
        let input = drafting.input;
        let confidence = f64::from(pick.logprob?).exp();
        drafting.chance *= self.acceptance_of(input).given(confidence);
        self.unscored_of(input).push((pick.token, confidence));
        Some(pick.token).filter(|&token| (token as usize) < self.vocab && !input.draws.is_stop(token))
    }
}
