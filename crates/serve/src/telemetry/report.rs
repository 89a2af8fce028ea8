//! What is known of a job once it has ended.

use std::time::{Duration, Instant};

use hilt_executor::{KvCounts, Metrics, Sampling, StepTime, Timeline};
use hilt_protocol::ApiError;

use super::usage::Usage;
use super::{HandoffInfo, KvTransfer};

pub(super) struct Report {
    /// Counts from 1 in each process.
    pub(super) id: u64,
    pub(super) sampling: Sampling,
    pub(super) max_tokens: Option<usize>,
    pub(super) choices_per_prompt: usize,
    pub(super) usage: Usage,
    /// One for each choice.
    pub(super) finish_reasons: Vec<&'static str>,
    pub(super) outcome: Outcome,
    pub(super) perf: RequestPerfMetrics,
    /// Set in disaggregated serving, where another worker ran the job's prefill or decode.
    pub(super) handoff: Option<HandoffInfo>,
    /// When the HTTP request arrived.
    pub(super) server_arrival: Instant,
    /// When the first token reached the route.
    pub(super) server_first_token: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    Complete,
    /// The client disconnected before the job ended.
    Cancelled,
    Failed(ApiError),
}

/// A job's measurements, over all its choices: the earliest start, the latest end, and the sums of the counts.
///
/// The blocks and the steps are there only if the job was measured in full.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RequestPerfMetrics {
    /// When things happened in the executor.
    pub timeline: Timeline,
    /// The job's use of the KV pool.
    pub kv: KvCounts,
    /// Tokens drafted.
    pub draft_tokens: usize,
    /// How many of the drafted tokens were accepted.
    pub accepted_draft_tokens: usize,
    /// The steps that any choice took part in, in order.
    pub steps: Vec<StepTime>,
    /// The KV that it fetched from another worker, before it reached the executor.
    pub kv_transfer: Option<KvTransfer>,
}

impl RequestPerfMetrics {
    pub(super) fn new(arrival: Instant) -> Self {
        let timeline = Timeline::new(arrival);
        Self {
            timeline,
            kv: KvCounts::default(),
            draft_tokens: 0,
            accepted_draft_tokens: 0,
            steps: Vec::new(),
            kv_transfer: None,
        }
    }

    /// The fraction of drafted tokens that were accepted, or 0 if there were none.
    pub fn acceptance_rate(&self) -> f64 {
        self.accepted_draft_tokens as f64 / self.draft_tokens.max(1) as f64
    }

    pub(super) fn add_times(&mut self, choice: Timeline) {
        let earliest = |a: Option<Instant>, b: Option<Instant>| a.into_iter().chain(b).min();
        let all = &mut self.timeline;
        all.first_scheduled = earliest(all.first_scheduled, choice.first_scheduled);
        all.first_token = earliest(all.first_token, choice.first_token);
        all.last_token = all.last_token.max(choice.last_token);
    }

    pub(super) fn add_counts(&mut self, choice: &Metrics) {
        let (drafted, accepted) = choice.drafts.totals();
        self.draft_tokens += drafted;
        self.accepted_draft_tokens += accepted;
        if let Some(perf) = &choice.perf {
            self.kv += perf.kv;
            self.steps.extend(perf.steps.iter().cloned());
            self.steps.sort_by_key(|step| step.iteration);
            self.steps.dedup_by_key(|step| step.iteration);
        }
    }

    /// The time in the queue, to the first token, and to the last.
    pub(super) fn latencies(&self) -> [Option<Duration>; 3] {
        let Timeline { arrival, first_scheduled, first_token, last_token, .. } = self.timeline;
        [first_scheduled, first_token, last_token].map(|time| Some(time? - arrival))
    }
}
