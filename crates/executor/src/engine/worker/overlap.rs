//! Overlap: planning a step, and starting it, before the last one has been read.
//!
//! | A sequence that is drawing a token | In the next step |
//! |---|---|
//! | Usually | Runs ahead. A placeholder stands for the token, which the device passes on |
//! | With penalties or a grammar | Runs ahead too, but its draw is deferred until the host has the token |
//! | About to have a draft from a draft head | Is planned once the step has been read, while the head's steps are in flight |
//! | With any other draft, or about to have one | Sits out, unless the step in flight is waited for. [`Pace`] decides that |
//!
//! A sequence that turns out to have stopped has one row too many, whose result is dropped.

use std::time::Instant;

use hilt_kernels::{Device, DeviceError};

use super::Worker;
use super::step::{SubmittedChunk, SubmittedStep};
use crate::engine::speculation::{Draws, Pace};

impl SubmittedStep {
    /// The chunks that will give their sequences a token.
    fn drawing(&self) -> impl Iterator<Item = &SubmittedChunk> {
        self.chunks.iter().filter(|chunk| !chunk.draws.is_empty() && !chunk.is_taken_back)
    }
}

impl<D: Device> Worker<D> {
    /// Fills in the last tokens of the drafts in flight. The device took them directly from the draft head's preceding
    /// step.
    pub(super) fn read_pending_guesses(&mut self) -> Result<(), DeviceError> {
        let Some(proposer) = &mut self.proposer else { return Ok(()) };
        let picks = proposer.read_pending_guesses(&mut self.runner)?;
        for submitted in self.in_flight.iter_mut().flat_map(|step| &mut step.chunks) {
            submitted.chunk.draft.resolve(&picks);
        }
        Ok(())
    }

    /// Submits the in-flight step's deferred draws, which depended on the results of the previous step. Those have just
    /// been read.
    ///
    /// The device is busy with the forward pass meanwhile. A row whose token mask is not ready in time is rolled back,
    /// so a slow grammar delays no other sequence.
    pub(super) fn submit_deferred_picks(&mut self) {
        let Some(step) = self.in_flight.as_mut().filter(|step| step.has_deferred_picks) else { return };
        // The other half of a step is left for planning the next one.
        let deadline = Instant::now() + self.mask_wait.max(self.budget.cost().short_step() / 2);
        let mut draws = Vec::new();
        for submitted in step.chunks.iter_mut().filter(|submitted| submitted.is_deferred) {
            let sequence = &mut self.scheduler.running()[submitted.chunk.sequence];
            if sequence.state.is_finished() {
                continue;
            }
            if sequence.state.wait_for_mask(deadline) {
                draws.push((submitted.draws.end - 1, sequence.after(&submitted.chunk.draft.tokens)));
            } else {
                sequence.take_back_row();
                submitted.is_taken_back = true;
            }
        }
        self.runner.submit_picks(draws);
    }

    /// Decides whether the next step is planned before this one, which has just been submitted, is read.
    pub(super) fn should_overlap(&mut self, step: &SubmittedStep) -> bool {
        if !self.overlap {
            return false;
        }
        let needs_deferral =
            |submitted: &SubmittedChunk| self.scheduler.sequence(&submitted.chunk).state.depends_on_last_token();
        if !self.runner.can_defer_picks && step.drawing().any(needs_deferral) {
            self.scheduler.running().iter_mut().for_each(|sequence| sequence.state.wants_draft = true);
            return false;
        }

        let did_wait_for_drafts = self.waits_for_drafts;
        self.waits_for_drafts = self.choose_drafters(step);
        if step.chunks.iter().all(|submitted| submitted.chunk.draft.is_empty()) {
            return !self.waits_for_drafts;
        }
        // After a step that was waited for, any sequence may have a draft, however little it gains. Waiting once more
        // keeps those sequences from having to skip a step.
        !self.waits_for_drafts && !did_wait_for_drafts && self.scheduler.has_room_beside_drafts()
    }

    /// Marks the sequences that are to have drafts in their next step. True if that is worth waiting for this step.
    fn choose_drafters(&mut self, step: &SubmittedStep) -> bool {
        let load = self.load(step.chunks.iter().map(|submitted| &submitted.chunk));
        let Some(proposer) = &self.proposer else { return false };
        let input_of = |submitted: &SubmittedChunk| self.scheduler.sequence(&submitted.chunk).next_draft_input();
        let inputs: Vec<_> = step.drawing().map(input_of).collect();
        let drafters = inputs.iter().flatten().count();
        let gains: Vec<_> =
            inputs.iter().map(|input| Some(proposer.expected_gain(input.as_ref()?, drafters, load))).collect();
        let pace = Pace::choose(&gains, proposer.guessing());
        for (submitted, gain) in step.drawing().zip(gains) {
            self.scheduler.running()[submitted.chunk.sequence].state.wants_draft = pace.allows_draft(gain);
        }
        pace == Pace::Wait
    }

    /// Tells the proposer what a step computes, before that step has been read.
    pub(super) fn show_proposer_in_flight(&mut self, step: &SubmittedStep) {
        let Some(proposer) = &mut self.proposer else { return };
        let mut computing = Vec::with_capacity(step.chunks.len());
        for SubmittedChunk { chunk, first_row, draws, .. } in &step.chunks {
            computing.extend(self.scheduler.sequence(chunk).computing(chunk, *first_row, draws.clone()));
        }
        proposer.observe(&computing, &mut self.runner);
    }

    /// Readies the sequences of a step that stays in flight for the planning of the next.
    pub(super) fn run_ahead(&mut self, step: &SubmittedStep) {
        for SubmittedChunk { chunk, draws, .. } in step.drawing() {
            let sequence = &mut self.scheduler.running()[chunk.sequence];
            sequence.begin_draw();
            // How many tokens a draft adds is not known until the draft has been verified.
            let sits_out = !chunk.draft.is_empty() || (self.proposer.is_some() && sequence.state.wants_draft);
            if !sits_out && sequence.can_run_ahead() {
                sequence.push_placeholder(draws.start, sequence.state.is_guided());
            }
        }
    }
}
