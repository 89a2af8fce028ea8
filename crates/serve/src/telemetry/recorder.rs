//! Follows one job, and reports it exactly once, however it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use hilt_executor::{Sampling, Timeline};
use hilt_protocol::ApiError;

use super::report::{Outcome, Report};
use super::{Caller, Link, RequestPerfMetrics, Telemetry};
use crate::pipeline::{Delta, Finish, Job, Usage};

/// Dropping it before the job has ended reports a cancellation.
pub(crate) struct Recorder {
    telemetry: Arc<Telemetry>,
    caller: Caller,
    sampling: Sampling,
    max_tokens: Option<usize>,
    choices_per_prompt: usize,
    choices: Vec<Progress>,
    unfinished: usize,
    first_token: Option<Instant>,
    /// From when the executor has the job until it has been reported.
    perf: Option<RequestPerfMetrics>,
    usage: Usage,
    link: Option<Link>,
    report: Option<Arc<Report>>,
}

#[derive(Clone, Default)]
struct Progress {
    usage: Usage,
    timeline: Option<Timeline>,
    finish: Option<&'static str>,
}

impl Recorder {
    /// It reports nothing unless it is started.
    pub(crate) fn new(telemetry: Arc<Telemetry>, job: &Job, choices: usize) -> Self {
        Self {
            telemetry,
            caller: job.caller.clone(),
            sampling: job.sampling.clone(),
            max_tokens: job.max_tokens,
            choices_per_prompt: job.choices,
            choices: vec![Progress::default(); choices],
            unfinished: choices,
            first_token: None,
            perf: None,
            usage: Usage::default(),
            link: None,
            report: None,
        }
    }

    pub(crate) fn link(&mut self, link: Link) {
        self.link = Some(link);
    }

    pub(crate) fn start(&mut self, arrival: Instant, prompt_tokens: usize) {
        let kv_transfer = self.link.as_ref().and_then(|link| link.transfer.clone());
        self.perf = Some(RequestPerfMetrics { kv_transfer, ..RequestPerfMetrics::new(arrival) });
        self.usage.prompt_tokens = prompt_tokens;
    }

    pub(crate) fn observe(&mut self, delta: &Result<Delta, ApiError>) {
        let Some(perf) = &mut self.perf else { return };
        let delta = match delta {
            Ok(delta) => delta,
            Err(error) => return self.end(Outcome::Failed(error.clone())),
        };
        let (prometheus, choice) = (&self.telemetry.prometheus, &mut self.choices[delta.choice]);
        self.usage += delta.usage;
        choice.usage += delta.usage;
        prometheus.count_tokens(delta.usage);
        if delta.usage.completion_tokens > 0 {
            self.first_token.get_or_insert_with(Instant::now);
        }
        let Some(timeline) = delta.timeline else { return };
        perf.add_times(timeline);
        choice.timeline = Some(timeline);
        if let Some((finish, metrics)) = delta.finish.as_ref().zip(delta.metrics.as_ref()) {
            let reason = if *finish == Finish::Length { "length" } else { "stop" };
            choice.finish = Some(reason);
            perf.add_counts(metrics);
            prometheus.count_choice(reason, timeline, choice.usage.completion_tokens, &metrics.drafts);
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.end(Outcome::Complete);
            }
        }
    }

    /// Once the job has ended.
    pub(crate) fn perf_metrics(&self) -> Option<&RequestPerfMetrics> {
        self.report.as_ref().map(|report| &report.perf)
    }

    fn end(&mut self, outcome: Outcome) {
        let Some(perf) = self.perf.take() else { return };
        let Telemetry { prometheus, records, traces, requests, .. } = &*self.telemetry;
        let otherwise = if outcome == Outcome::Cancelled { "cancelled" } else { "error" };
        let report = Arc::new(Report {
            id: requests.fetch_add(1, Ordering::Relaxed) + 1,
            sampling: self.sampling.clone(),
            max_tokens: self.max_tokens,
            choices_per_prompt: self.choices_per_prompt,
            usage: self.usage,
            finish_reasons: self.choices.iter().map(|choice| choice.finish.unwrap_or(otherwise)).collect(),
            outcome,
            perf,
            link: self.link.take(),
            server_arrival: self.caller.arrival(),
            server_first_token: self.first_token,
        });
        let cut_short = self.choices.iter().filter(|choice| choice.finish.is_none());
        cut_short.filter_map(|choice| choice.timeline).for_each(|timeline| prometheus.count_start(timeline));
        prometheus.count_job(&report, self.unfinished);
        records.iter().for_each(|records| records.write(&report));
        traces.iter().for_each(|traces| traces.send(&report, self.caller.trace_parent()));
        self.caller.leave(Arc::clone(&report));
        self.report = Some(report);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled);
    }
}
