//! What the pipeline gives a route: a stream of deltas, which folds into whole choices.

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};
use hilt_protocol::ApiError;

use super::admission::QueuePermit;
use super::delta::{Delta, Finish};
use super::memory::ReplyMemory;
use super::transfer_role::TransferRole;
use super::watchdog::Watchdog;
use crate::telemetry::usage::Usage;
use crate::telemetry::{Recorder, RequestPerfMetrics, TrackedLoraRequest};

/// The reply to a job. Dropping it aborts every choice.
pub struct Reply {
    pub(super) streams: SelectAll<BoxStream<'static, Result<Delta, ApiError>>>,
    pub(super) choices: usize,
    pub(super) usage: Usage,
    /// Records the job's metrics. `None` for a health probe.
    pub(super) recorder: Option<Recorder>,
    pub(super) watchdog: Watchdog,
    /// Set in disaggregated serving, where another worker runs the job's prefill or decode.
    pub(super) transfer_role: Option<TransferRole>,
    /// The job's place in the queue. Only interactive jobs have one.
    pub(super) queue_permit: Option<QueuePermit>,
    /// Set if the job runs with a LoRA adapter.
    pub(super) adapter_metric: Option<TrackedLoraRequest>,
    /// Set if the route keeps the whole reply in memory.
    pub(super) memory: Option<ReplyMemory>,
}

impl Reply {
    /// How many choices there are, over all prompts.
    pub fn choices(&self) -> usize {
        self.choices
    }

    /// The usage of the deltas given out so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The job's measurements, once its last delta has been given out.
    pub fn perf_metrics(&self) -> Option<&RequestPerfMetrics> {
        self.recorder.as_ref()?.perf_metrics()
    }

    /// Says that the reader keeps every delta, so that from now on they count against `max_buffered_mib`.
    pub(crate) fn keep_in_memory(&mut self) {
        self.memory = self.queue_permit.as_ref().map(QueuePermit::reply_memory);
    }

    /// The next delta of any choice. An error ends the reply, and aborts the other choices.
    pub async fn next(&mut self) -> Option<Result<Delta, ApiError>> {
        loop {
            match self.next_counted().await? {
                Ok(delta) if delta.parts.is_empty() && delta.tokens.is_empty() && delta.finish.is_none() => {}
                delta => return Some(delta),
            }
        }
    }

    /// Like [`next`](Self::next), but it also gives the deltas that have only usage or timings in them.
    async fn next_counted(&mut self) -> Option<Result<Delta, ApiError>> {
        let mut delta = tokio::select! {
            biased;
            delta = self.streams.next() => delta?,
            error = self.watchdog.ended() => Err(error),
        };
        if let Some(memory) = &mut self.memory
            && let Ok(new) = &delta
            && let Err(error) = memory.add(new)
        {
            delta = Err(error);
        }
        match &mut delta {
            Ok(delta) => self.observe(delta),
            Err(error) => {
                self.streams.clear();
                if let Some(recorder) = &mut self.recorder {
                    recorder.record_failure(error);
                }
            }
        }
        Some(delta)
    }

    fn observe(&mut self, delta: &mut Delta) {
        self.usage += delta.usage;
        if let Some(request) = &mut self.adapter_metric {
            request.mark_running();
        }
        if let Some(role) = &mut self.transfer_role {
            role.observe(delta);
        }
        let Some(recorder) = &mut self.recorder else { return };
        recorder.record_progress(delta.choice, delta.usage, delta.timeline);
        if let Some(finish) = &delta.finish
            && let Some(metrics) = &delta.metrics
        {
            let reason = if *finish == Finish::Length { "length" } else { "stop" };
            recorder.record_finish(delta.choice, reason, metrics);
        }
    }

    /// Waits for the end, and folds each choice's deltas into one.
    pub async fn collect(mut self) -> Result<(Vec<Delta>, Usage), ApiError> {
        self.keep_in_memory();
        let mut choices: Vec<Delta> = (0..self.choices).map(|choice| Delta { choice, ..Delta::default() }).collect();
        while let Some(delta) = self.next().await.transpose()? {
            let whole = &mut choices[delta.choice];
            for part in delta.parts {
                part.append_to(&mut whole.parts);
            }
            whole.tokens.extend(delta.tokens);
            whole.finish = delta.finish;
            whole.metrics = delta.metrics;
        }
        Ok((choices, self.usage))
    }
}
