//! The per-tenant Prometheus series. They are separate from trtllm-serve's series, whose labels must stay unchanged.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::report::{Outcome, Report};
use super::series::{Counters, add};

const FIRST_TOKEN_BUCKETS: [f64; 12] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0];

type TenantLabel = [(&'static str, String); 1];

pub(super) struct TenantMetrics {
    requests: Counters<String>,
    errors: Family<[(&'static str, String); 2], Counter>,
    in_flight: Family<TenantLabel, Gauge>,
    prompt_tokens: Counters<String>,
    cached_tokens: Counters<String>,
    generation_tokens: Counters<String>,
    first_token: Family<TenantLabel, Histogram>,
}

/// A tenant's counters that a job adds to while it runs.
pub(super) struct TokenCounters {
    pub(super) prompt: Counter,
    pub(super) generation: Counter,
}

fn label(tenant: &str) -> TenantLabel {
    [("tenant", tenant.into())]
}

impl TenantMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let registry = registry.sub_registry_with_prefix("tenant");
        let new_histogram: fn() -> Histogram = || Histogram::new(FIRST_TOKEN_BUCKETS);
        let first_token = Family::new_with_constructor(new_histogram);
        registry.register("time_to_first_token_seconds", "Arrival to first token", first_token.clone());
        Self {
            requests: add(registry, "requests", "Requests that reached the engine"),
            errors: add(registry, "request_error", "Requests that failed, by the status that says why"),
            in_flight: add(registry, "requests_in_flight", "Requests that are waiting or running"),
            prompt_tokens: add(registry, "prompt_tokens", "Tokens in the prompts of requests that left the queue"),
            cached_tokens: add(registry, "prompt_cached_tokens", "Prompt tokens that came from the KV cache"),
            generation_tokens: add(registry, "generation_tokens", "Tokens generated"),
            first_token,
        }
    }

    pub(super) fn count_start(&self, tenant: &str) -> TokenCounters {
        let label = label(tenant);
        self.requests.get_or_create(&label).inc();
        self.in_flight.get_or_create(&label).inc();
        TokenCounters {
            prompt: self.prompt_tokens.get_or_create(&label).clone(),
            generation: self.generation_tokens.get_or_create(&label).clone(),
        }
    }

    pub(super) fn count_end(&self, tenant: &str, report: &Report) {
        let label = label(tenant);
        self.in_flight.get_or_create(&label).dec();
        let timeline = report.perf.timeline;
        if timeline.first_scheduled.is_some() {
            self.cached_tokens.get_or_create(&label).inc_by(report.usage.cached_tokens as u64);
        }
        if let Some(first_token) = timeline.first_token {
            self.first_token.get_or_create(&label).observe((first_token - timeline.arrival).as_secs_f64());
        }
        if let Outcome::Failed(error) = &report.outcome {
            self.count_error(tenant, error.kind.status());
        }
    }

    pub(super) fn count_error(&self, tenant: &str, status: u16) {
        self.errors.get_or_create(&[("tenant", tenant.into()), ("http_code", status.to_string())]).inc();
    }
}
