//! Metrics and traces. The pipeline reports every job here, so no route has to.

mod caller;
mod clock;
mod engine_metrics;
pub(crate) mod iterations;
mod ledger;
mod line_file;
mod lora;
mod prometheus;
mod prompt_meter;
mod recorder;
mod records;
mod report;
mod scrape;
mod series;
mod tenant_metrics;
mod timing_headers;
mod traces;
mod transfers;
pub(crate) mod usage;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use axum::http::HeaderMap;
use hilt_executor::Executor;

pub use self::caller::Caller;
pub(crate) use self::caller::Progress;
pub(crate) use self::clock::monotonic;
pub(crate) use self::ledger::{UsageKey, UsageLedger, UsageTotals};
use self::lora::LoraRequests;
pub(crate) use self::lora::TrackedLoraRequest;
use self::prometheus::Prometheus;
pub(crate) use self::prompt_meter::PromptMeter;
pub(crate) use self::recorder::{JobSettings, Recorder};
use self::records::RecordFile;
pub use self::report::RequestPerfMetrics;
pub(crate) use self::scrape::{MetricsFormat, ScrapedModel, scrape};
use self::tenant_metrics::TenantMetrics;
use self::traces::Traces;
pub(crate) use self::transfers::HandoffInfo;
pub use self::transfers::KvTransfer;
use self::transfers::TransferMetrics;
use crate::config::Settings;

/// Where the reports of all models go, besides Prometheus.
pub(crate) struct Sinks {
    records: Option<RecordFile>,
    traces: Option<Traces>,
    /// Whether a request may ask for its timings.
    pub(crate) returns_timings: bool,
    pub(crate) ledger: UsageLedger,
    requests: AtomicU64,
}

/// Where one model's reports go.
pub(crate) struct Telemetry {
    pub(crate) model_name: String,
    prometheus: Prometheus,
    tenants: TenantMetrics,
    sinks: Arc<Sinks>,
    pub(crate) transfers: TransferMetrics,
    /// Set if the model takes adapters.
    pub(crate) lora_requests: Option<LoraRequests>,
    /// Whether every request is measured in full, even if it does not ask for that.
    pub(crate) measures_all: bool,
}

impl Telemetry {
    /// The series about the executor are read from it for as long as it lives.
    pub(crate) fn new(
        settings: &Settings,
        model_name: &str,
        executor: Weak<dyn Executor>,
        sinks: Arc<Sinks>,
    ) -> anyhow::Result<Self> {
        let mut prometheus = Prometheus::new(settings, model_name, executor);
        let lora_requests = settings.engine.lora.map(|lora| LoraRequests::new(lora.max_loras));
        if let Some(requests) = &lora_requests {
            prometheus.registry.register_collector(Box::new(requests.clone()));
        }
        let tenants = TenantMetrics::new(prometheus.registry.sub_registry_with_prefix(prometheus::PREFIX));
        let registry =
            settings.transceiver.is_some().then(|| prometheus.registry.sub_registry_with_prefix(prometheus::PREFIX));
        Ok(Self {
            model_name: model_name.into(),
            transfers: TransferMetrics::new(registry, settings.environment.kv_cache_time_output_path.as_deref())?,
            prometheus,
            tenants,
            lora_requests,
            measures_all: sinks.returns_timings
                || sinks.records.is_some()
                || sinks.traces.is_some()
                || settings.environment.kv_cache_time_output_path.is_some(),
            sinks,
        })
    }

    /// Counts a request that failed with this HTTP status.
    pub(crate) fn count_error(&self, caller: &Caller, status: u16) {
        self.prometheus.count_error(status);
        if let Some(tenant) = caller.tenant_name() {
            self.tenants.count_error(tenant, status);
        }
    }
}

impl Sinks {
    /// This may block, and needs a runtime.
    pub(crate) fn new(settings: &Settings) -> anyhow::Result<Self> {
        let wanted = &settings.telemetry;
        Ok(Self {
            records: wanted.perf_metrics_output_dir.as_deref().map(RecordFile::create).transpose()?,
            traces: wanted.otlp.as_ref().map(|otlp| Traces::new(otlp, &settings.environment.otel)).transpose()?,
            returns_timings: wanted.return_perf_metrics,
            ledger: UsageLedger::default(),
            requests: AtomicU64::new(0),
        })
    }

    /// Makes the caller's span a child of the trace that these headers name, if spans are sent.
    pub(crate) fn read_trace_parent(&self, caller: &Caller, headers: &HeaderMap) {
        if self.traces.as_ref().is_some_and(|traces| !traces.ignores_parents) {
            caller.set_trace_parent(traces::parent(headers));
        }
    }

    /// Sends what is still queued. It blocks, for a few seconds at most.
    pub(crate) fn flush(&self) {
        if let Some(records) = &self.records {
            records.flush();
        }
        if let Some(traces) = &self.traces {
            traces.flush();
        }
    }
}
