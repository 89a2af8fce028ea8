//! One step, from its submission to its tokens.

use std::ops::Range;
use std::time::Instant;

use hilt_kernels::{Device, DeviceError};

use super::{MIN_MASK_WAIT, Worker};
use crate::engine::runner::step_of;
use crate::engine::scheduler::{Chunk, Sequence, SequenceId};
use crate::engine::step_cost::StepSize;
use crate::model::Step;
use crate::{StepStats, StepTime};

/// A step whose results have not been read yet.
pub(super) struct SubmittedStep {
    /// Its number, from 1.
    iteration: u64,
    submitted: Instant,
    /// When the device could start on it.
    pub(super) started: Instant,
    pub(super) chunks: Vec<SubmittedChunk>,
    /// Whether the step was sized by the shorter budget that applies while a stream is waiting.
    is_streaming: bool,
    /// Whether only the forward pass has been submitted, and the picks are still to come.
    pub(super) has_deferred_picks: bool,
}

pub(super) struct SubmittedChunk {
    pub(super) sequence: SequenceId,
    pub(super) chunk: Chunk,
    /// The chunk's range of the step's picks.
    picks: Range<usize>,
    /// The picks that sample the next tokens, at the end of `picks`. Any earlier picks score the prompt.
    pub(super) draws: Range<usize>,
    /// Where its rows begin in the step.
    pub(super) first_row: usize,
    is_prefill: bool,
    /// Whether the chunk's last draw depends on a token that the previous step has not returned yet.
    pub(super) is_deferred: bool,
    /// Whether its row is to be computed again, since its token mask came too late.
    pub(super) is_taken_back: bool,
}

impl<D: Device> Worker<D> {
    /// Starts a step. If any of its draws must wait for the step in flight, this starts only its forward pass.
    pub(super) fn submit(&mut self, chunks: Vec<Chunk>) -> SubmittedStep {
        let finished_steps = self.stats.lock().status.steps;
        let now = Instant::now();
        let mut step = SubmittedStep {
            iteration: finished_steps + u64::from(self.in_flight.is_some()) + 1,
            submitted: now,
            started: now,
            chunks: Vec::with_capacity(chunks.len()),
            is_streaming: self.is_streaming(),
            has_deferred_picks: false,
        };
        let mut picks = Vec::new();
        let mut first_row = 0;
        for chunk in chunks {
            let id = self.scheduler.id(&chunk);
            let sequence = &mut self.scheduler.running()[chunk.sequence];
            sequence.announce();
            let first_pick = picks.len();
            sequence.add_prompt_picks(&chunk, first_row, &mut picks);
            let first_draw = picks.len();
            sequence.add_draws(&chunk, first_row, &mut picks);
            let submitted = step.chunks.push_mut(SubmittedChunk {
                sequence: id,
                picks: first_pick..picks.len(),
                draws: first_draw..picks.len(),
                first_row,
                is_prefill: !sequence.is_decoding(&chunk),
                is_deferred: sequence.must_defer_draw(&chunk),
                is_taken_back: false,
                chunk,
            });
            first_row += submitted.chunk.rows().len();
            step.has_deferred_picks |= submitted.is_deferred;
        }

        let chunks = step.chunks.iter().map(|submitted| &submitted.chunk);
        let adapter_slots = chunks.clone().map(|chunk| self.scheduler.sequence(chunk).state.adapter_slot).collect();
        let mut work = Step { adapter_slots, ..step_of(&self.scheduler, chunks.clone(), picks) };
        if let Some(encoder) = &self.image_encoder {
            encoder.input.add_to_step(&self.scheduler, chunks, &mut work);
        }
        if step.has_deferred_picks {
            self.runner.submit_forward(work);
        } else {
            self.runner.submit(work);
        }
        step
    }

    /// Waits for a step, and publishes its tokens. Gives the chunks whose results were taken.
    pub(super) fn complete<'a>(&mut self, step: &'a SubmittedStep) -> Result<Vec<&'a SubmittedChunk>, DeviceError> {
        let mut results = self.runner.wait()?.into_iter();
        let span = step.started..Instant::now();
        if let Some(next) = &mut self.in_flight {
            next.started = span.end;
        }

        let mut stats = StepStats { latency: span.end - span.start, ..StepStats::default() };
        let mut taken = Vec::with_capacity(step.chunks.len());
        for submitted @ &SubmittedChunk { sequence: id, ref chunk, ref picks, is_prefill, .. } in &step.chunks {
            let own_results = results.by_ref().take(picks.len()).collect();
            let Some(sequence) = self.scheduler.find(id) else { continue };
            if sequence.state.is_finished() || submitted.is_taken_back {
                continue;
            }
            let had_placeholder = sequence.end_draw();
            let time = StepTime { iteration: step.iteration, span: span.clone(), is_prefill };
            stats.accepted_tokens += sequence.take_results(chunk, own_results, time);
            taken.push(submitted);
            if had_placeholder && !sequence.state.is_finished() {
                self.scheduler.confirm_token(id);
            }
            if !chunk.draft.is_empty() {
                self.scheduler.commit_draft(id);
                stats.drafting += 1;
            }
            if is_prefill {
                stats.prefilling += 1;
                stats.prefill_tokens += chunk.positions.len();
            } else {
                stats.decoding += 1;
            }
        }
        self.record_time(step);
        self.stats.lock().record_step(stats);
        Ok(taken)
    }

    /// Learns from how long a step has taken.
    fn record_time(&mut self, step: &SubmittedStep) {
        let budget = self.budget.current(step.is_streaming);
        let work = step.chunks.iter().map(|submitted| budget.cost(&submitted.chunk.rows())).sum();
        let rows = step.chunks.iter().map(|submitted| submitted.chunk.rows().len()).sum();
        let size = StepSize { sequences: step.chunks.len(), rows };
        let elapsed = step.started.elapsed();
        self.budget.observe(size, work, elapsed, step.is_streaming);
        self.mask_wait = MIN_MASK_WAIT.max(elapsed / 20);
        self.cost_for_drafts.observe(size, step.submitted.elapsed());
    }

    pub(super) fn is_streaming(&mut self) -> bool {
        self.scheduler.running().iter().any(Sequence::is_streaming)
    }
}
