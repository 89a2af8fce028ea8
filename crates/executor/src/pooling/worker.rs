//! The loop on a pooling engine's thread: form a step, run it, and answer the requests that it completes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use hilt_kernels::{Device, DeviceError};
use tokio::sync::oneshot;

use super::queue::{Part, Pending, Queue, StepSize};
use super::runner::PoolingRunner;
use crate::engine::SharedStats;
use crate::error::panic_message;
use crate::turns::Seat;
use crate::{EngineConfig, Pooled, QueuePolicy, StepStats};

/// A step takes this share of the time that a stream may wait for its next token, so that a query does not wait long for it.
const STEP_TIME_SHARE: f64 = 0.25;
/// However slow the device, a step may have this many tokens. With fewer, reading the weights would be much of its time.
const LEAST_STEP_TOKENS: usize = 256;
/// In a step that takes longer than this, each further layer counts as progress for the watchdog.
const LONG_STEP: Duration = Duration::from_secs(1);

pub(super) type Job = Pending<oneshot::Sender<Pooled>>;

pub(super) struct Worker<D: Device> {
    runner: PoolingRunner<D>,
    queue: Queue<oneshot::Sender<Pooled>>,
    inbox: Receiver<Job>,
    /// The total number of inputs taken from the inbox.
    received: u64,
    stats: SharedStats,
    seat: Seat,
    largest_step: StepSize,
    step_time: Option<Duration>,
    /// The throughput measured in the latest full step.
    tokens_per_second: f64,
    max_queue_delay: Duration,
}

impl<D: Device> Worker<D> {
    pub(super) fn new(
        runner: PoolingRunner<D>,
        largest_step: StepSize,
        config: &EngineConfig,
        inbox: Receiver<Job>,
        stats: SharedStats,
    ) -> Self {
        let max_wait = if let QueuePolicy::Priority { max_wait, .. } = config.queue_policy { max_wait } else { None };
        Self {
            runner,
            queue: Queue::new(max_wait),
            inbox,
            received: 0,
            stats,
            seat: Seat::new(config.turns.clone()),
            largest_step,
            step_time: config.streaming_step_time.map(|time| time.mul_f64(STEP_TIME_SHARE)),
            tokens_per_second: 0.0,
            max_queue_delay: config.max_queue_delay,
        }
    }

    /// Serves until the engine is dropped or fails. After a failure its requests are dropped, and their callers find the cause in the
    /// status.
    pub(super) fn run(mut self) {
        let failure = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("the engine panicked: {}", panic_message(&*panic)),
        };
        tracing::error!("{failure}");
        let mut stats = self.stats.lock();
        stats.status.failure = Some(failure);
        let sent = stats.requests_sent;
        stats.set_load(0, 0, sent);
    }

    fn serve(&mut self) -> Result<(), DeviceError> {
        loop {
            if self.queue.requests.is_empty() {
                self.seat.leave();
                let Ok(job) = self.inbox.recv() else { return Ok(()) };
                self.add(job);
                self.wait_for_company();
            }
            self.seat.take_turn(highest_weight(&self.queue.requests));
            while let Ok(job) = self.inbox.try_recv() {
                self.add(job);
            }
            self.queue.remove(|job| job.answer_to.is_closed());
            let parts = self.queue.plan(self.step_size());
            if parts.is_empty() {
                self.record_load(0);
            } else {
                self.step(&parts)?;
            }
        }
    }

    fn add(&mut self, job: Job) {
        self.received += job.request.inputs.len() as u64;
        self.queue.add(job);
    }

    /// Waits up to `max_queue_delay` for more requests, until there are enough to fill a step.
    fn wait_for_company(&mut self) {
        let started = Instant::now();
        let room = self.step_size();
        while self.queue.size().inputs < room.inputs && self.queue.size().tokens < room.tokens {
            match self.inbox.recv_timeout(self.max_queue_delay.saturating_sub(started.elapsed())) {
                Ok(job) => self.add(job),
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn step_size(&self) -> StepSize {
        let in_time = self.step_time.map_or(usize::MAX, |time| (self.tokens_per_second * time.as_secs_f64()) as usize);
        StepSize { tokens: in_time.max(LEAST_STEP_TOKENS).min(self.largest_step.tokens), ..self.largest_step }
    }

    fn record_load(&self, running: usize) {
        self.stats.lock().set_load(running, self.queue.size().inputs - running, self.received);
    }

    fn step(&mut self, parts: &[Part]) -> Result<(), DeviceError> {
        let started = Instant::now();
        let requests = &self.queue.requests;
        let inputs: Vec<_> =
            parts.iter().flat_map(|part| &requests[part.request].request.inputs[part.inputs.clone()]).collect();
        let tokens: usize = inputs.iter().map(|input| input.tokens.len()).sum();
        self.record_load(inputs.len());

        // Yield the device to other engines between layers, so that even one long input delays none of them. A request
        // that arrives meanwhile has to wait for this step, so the step inherits its priority.
        let mut arrivals = Vec::new();
        let mut weight = highest_weight(requests);
        let mut waited = Duration::ZERO;
        let mut between_layers = || {
            arrivals.extend(self.inbox.try_iter());
            weight = weight.max(highest_weight(&arrivals));
            let paused = Instant::now();
            self.seat.take_turn(weight);
            waited += paused.elapsed();
            if started.elapsed() > LONG_STEP {
                self.stats.lock().status.steps += 1;
            }
        };
        let mut vectors = self.runner.run(&inputs, &mut between_layers)?.into_iter();

        let ended = Instant::now();
        let stats = StepStats {
            latency: ended - started,
            prefilling: inputs.len(),
            prefill_tokens: tokens,
            ..StepStats::default()
        };
        // A small step is bound by memory, and understates what a full one can do.
        if 2 * tokens > self.step_size().tokens {
            self.tokens_per_second = tokens as f64 / (stats.latency - waited).as_secs_f64();
        }
        for part in parts {
            let job = &mut self.queue.requests[part.request];
            job.add_vectors(vectors.by_ref().take(part.inputs.len()));
            job.timeline.first_scheduled.get_or_insert(started);
            job.timeline.first_token.get_or_insert(ended);
            job.timeline.last_token = Some(ended);
        }
        arrivals.into_iter().for_each(|job| self.add(job));

        // Update the status before the callers are notified.
        let completed = self.queue.remove(|job| job.inputs_left().is_empty());
        self.stats.lock().record_step(stats);
        self.record_load(0);
        for job in completed {
            // The caller may have left.
            let _ = job.answer_to.send(Pooled::new(job.vectors, job.timeline));
        }
        Ok(())
    }
}

fn highest_weight(jobs: &[Job]) -> f32 {
    jobs.iter().map(Job::turn_weight).fold(f32::MIN_POSITIVE, f32::max)
}
