//! The engine's thread: schedule, forward, sample, publish.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hilt_kernels::{Batch, Device, DeviceError, Input};

use super::books::Shared;
use super::drafter::NGram;
use super::pacer::Pacer;
use super::scheduler::{Budget, Chunk, Scheduler, Sequence};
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
    pub(super) inbox: Receiver<(Request, Task)>,
    pub(super) shared: Arc<Shared>,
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
        while self.receive() {
            self.retire(Sequence::has_ended, &FinishReason::Stopped);
            if !self.scheduler.is_idle() {
                let started = Instant::now();
                self.step()?;
                self.scheduler.age(started.elapsed());
                self.retire(Sequence::has_ended, &FinishReason::Stopped);
            }
        }
        Ok(())
    }

    /// Takes in new requests, asleep while there is no work. False once the engine has been dropped.
    fn receive(&mut self) -> bool {
        loop {
            let received = match self.scheduler.is_idle() {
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
        let (deadline, budget) = (Instant::now() + self.mask_patience, self.pacer.budget());
        let mut chunks = self.scheduler.schedule(budget, |task| task.is_ready(deadline));
        self.speculate(&mut chunks, budget);
        let iteration = self.shared.report(&self.scheduler) + 1;
        if chunks.is_empty() {
            // Everything waits for a mask, which is no sign of a hang.
            std::thread::sleep(Self::MIN_PATIENCE);
            self.shared.books().status.steps = iteration;
            return Ok(());
        }

        let started = Instant::now();
        let (batch, pick_counts) = self.batch(&chunks);
        self.decoder.forward(&mut self.device, batch, &mut self.kv, &mut self.workspace);
        let (mut picked, ended) = (self.device.wait()?.into_iter(), Instant::now());

        let mut stats = StepStats { latency: ended - started, ..StepStats::default() };
        for (chunk, count) in chunks.iter().zip(pick_counts) {
            let sequence = &mut self.scheduler.running()[chunk.sequence];
            let is_prefill = !sequence.is_decoding(chunk);
            let step = StepTime { iteration, span: started..ended, is_prefill };
            stats.accepted_tokens += sequence.complete(chunk, picked.by_ref().take(count).collect(), step);
            stats.drafting += usize::from(!chunk.draft.is_empty());
            stats.prefilling += usize::from(is_prefill);
            stats.prefill_tokens += if is_prefill { chunk.positions.len() } else { 0 };
        }
        stats.decoding = chunks.len() - stats.prefilling;
        self.scheduler.settle(&chunks);
        self.pacer.observe(chunks.iter().map(|chunk| budget.cost(&chunk.rows())).sum(), started.elapsed());
        self.mask_patience = Self::MIN_PATIENCE.max(started.elapsed() / 20);
        self.shared.books().count_step(stats);
        Ok(())
    }

    fn speculate(&mut self, chunks: &mut [Chunk], budget: Budget) {
        let Some(ngram) = self.speculation else { return };
        let crowding = chunks.len().div_ceil(self.cheap_rows);
        self.scheduler.speculate(chunks, budget, |sequence, room| sequence.draft(ngram, room, crowding));
    }

    /// The step's input, and how many picks each chunk has in it.
    fn batch(&mut self, chunks: &[Chunk]) -> (Batch, Vec<usize>) {
        let (mut batch, mut pick_counts) = (Batch::default(), Vec::with_capacity(chunks.len()));
        for chunk in chunks {
            let (sequence, rows) = (&mut self.scheduler.running()[chunk.sequence], chunk.rows());
            let picks_before = batch.picks.len();
            sequence.prepare(chunk, batch.tokens.len(), &mut batch.picks);
            pick_counts.push(batch.picks.len() - picks_before);
            let tokens = sequence.tokens[chunk.positions.clone()].iter().chain(&chunk.draft);
            batch.tokens.extend(tokens.map(|&token| Input::Token(token)));
            let blocks = sequence.blocks.clone();
            batch.sequences.push(hilt_kernels::Sequence { start: rows.start, len: rows.len(), blocks });
        }
        (batch, pick_counts)
    }
}
