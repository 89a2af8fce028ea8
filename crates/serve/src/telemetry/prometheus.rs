//! The Prometheus series about requests, under trtllm-serve's names and with its buckets.

use std::sync::Weak;

use hilt_executor::{Drafts, Executor, Timeline};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::engine_metrics;
use super::report::{Outcome, Report};
use super::series::{Counters, add, histogram};
use super::usage::Usage;
use crate::config::{BucketBounds, Settings};

#[rustfmt::skip]
mod buckets {
    pub(super) const REQUEST: &[f64] = &[
        0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
        1920.0, 7680.0,
    ];
    pub(super) const FIRST_TOKEN: &[f64] = &[
        0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
        160.0, 640.0, 2560.0,
    ];
    pub(super) const PER_TOKEN: &[f64] =
        &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
    pub(super) const PREFILL: &[f64] =
        &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0];
    pub(super) const TOKENS: &[f64] = &[0.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0];
}

pub(super) const PREFIX: &str = "trtllm";

pub(super) struct Prometheus {
    pub(super) registry: Registry,
    success: Counters<&'static str>,
    errors: Counters<u16>,
    completed: Counter,
    pub(super) prompt_tokens: Counter,
    cached_tokens: Counter,
    generation_tokens: Counter,
    /// The counters of drafted tokens and of accepted draft tokens.
    drafts: [Counter; 2],
    drafts_by_position: [Counters<usize>; 2],
    cached_per_request: Histogram,
    latencies: Latencies,
}

struct Latencies {
    e2e: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    queue: Histogram,
    prefill: Histogram,
    decode: Histogram,
    inference: Histogram,
}

impl Prometheus {
    pub(super) fn new(settings: &Settings, model_name: &str, executor: Weak<dyn Executor>) -> Self {
        let labels = [("model_name".into(), model_name.to_owned().into()), ("engine_type".into(), "hilt".into())];
        let mut registry = Registry::with_labels(labels.into_iter());
        engine_metrics::register_for_routers(&mut registry, executor.clone());
        let all = registry.sub_registry_with_prefix(PREFIX);
        engine_metrics::register(all, settings, executor);
        let prometheus = Self {
            success: add(all, "request_success", "Choices that ended without an error, cancelled ones included"),
            errors: add(all, "request_error", "Requests that failed, by the status that says why"),
            completed: add(all, "num_requests_completed", "Requests whose every choice ran to its end"),
            prompt_tokens: add(all, "prompt_tokens", "Tokens in the prompts of requests that left the queue"),
            cached_tokens: add(all, "prompt_cached_tokens", "Prompt tokens that came from the KV cache"),
            generation_tokens: add(all, "generation_tokens", "Tokens generated"),
            drafts: [
                add(all, "spec_decode_num_draft_tokens", "Tokens drafted"),
                add(all, "spec_decode_num_accepted_tokens", "Draft tokens that were right"),
            ],
            drafts_by_position: [
                add(all, "spec_decode_drafted_tokens", "Tokens drafted, by position in the draft"),
                add(all, "spec_decode_accepted_tokens", "Draft tokens that were right, by position in the draft"),
            ],
            cached_per_request: histogram(all, "prompt_cached_tokens_per_request", "Cached tokens", buckets::TOKENS),
            latencies: Latencies::new(all, settings),
            registry,
        };
        // Create the series up front: Prometheus shows no increase for the event that first creates a series.
        for reason in ["stop", "length", "cancelled"] {
            prometheus.count_success(reason, 0);
        }
        for status in [400, 429, 500, 503] {
            prometheus.errors.get_or_create(&[("http_code", status)]).inc_by(0);
        }
        prometheus
    }

    pub(super) fn count_error(&self, status: u16) {
        self.errors.get_or_create(&[("http_code", status)]).inc();
    }

    /// Tokens are counted as they are generated, so that long replies do not make the rate jump.
    pub(super) fn count_tokens(&self, new: Usage) {
        self.cached_tokens.inc_by(new.cached_tokens as u64);
        self.generation_tokens.inc_by(new.completion_tokens as u64);
    }

    pub(super) fn count_choice(&self, reason: &'static str, timeline: Timeline, tokens: usize, drafts: &Drafts) {
        self.count_success(reason, 1);
        self.latencies.observe(timeline, tokens);
        for (kind, counts) in [&drafts.drafted, &drafts.accepted].into_iter().enumerate() {
            for (position, &count) in counts.iter().enumerate() {
                self.drafts[kind].inc_by(count as u64);
                self.drafts_by_position[kind].get_or_create(&[("token_position", position)]).inc_by(count as u64);
            }
        }
    }

    /// Records the latencies of a choice that never ended. Without them, the slow starts that clients give up on would
    /// be missing from the histograms.
    pub(super) fn count_start(&self, mut timeline: Timeline) {
        timeline.last_token = None;
        self.latencies.observe(timeline, 0);
    }

    pub(super) fn count_job(&self, report: &Report, unfinished_choices: usize) {
        match &report.outcome {
            Outcome::Complete => _ = self.completed.inc(),
            Outcome::Cancelled => self.count_success("cancelled", unfinished_choices),
            Outcome::Failed(error) => self.count_error(error.kind.status()),
        }
        if report.perf.timeline.first_scheduled.is_some() {
            self.cached_per_request.observe(report.usage.cached_tokens as f64);
        }
    }

    fn count_success(&self, reason: &'static str, choices: usize) {
        self.success.get_or_create(&[("finished_reason", reason)]).inc_by(choices as u64);
    }
}

impl Latencies {
    fn new(registry: &mut Registry, settings: &Settings) -> Self {
        use buckets::{FIRST_TOKEN, PER_TOKEN, PREFILL, REQUEST};
        let mut seconds = |name: &str, help: &str, own: &Option<BucketBounds>, usual: &[f64]| {
            histogram(registry, &format!("{name}_seconds"), help, own.as_ref().map_or(usual, |own| &own.0))
        };
        let own = &settings.telemetry.buckets;
        Self {
            e2e: seconds("e2e_request_latency", "Arrival to last token", &own.e2e_request_latency_buckets, REQUEST),
            first_token: seconds(
                "time_to_first_token",
                "Arrival to first token",
                &own.time_to_first_token_buckets,
                FIRST_TOKEN,
            ),
            per_token: seconds(
                "time_per_output_token",
                "A choice's mean time for each token after its first",
                &own.time_per_output_token_buckets,
                PER_TOKEN,
            ),
            queue: seconds("request_queue_time", "Arrival to first step", &own.request_queue_time_buckets, REQUEST),
            prefill: seconds(
                "request_prefill_time",
                "First step to first token",
                &own.request_prefill_time_buckets,
                PREFILL,
            ),
            decode: seconds("request_decode_time", "First token to last", &own.request_decode_time_buckets, REQUEST),
            inference: seconds(
                "request_inference_time",
                "First step to last token",
                &own.request_inference_time_buckets,
                REQUEST,
            ),
        }
    }

    fn observe(&self, timeline: Timeline, tokens: usize) {
        let Timeline { arrival, first_scheduled, first_token, last_token, .. } = timeline;
        let arrival = Some(arrival);
        for (histogram, from, to, parts) in [
            (&self.e2e, arrival, last_token, 1),
            (&self.first_token, arrival, first_token, 1),
            (&self.per_token, first_token, last_token, tokens.saturating_sub(1)),
            (&self.queue, arrival, first_scheduled, 1),
            (&self.prefill, first_scheduled, first_token, 1),
            (&self.decode, first_token, last_token, 1),
            (&self.inference, first_scheduled, last_token, 1),
        ] {
            if let (Some(from), Some(to), 1..) = (from, to, parts) {
                histogram.observe((to - from).as_secs_f64() / parts as f64);
            }
        }
    }
}
