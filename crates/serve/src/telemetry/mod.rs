//! Metrics and traces. The pipeline reports every job here, so no route has to.

mod caller;
mod clock;
mod engine_metrics;
pub(crate) mod iterations;
mod line_file;
mod prometheus;
mod recorder;
mod records;
mod report;
mod series;
mod timing_headers;
mod traces;
mod transfers;
pub(crate) mod usage;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::http::HeaderMap;
use hilt_executor::Executor;

pub use self::caller::Caller;
pub(crate) use self::clock::monotonic;
pub(crate) use self::prometheus::MetricsFormat;
use self::prometheus::Prometheus;
pub(crate) use self::recorder::{JobSettings, Recorder};
use self::records::RecordFile;
pub use self::report::RequestPerfMetrics;
use self::traces::Traces;
pub(crate) use self::transfers::HandoffInfo;
pub use self::transfers::KvTransfer;
use self::transfers::TransferMetrics;
use crate::config::Settings;

/// Where reports go.
pub(crate) struct Telemetry {
    prometheus: Prometheus,
    records: Option<RecordFile>,
    traces: Option<Traces>,
    pub(crate) transfers: TransferMetrics,
    /// Whether every request is measured in full, asked or not.
    pub(crate) measures_all: bool,
    /// Whether a request may ask for its timings.
    pub(crate) returns_timings: bool,
    requests: AtomicU64,
}

impl Telemetry {
    /// This may block, and needs a runtime.
    pub(crate) fn new(settings: &Settings, model_name: &str, executor: Arc<dyn Executor>) -> anyhow::Result<Self> {
        let wanted = &settings.telemetry;
        let records = wanted.perf_metrics_output_dir.as_deref().map(RecordFile::create).transpose()?;
        let traces =
            wanted.otlp.as_ref().map(|otlp| Traces::new(otlp, &settings.environment.otel, model_name)).transpose()?;
        let mut prometheus = Prometheus::new(settings, model_name, executor);
        let registry =
            settings.transceiver.is_some().then(|| prometheus.registry.sub_registry_with_prefix(prometheus::PREFIX));
        Ok(Self {
            transfers: TransferMetrics::new(registry, settings.environment.kv_cache_time_output_path.as_deref())?,
            prometheus,
            measures_all: wanted.return_perf_metrics
                || records.is_some()
                || traces.is_some()
                || settings.environment.kv_cache_time_output_path.is_some(),
            returns_timings: wanted.return_perf_metrics,
            records,
            traces,
            requests: AtomicU64::new(0),
        })
    }

    /// Makes the caller's span a child of the trace that these headers name, if spans are sent.
    pub(crate) fn read_trace_parent(&self, caller: &Caller, headers: &HeaderMap) {
        if self.traces.as_ref().is_some_and(|traces| !traces.ignores_parents) {
            caller.set_trace_parent(traces::parent(headers));
        }
    }

    /// Counts a request that failed with this HTTP status.
    pub(crate) fn count_error(&self, status: u16) {
        self.prometheus.count_error(status);
    }

    /// The text that Prometheus scrapes, and its content type.
    pub(crate) fn scrape(&self, format: MetricsFormat) -> (&'static str, String) {
        self.prometheus.encode(format)
    }

    /// Sends what is still queued. It blocks, for a few seconds at most.
    pub(crate) fn flush(&self) {
        if let Some(records) = &self.records {
            records.flush();
        }
        self.transfers.flush();
        if let Some(traces) = &self.traces {
            traces.flush();
        }
    }
}
