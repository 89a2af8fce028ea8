//! Builds drafts with one step always in flight.
//!
//! Each step of the guesser is submitted before the previous step's results are read, and takes its input from that
//! step's picks on the device. The first guess follows the target model's step in this way, and the model's next step
//! follows the last guess.
//!
//! ```text
//! the device runs   | model   | guess 1 | guess 2 | guess 3 | model
//! the host reads    |         | model   | guess 1 | guess 2 | guess 3
//! and then submits  | guess 1 | guess 2 | guess 3 | model   | guess 1
//! ```
//!
//! So the host decides whether to continue without knowing the newest guess. It assumes the average acceptance rate for
//! that guess.

use std::time::Instant;

use hilt_kernels::{DeviceError, Picked};

use super::{Chain, Drafting};
use crate::engine::speculation::Draft;
use crate::engine::speculation::payoff::Payoff;
use crate::engine::step_cost::StepSize;

/// A network that can start a step before it has read the last.
pub(in crate::engine::speculation) trait PipelinedGuesser {
    /// Starts a step with one pick for each of `active`. Each of their drafts ends in a pending guess.
    fn submit(&mut self, active: &[Drafting<'_>], drafts: &[Draft]);
    /// Gives the results of its oldest step.
    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;
}

/// The guesser's steps between two steps of the target model. The latest one's results have not been read.
pub(in crate::engine::speculation) struct Pipeline {
    /// How many sequences the first step has.
    sequences: usize,
    steps: u32,
    /// When the host began to use the pipeline's guesses, just after the model's step ended. `None` if no sequence used
    /// them.
    taken_up: Option<Instant>,
    /// The id of each sequence whose draft ends in a guess of the latest step, with that guess's pick.
    pending: Vec<(u64, usize)>,
}

impl Pipeline {
    /// Creates a pipeline whose first step has already been submitted.
    pub(in crate::engine::speculation) fn new(sequences: usize) -> Self {
        Self { sequences, steps: 1, taken_up: None, pending: Vec::new() }
    }
}

impl Chain {
    /// Returns a draft for each of a step's `sequences`. Each entry of `active` includes the index of the pick, in the
    /// pipeline's first step, that holds its first guess.
    pub(in crate::engine::speculation) fn draft_pipelined(
        &mut self,
        guesser: &mut impl PipelinedGuesser,
        pipeline: &mut Pipeline,
        mut active: Vec<(Drafting<'_>, usize)>,
        sequences: usize,
        payoff: &Payoff,
    ) -> Result<Vec<Draft>, DeviceError> {
        if !active.is_empty() {
            pipeline.taken_up = Some(Instant::now());
        }
        let mut drafts = vec![Draft::default(); sequences];
        let mut draft_rows = 0;
        loop {
            let mut guessing = Vec::new();
            for (drafting, pick) in active {
                if self.chance_after(&drafting, 1) >= payoff.to_check(draft_rows) {
                    drafts[drafting.index].push_pending(pick);
                    draft_rows += 1;
                    guessing.push(drafting);
                }
            }

            let least = payoff.to_guess(draft_rows, guessing.len().max(1));
            let goes_on = |drafting: &&Drafting<'_>| {
                drafts[drafting.index].len() < drafting.max_len && self.chance_after(drafting, 2) >= least
            };
            let going_on: Vec<_> = guessing.iter().filter(goes_on).map(Drafting::at_next_position).collect();
            if going_on.is_empty() {
                for Drafting { index, input, .. } in guessing {
                    // This makes the entry that the guess will be scored from.
                    self.unscored_of(input);
                    pipeline.pending.extend(drafts[index].pending_pick.map(|pick| (input.id, pick)));
                }
                return Ok(drafts);
            }

            pipeline.steps += 1;
            guesser.submit(&going_on, &drafts);
            let picks = guesser.wait()?;

            let mut next_picks = going_on.iter().enumerate().peekable();
            active = Vec::new();
            for mut drafting in guessing {
                let next_pick = next_picks.next_if(|(_, next)| next.index == drafting.index);
                let draft = &mut drafts[drafting.index];
                let pick = draft.pending_pick.and_then(|pick| picks[pick].as_ref());
                let is_usable = pick.and_then(|pick| self.note_guess(&mut drafting, pick)).is_some();
                if is_usable && drafting.chance >= payoff.to_check(draft_rows - 1) {
                    draft.resolve(&picks);
                    active.extend(next_pick.map(|(pick, _)| (drafting.at_next_position(), pick)));
                } else {
                    draft.truncate(draft.len() - 1);
                    draft_rows -= 1;
                }
            }
        }
    }

    /// Learns from the results of the pipeline's last step, which have just been read.
    pub(in crate::engine::speculation) fn finish_pipeline(&mut self, pipeline: Pipeline, picks: &[Option<Picked>]) {
        let Pipeline { sequences, steps, taken_up, pending } = pipeline;
        if let Some(taken_up) = taken_up {
            self.cost.observe(StepSize { sequences, rows: sequences }, taken_up.elapsed() / steps);
        }
        for (id, pick) in pending {
            if let (Some(guesses), Some(Picked { token, logprob: Some(logprob), .. })) =
                (self.unscored.get_mut(&id), &picks[pick])
            {
                guesses.tokens.push((*token, f64::from(*logprob).exp()));
            }
        }
    }

    /// The chance that a draft is still right after this many more guesses, which are not known yet.
    fn chance_after(&self, drafting: &Drafting<'_>, guesses: i32) -> f64 {
        drafting.chance * self.acceptance_of(drafting.input).overall().powi(guesses)
    }
}
