//! The loop on the engine's thread: schedule a step, run it, and publish its tokens.
//!
//! `step` submits a step and reads it. `overlap` lets the next step begin before that.

mod overlap;
mod step;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use hilt_kernels::{Device, DeviceError};

use self::step::{SubmittedChunk, SubmittedStep};
use super::config::EngineConfig;
use super::image_encoder::{ImageEncoder, Slice};
use super::offload::Offloader;
use super::request_state::RequestState;
use super::runner::ModelRunner;
use super::scheduler::{Chunk, Scheduler, Sequence};
use super::speculation::{Guessing, Load, Proposer};
use super::stats::SharedStats;
use super::step_budget::StepBudget;
use super::step_cost::StepCost;
use crate::error::panic_message;
use crate::turns::Seat;
use crate::{FinishReason, Request};

/// The minimum time that a step waits for token masks, however short steps are.
const MIN_MASK_WAIT: Duration = Duration::from_micros(500);
/// An engine that has been dropped goes on saving to the disk cache for at most this long.
const LAST_SAVING_TIME: Duration = Duration::from_secs(10);

pub(super) struct Worker<D: Device> {
    runner: ModelRunner<D>,
    scheduler: Scheduler<RequestState>,
    proposer: Option<Box<dyn Proposer>>,
    /// Set if the prefix cache has lower tiers.
    offloader: Option<Offloader>,
    /// Set if the model takes images.
    image_encoder: Option<ImageEncoder<D>>,
    budget: StepBudget,
    inbox: Receiver<(Request, RequestState)>,
    stats: SharedStats,
    cheap_rows: usize,
    overlap: bool,
    /// Whether the latest step was to be waited for, so that the next could have drafts.
    waits_for_drafts: bool,
    /// Step times measured from submission, for decisions about drafts. With overlap the budget's own timings can be
    /// too short, and one such timing would turn off drafting for good.
    cost_for_drafts: StepCost,
    /// How long a step waits for token masks: a twentieth of the last step, which bounds what a slow grammar can cost
    /// other requests. A sequence whose mask comes later is left out of steps until it does.
    mask_wait: Duration,
    in_flight: Option<SubmittedStep>,
    seat: Seat,
}

impl<D: Device> Worker<D> {
    pub(super) fn new(
        runner: ModelRunner<D>,
        scheduler: Scheduler<RequestState>,
        proposer: Option<Box<dyn Proposer>>,
        budget: StepBudget,
        config: &EngineConfig,
        inbox: Receiver<(Request, RequestState)>,
        stats: SharedStats,
    ) -> Self {
        stats.lock().record_load(&scheduler);
        Self {
            runner,
            scheduler,
            overlap: config.overlap,
            waits_for_drafts: false,
            cost_for_drafts: StepCost::default(),
            proposer,
            offloader: None,
            image_encoder: None,
            budget,
            inbox,
            stats,
            cheap_rows: config.cheap_rows,
            mask_wait: MIN_MASK_WAIT,
            in_flight: None,
            seat: Seat::new(config.turns.clone()),
        }
    }

    pub(super) fn with_offloader(self, offloader: Option<Offloader>) -> Self {
        Self { offloader, ..self }
    }

    pub(super) fn with_image_encoder(self, image_encoder: Option<ImageEncoder<D>>) -> Self {
        Self { image_encoder, ..self }
    }

    /// Serves until the engine is dropped or fails. A failure ends every request with its cause.
    pub(super) fn run(mut self) {
        let failure = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => return self.offloader.map_or((), Offloader::finish),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("the engine panicked: {}", panic_message(&*panic)),
        };
        tracing::error!("{failure}");
        // Once the failure is in the status, no more requests are sent, so emptying the inbox misses none.
        self.stats.lock().status.failure = Some(failure.clone());
        for (request, state) in self.inbox.try_iter() {
            self.scheduler.add(&request, state);
        }
        self.finish(|_| true, &FinishReason::Error(failure));
    }

    fn serve(&mut self) -> Result<(), DeviceError> {
        let mut arrivals = 0;
        while self.receive() {
            // A new request may have been cancelled already. The older ones were checked at the end of the last step.
            if self.scheduler.arrivals() > arrivals {
                arrivals = self.scheduler.arrivals();
                self.finish(Sequence::has_ended, &FinishReason::Stopped);
            }
            if self.is_idle() {
                self.seat.leave();
                self.save_while_idle()?;
                continue;
            }
            let weights = self.scheduler.running().iter().map(|sequence| sequence.state.turn_weight);
            self.seat.take_turn(weights.reduce(f32::max).unwrap_or(1.0));
            let started = Instant::now();
            self.step()?;
            self.finish(Sequence::has_ended, &FinishReason::Stopped);
            self.encode_images()?;
            let elapsed = started.elapsed();
            self.scheduler.age(elapsed);
            if let Some(offloader) = &mut self.offloader {
                offloader.save(self.scheduler.cache(), &mut self.runner, Some(elapsed))?;
            }
        }
        self.seat.leave();
        let deadline = Instant::now() + LAST_SAVING_TIME;
        while self.has_unsaved_entries() && Instant::now() < deadline {
            self.save_while_idle()?;
        }
        Ok(())
    }

    /// Runs the vision encoder for one time slice. The slice is as long as a step may be, or half as long while a
    /// stream is waiting, since the stream's own step may include prefill too. If steps have no time limit, the slice
    /// gets as much arithmetic as a full step.
    fn encode_images(&mut self) -> Result<(), DeviceError> {
        let is_streaming = self.image_encoder.is_some() && self.is_streaming();
        let Some(encoder) = &mut self.image_encoder else { return Ok(()) };
        let time = self.budget.time(is_streaming).map(|time| if is_streaming { time / 2 } else { time });
        let work = self.runner.weight_totals.count() * self.scheduler.max_num_tokens() as f64;
        let finished = encoder.run(&mut self.scheduler, Slice { time, work })?;
        self.stats.lock().status.encoded_images += finished;
        Ok(())
    }

    fn has_unsaved_entries(&mut self) -> bool {
        self.offloader.is_some() && self.scheduler.cache().lower_tiers().unsaved() > 0
    }

    /// Spends a moment on the disk cache, if there is one.
    fn save_while_idle(&mut self) -> Result<(), DeviceError> {
        let Some(offloader) = &mut self.offloader else { return Ok(()) };
        offloader.load(self.scheduler.cache(), &mut self.runner)?;
        let has_more = offloader.save(self.scheduler.cache(), &mut self.runner, None)?;
        self.stats.lock().record_load(&self.scheduler);
        if !has_more {
            std::thread::sleep(MIN_MASK_WAIT);
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.in_flight.is_none()
    }

    /// Takes in new requests, and sleeps while there is no work. False once the engine has been dropped.
    fn receive(&mut self) -> bool {
        loop {
            let received = if self.is_idle() && !self.has_unsaved_entries() {
                self.seat.leave();
                self.stats.lock().record_load(&self.scheduler);
                self.inbox.recv().map_err(|_| TryRecvError::Disconnected)
            } else {
                self.inbox.try_recv()
            };
            match received {
                Ok((request, state)) => self.scheduler.add(&request, state),
                Err(TryRecvError::Empty) => return true,
                Err(TryRecvError::Disconnected) => return false,
            }
        }
    }

    /// Ends the sequences for which `which` returns true. The status is updated before their callers are notified.
    fn finish(&mut self, which: impl Fn(&Sequence<RequestState>) -> bool, reason: &FinishReason) {
        let ended = self.scheduler.remove(which);
        self.stats.lock().record_load(&self.scheduler);
        for sequence in ended {
            if let Some(proposer) = &mut self.proposer {
                proposer.forget(sequence.arrival());
            }
            sequence.finish(reason.clone());
        }
    }

    /// Submits a step, and reads every step that the next one cannot be planned without.
    fn step(&mut self) -> Result<(), DeviceError> {
        let (chunks, is_waiting) = self.schedule()?;
        if chunks.is_empty() && self.in_flight.is_none() {
            std::thread::sleep(MIN_MASK_WAIT);
            // The watchdog detects hangs from this count. Waiting for a mask, a lower tier or an image counts as
            // progress, but any other empty plan would be a hang.
            self.stats.lock().status.steps += u64::from(is_waiting);
            return Ok(());
        }

        let submitted = if chunks.is_empty() { None } else { Some(self.submit(chunks)) };
        if let Some(earlier) = std::mem::replace(&mut self.in_flight, submitted) {
            self.complete(&earlier)?;
        }
        self.read_pending_guesses()?;
        self.submit_deferred_picks();
        if let Some(step) = self.in_flight.take() {
            if self.should_overlap(&step) {
                self.show_proposer_in_flight(&step);
                self.run_ahead(&step);
                self.in_flight = Some(step);
            } else if self.proposer.as_ref().is_some_and(|proposer| proposer.guessing() == Guessing::Pipelined) {
                // The proposer's steps keep the device busy while this one is read and the next is planned.
                self.show_proposer_in_flight(&step);
                self.complete(&step)?;
            } else {
                let taken = self.complete(&step)?;
                self.show_proposer(&taken);
            }
        }
        // An export comes last, since a draft head must have written its layer of the blocks.
        for sequence in self.scheduler.running() {
            sequence.export_kv(|kv, count| self.runner.export(kv, count))?;
        }
        Ok(())
    }

    /// Plans a step, and says whether any sequence was left out of it for want of a token mask, of blocks from a lower tier, or of an
    /// image's embeddings.
    fn schedule(&mut self) -> Result<(Vec<Chunk>, bool), DeviceError> {
        if let Some(offloader) = &mut self.offloader {
            offloader.load(self.scheduler.cache(), &mut self.runner)?;
        }
        let is_streaming = self.is_streaming();
        let budget = self.budget.current(is_streaming);
        let deadline = Instant::now() + self.mask_wait;
        let mut is_waiting_for_mask = false;
        let mut chunks = self.scheduler.schedule(budget, |state| {
            let has_mask = state.wait_for_mask(deadline);
            is_waiting_for_mask |= !has_mask;
            has_mask && state.find_adapter(|adapter| self.runner.slot_of(adapter))
        });
        if let Some(lookahead @ 1..) = self.proposer.as_ref().map(|proposer| proposer.lookahead()) {
            self.scheduler.reserve_lookahead(&chunks, self.budget.current(false), lookahead);
        }
        self.save_evicted()?;
        self.runner.import(&self.scheduler.take_imports())?;
        self.add_drafts(&mut chunks)?;
        self.save_evicted()?;
        self.stats.lock().record_load(&self.scheduler);
        let is_loading = self.offloader.is_some() && self.scheduler.cache().lower_tiers().is_loading();
        let is_encoding = self.image_encoder.is_some() && self.scheduler.lacks_image(|_| true);
        Ok((chunks, is_waiting_for_mask || is_loading || is_encoding))
    }

    fn save_evicted(&mut self) -> Result<(), DeviceError> {
        let Some(offloader) = &mut self.offloader else { return Ok(()) };
        offloader.save_evicted(self.scheduler.cache(), &mut self.runner)
    }

    /// The load of a step with these chunks, which sets the cost of a wrong guess.
    fn load<'a>(&self, chunks: impl ExactSizeIterator<Item = &'a Chunk>) -> Load {
        let row_cost = chunks.len().div_ceil(self.cheap_rows);
        Load { rows: chunks.map(|chunk| chunk.positions.len()).sum(), row_cost, cost: self.cost_for_drafts }
    }

    fn add_drafts(&mut self, chunks: &mut [Chunk]) -> Result<(), DeviceError> {
        let load = self.load(chunks.iter());
        let Some(proposer) = &mut self.proposer else { return Ok(()) };
        // Drafts benefit the streams themselves, so the shorter streaming budget applies to them only if the step also
        // has prefill.
        let has_prefill = load.rows > chunks.len();
        self.scheduler.add_drafts(chunks, self.budget.current(has_prefill), |candidates| {
            let inputs: Vec<_> = candidates.iter().map(|&(sequence, room)| sequence.draft_input(room)).collect();
            proposer.propose(&inputs, load, &mut self.runner)
        })
    }

    /// Tells the proposer which tokens of these chunks were accepted. The host waited for their step, so the sequences'
    /// indices are still valid.
    fn show_proposer(&mut self, chunks: &[&SubmittedChunk]) {
        let Some(proposer) = &mut self.proposer else { return };
        let mut computed = Vec::with_capacity(chunks.len());
        for SubmittedChunk { chunk, first_row, .. } in chunks {
            computed.push(self.scheduler.sequence(chunk).computed(chunk, *first_row));
        }
        proposer.observe(&computed, &mut self.runner);
    }
}
