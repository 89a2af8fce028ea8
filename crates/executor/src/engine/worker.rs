//! The engine's thread: schedule, forward, sample, publish.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hilt_kernels::{Batch, Device, DeviceError, Input};

use super::Shared;
use super::pacer::Pacer;
use super::scheduler::{Scheduler, Sequence};
use super::task::Task;
use crate::model::{Decoder, Workspace};
use crate::{FinishReason, Request};

pub(super) struct Worker<D: Device> {
    pub(super) device: D,
    pub(super) decoder: Decoder<D>,
    pub(super) workspace: Workspace<D>,
    pub(super) kv: D::KvCache,
    pub(super) scheduler: Scheduler<Task>,
    pub(super) pacer: Pacer,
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
        let chunks = self.scheduler.schedule(budget, |task| task.is_ready(deadline));
        self.shared.report(&self.scheduler);
        if chunks.is_empty() {
            // Everything waits for a mask.
            std::thread::sleep(Self::MIN_PATIENCE);
            return Ok(());
        }
        let (started, running) = (Instant::now(), self.scheduler.running());

        let mut batch = Batch::default();
        let mut pick_counts = Vec::with_capacity(chunks.len());
        for chunk in &chunks {
            let (sequence, positions) = (&mut running[chunk.sequence], &chunk.positions);
            let picks_before = batch.picks.len();
            sequence.prepare(positions, batch.tokens.len(), &mut batch.picks);
            pick_counts.push(batch.picks.len() - picks_before);
            batch.tokens.extend(sequence.tokens[positions.clone()].iter().map(|&token| Input::Token(token)));
            let blocks = sequence.blocks.clone();
            batch.sequences.push(hilt_kernels::Sequence { start: positions.start, len: positions.len(), blocks });
        }

        self.decoder.forward(&mut self.device, batch, &mut self.kv, &mut self.workspace);
        let mut picked = self.device.wait()?.into_iter();

        for (chunk, count) in chunks.iter().zip(pick_counts) {
            running[chunk.sequence].complete(&chunk.positions, picked.by_ref().take(count).collect());
        }
        self.pacer.observe(chunks.iter().map(|chunk| budget.cost(&chunk.positions)).sum(), started.elapsed());
        self.mask_patience = Self::MIN_PATIENCE.max(started.elapsed() / 20);
        self.shared.books().status.steps += 1;
        Ok(())
    }
}
