//! Follows one job, and reports it exactly once, however it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use hilt_executor::{Metrics, Sampling, Timeline};
use hilt_protocol::ApiError;
use prometheus_client::metrics::counter::Counter;

use super::report::{Outcome, Report};
use super::usage::Usage;
use super::{Caller, HandoffInfo, Progress, PromptMeter, RequestPerfMetrics, Sinks, Telemetry};

/// Records one job's telemetry. Dropping it before the job has ended reports a cancellation.
pub(crate) struct Recorder {
    telemetry: Arc<Telemetry>,
    caller: Caller,
    settings: JobSettings,
    choices: Vec<ChoiceProgress>,
    unfinished: usize,
    first_token: Option<Instant>,
    /// Set from when the executor has the job until the job has been reported.
    perf: Option<RequestPerfMetrics>,
    usage: Usage,
    /// Counts the tokens that are generated for the caller's tenant.
    tenant_tokens: Counter,
    prompt_meter: PromptMeter,
    handoff: Option<HandoffInfo>,
    report: Option<Arc<Report>>,
}

/// What a job asked for, as far as its report shows it.
pub(crate) struct JobSettings {
    pub(crate) sampling: Sampling,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) prompts: usize,
    pub(crate) choices_per_prompt: usize,
}

#[derive(Clone, Default)]
struct ChoiceProgress {
    usage: Usage,
    timeline: Option<Timeline>,
    finish_reason: Option<&'static str>,
}

impl Recorder {
    /// Creates a recorder, which reports nothing unless it is started.
    pub(crate) fn new(telemetry: Arc<Telemetry>, caller: Caller, settings: JobSettings) -> Self {
        let choices = settings.prompts * settings.choices_per_prompt;
        Self {
            telemetry,
            caller,
            settings,
            choices: vec![ChoiceProgress::default(); choices],
            unfinished: choices,
            first_token: None,
            perf: None,
            usage: Usage::default(),
            tenant_tokens: Counter::default(),
            prompt_meter: PromptMeter::default(),
            handoff: None,
            report: None,
        }
    }

    /// Marks the job as accepted by the executor. `handoff` is set in disaggregated serving.
    pub(crate) fn start(&mut self, arrival: Instant, prompt_tokens: usize, handoff: Option<HandoffInfo>) {
        let kv_transfer = handoff.as_ref().and_then(|handoff| handoff.transfer.clone());
        self.perf = Some(RequestPerfMetrics { kv_transfer, ..RequestPerfMetrics::new(arrival) });
        self.usage.prompt_tokens = prompt_tokens;
        self.handoff = handoff;
        let tenant = self.telemetry.tenants.count_start(self.caller.tenant().name());
        self.tenant_tokens = tenant.generation;
        self.prompt_meter.start(vec![self.telemetry.prometheus.prompt_tokens.clone(), tenant.prompt], prompt_tokens);
        self.caller.report_progress(Progress::Submitted);
    }

    /// The meter to which the job's choices report prefill progress.
    pub(crate) fn prompt_meter(&self) -> PromptMeter {
        self.prompt_meter.clone()
    }

    /// Adds a choice's new tokens, and updates its timeline.
    pub(crate) fn record_progress(&mut self, choice: usize, new: Usage, timeline: Option<Timeline>) {
        let Some(perf) = &mut self.perf else { return };
        let choice = &mut self.choices[choice];
        self.usage += new;
        choice.usage += new;
        self.telemetry.prometheus.count_tokens(new);
        if new.completion_tokens > 0 {
            self.first_token.get_or_insert_with(Instant::now);
            self.tenant_tokens.inc_by(new.completion_tokens as u64);
            self.caller.report_progress(Progress::Generating);
            if !self.caller.is_batch_item() {
                self.caller.tenant().charge_tokens(new.completion_tokens);
            }
        }
        if let Some(timeline) = timeline {
            perf.add_times(timeline);
            choice.timeline = Some(timeline);
        }
    }

    /// Ends a choice whose last progress has been recorded. When the last choice ends, the job is reported.
    pub(crate) fn record_finish(&mut self, choice: usize, reason: &'static str, metrics: &Metrics) {
        let choice = &mut self.choices[choice];
        let (Some(perf), Some(timeline)) = (&mut self.perf, choice.timeline) else { return };
        choice.finish_reason = Some(reason);
        perf.add_counts(metrics);
        self.telemetry.prometheus.count_choice(reason, timeline, choice.usage.completion_tokens, &metrics.drafts);
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.end(Outcome::Complete);
        }
    }

    pub(crate) fn record_failure(&mut self, error: &ApiError) {
        self.end(Outcome::Failed(error.clone()));
    }

    /// `None` until the job has ended.
    pub(crate) fn perf_metrics(&self) -> Option<&RequestPerfMetrics> {
        self.report.as_ref().map(|report| &report.perf)
    }

    fn end(&mut self, outcome: Outcome) {
        let Some(perf) = self.perf.take() else { return };
        let Telemetry { model_name, prometheus, tenants, sinks, .. } = &*self.telemetry;
        let Sinks { records, traces, ledger, requests, .. } = &**sinks;
        let unfinished_reason = if outcome == Outcome::Cancelled { "cancelled" } else { "error" };
        let finish_reasons = self.choices.iter().map(|choice| choice.finish_reason.unwrap_or(unfinished_reason));
        let report = Arc::new(Report {
            id: requests.fetch_add(1, Ordering::Relaxed) + 1,
            sampling: self.settings.sampling.clone(),
            max_tokens: self.settings.max_tokens,
            choices_per_prompt: self.settings.choices_per_prompt,
            usage: self.usage,
            finish_reasons: finish_reasons.collect(),
            outcome,
            perf,
            handoff: self.handoff.take(),
            server_arrival: self.caller.arrival(),
            server_first_token: self.first_token,
        });
        for choice in &self.choices {
            if choice.finish_reason.is_none()
                && let Some(timeline) = choice.timeline
            {
                prometheus.count_start(timeline);
            }
        }
        prometheus.count_job(&report, self.unfinished);
        let tenant = self.caller.tenant();
        tenants.count_end(tenant.name(), &report);
        // A request that was cancelled before its first step used no prompt tokens.
        if report.perf.timeline.first_scheduled.is_some() {
            self.prompt_meter.finish();
            ledger.add_request(tenant.name(), model_name, report.usage);
        }
        if let Some(records) = records {
            records.write(&report);
        }
        if let Some(traces) = traces {
            traces.send(&report, model_name, self.caller.trace_parent());
        }
        self.caller.set_report(Arc::clone(&report));
        self.report = Some(report);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled);
    }
}
