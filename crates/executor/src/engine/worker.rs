//! The engine's thread: schedule, forward, sample, publish.
//!
//! With overlap, a step is submitted while the one before it runs, and takes that one's picks as inputs on the device.
//! A sequence that turns out to have stopped then has one row too many, whose result is dropped.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hilt_kernels::{Batch, Device, DeviceError, Input};

use super::books::Shared;
use super::drafter::NGram;
use super::pacer::Pacer;
use super::scheduler::{Budget, Chunk, Scheduler, Sequence, SequenceId};
use super::task::Task;
use crate::model::{Decoder, Workspace};
use crate::{FinishReason, Request, StepStats, StepTime};

pub(super) struct Worker<D: Device> {
    pub(super) device: D,
    pub(super) decoder: Decoder<D>,
    pub(super) workspace: Workspace<D>,
    pub(super) kv: D::KvCache,
    pub(super) scheduler: Scheduler<Task>,
    pub(super) pacer: Pacer,
    pub(super) speculation: Option<NGram>,
    pub(super) cheap_rows: usize,
    /// How long a step waits for token masks: a twentieth of the last step, which bounds what a slow grammar
    /// can cost its neighbours. A sequence whose mask comes later sits steps out.
    pub(super) mask_patience: Duration,
    pub(super) overlap: bool,
    pub(super) in_flight: Option<Step>,
    pub(super) inbox: Receiver<(Request, Task)>,
    pub(super) shared: Arc<Shared>,
}

/// A step that has been submitted and not read.
pub(super) struct Step {
    iteration: u64,
    /// When the device could start on it.
    started: Instant,
    parts: Vec<Part>,
    /// Whether the next can be prepared without its picks.
    can_overlap: bool,
}

struct Part {
    sequence: SequenceId,
    chunk: Chunk,
    picks: Range<usize>,
    is_prefill: bool,
}

impl<D: Device> Worker<D> {
    pub(super) const MIN_PATIENCE: Duration = Duration::from_micros(500);

    /// Serves until the engine is dropped or fails. A failure ends every request with its cause.
    pub(super) fn run(mut self) {
        let failure = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                format!("the engine panicked: {}", message.unwrap_or("no message"))
            }
        };
        tracing::error!("{failure}");
        self.shared.books().status.failure = Some(failure.clone());
        // Nothing more is sent once the failure is on the books.
        self.inbox.try_iter().for_each(|(request, task)| self.scheduler.add(&request, task));
        self.retire(|_| true, &FinishReason::Error(failure));
    }

    fn serve(&mut self) -> Result<(), DeviceError> {
        let mut arrivals = 0;
        while self.receive() {
            // The rest have only just been looked at.
            if self.scheduler.arrivals() > arrivals {
                arrivals = self.scheduler.arrivals();
                self.retire(Sequence::has_ended, &FinishReason::Stopped);
            }
            if !self.is_idle() {
                let started = Instant::now();
                self.step()?;
                self.scheduler.age(started.elapsed());
                self.retire(Sequence::has_ended, &FinishReason::Stopped);
            }
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.in_flight.is_none()
    }

    /// Takes in new requests, asleep while there is no work. False once the engine has been dropped.
    fn receive(&mut self) -> bool {
        loop {
            let received = match self.is_idle() {
                true => self.inbox.recv().map_err(|_| TryRecvError::Disconnected),
                false => self.inbox.try_recv(),
            };
            match received {
                Ok((request, task)) => self.scheduler.add(&request, task),
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    /// Ends sequences. Their callers hear of it after the status shows it.
    fn retire(&mut self, which: impl Fn(&Sequence<Task>) -> bool, reason: &FinishReason) {
        let ended = self.scheduler.remove(which);
        self.shared.report(&self.scheduler);
        ended.into_iter().for_each(|sequence| sequence.finish(reason.clone()));
    }

    fn step(&mut self) -> Result<(), DeviceError> {
        let next = self.submit()?;
        match std::mem::replace(&mut self.in_flight, next) {
            Some(last) => self.complete(last)?,
            None if self.in_flight.is_none() => {
                // Everything waits for a mask, which is no sign of a hang.
                std::thread::sleep(Self::MIN_PATIENCE);
                self.shared.books().status.steps += 1;
            }
            None => {}
        }
        if let Some(step) = self.in_flight.take_if(|step| !step.can_overlap) {
            self.complete(step)?;
        }
        for part in self.in_flight.iter().flat_map(|step| &step.parts).filter(|part| !part.picks.is_empty()) {
            if let Some(sequence) = self.scheduler.find(part.sequence).filter(|one| one.outlasts_next_token()) {
                sequence.await_token(part.picks.start);
            }
        }
        Ok(())
    }

    /// `None` if no sequence can take part in a step.
    fn submit(&mut self) -> Result<Option<Step>, DeviceError> {
        let (deadline, budget) = (Instant::now() + self.mask_patience, self.pacer.budget());
        let mut chunks = self.scheduler.schedule(budget, |task| task.is_ready(deadline));
        for import in self.scheduler.take_imports() {
            self.device.import_block(&mut self.kv, import.to, import.bytes())?;
        }
        self.speculate(&mut chunks, budget);
        let iteration = self.shared.report(&self.scheduler) + 1 + u64::from(self.in_flight.is_some());
        if chunks.is_empty() {
            return Ok(None);
        }

        // A draft is made from the newest token.
        let can_overlap = self.overlap && self.speculation.is_none();
        let mut step =
            Step { iteration, started: Instant::now(), parts: Vec::with_capacity(chunks.len()), can_overlap };
        let mut batch = Batch::default();
        for chunk in chunks {
            let (sequence, first_pick) = (&mut self.scheduler.running()[chunk.sequence], batch.picks.len());
            sequence.prepare(&chunk, batch.tokens.len(), &mut batch.picks);
            add_rows(sequence, &chunk, &mut batch);
            step.can_overlap &= sequence.owner.can_run_ahead();
            let (picks, is_prefill) = (first_pick..batch.picks.len(), !sequence.is_decoding(&chunk));
            step.parts.push(Part { sequence: self.scheduler.id(&chunk), chunk, picks, is_prefill });
        }
        self.decoder.forward(&mut self.device, batch, &mut self.kv, &mut self.workspace);
        Ok(Some(step))
    }

    fn complete(&mut self, Step { iteration, started, parts, .. }: Step) -> Result<(), DeviceError> {
        let (mut picked, ended) = (self.device.wait()?.into_iter(), Instant::now());
        self.in_flight.iter_mut().for_each(|next| next.started = ended);

        let mut stats = StepStats { latency: ended - started, ..StepStats::default() };
        for &Part { sequence: id, ref chunk, ref picks, is_prefill } in &parts {
            let picked = picked.by_ref().take(picks.len()).collect();
            let Some(sequence) = self.scheduler.find(id).filter(|one| !one.owner.is_finished()) else { continue };
            let was_awaited = sequence.stop_awaiting();
            stats.accepted_tokens +=
                sequence.complete(chunk, picked, StepTime { iteration, span: started..ended, is_prefill });
            sequence.export(|block| self.device.export_block(&self.kv, block))?;
            if was_awaited && !sequence.owner.is_finished() {
                self.scheduler.confirm(id);
            }
            if !chunk.draft.is_empty() {
                self.scheduler.settle(chunk);
                stats.drafting += 1;
            }
            stats.decoding += usize::from(!is_prefill);
            stats.prefilling += usize::from(is_prefill);
            stats.prefill_tokens += if is_prefill { chunk.positions.len() } else { 0 };
        }
        let budget = self.pacer.budget();
        self.pacer.observe(parts.iter().map(|part| budget.cost(&part.chunk.rows())).sum(), started.elapsed());
        self.mask_patience = Self::MIN_PATIENCE.max(started.elapsed() / 20);
        self.shared.books().count_step(stats);
        Ok(())
    }

    fn speculate(&mut self, chunks: &mut [Chunk], budget: Budget) {
        let Some(ngram) = self.speculation else { return };
        let crowding = chunks.len().div_ceil(self.cheap_rows);
        self.scheduler.speculate(chunks, budget, |sequence, room| sequence.draft(ngram, room, crowding));
    }
}

fn add_rows(sequence: &Sequence<Task>, chunk: &Chunk, batch: &mut Batch) {
    let input = |position: usize| match sequence.awaited {
        Some(pick) if position + 1 == sequence.tokens.len() => Input::Picked(pick),
        _ => Input::Token(sequence.tokens[position]),
    };
    batch.tokens.extend(chunk.positions.clone().map(input).chain(chunk.draft.iter().copied().map(Input::Token)));
    let rows = chunk.rows();
    batch.sequences.push(hilt_kernels::Sequence {
        start: rows.start,
        len: rows.len(),
        blocks: sequence.blocks.clone(),
    });
}
