//! Metrics and traces. The pipeline reports every job here, so no route has to.

mod caller;
mod clock;
pub(crate) mod iterations;
mod line_file;
mod load;
mod prometheus;
mod recorder;
mod records;
mod report;
mod timing_headers;
mod traces;
mod transfers;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hilt_executor::Executor;

pub use self::caller::Caller;
pub(crate) use self::caller::observe;
pub(crate) use self::clock::monotonic;
pub(crate) use self::prometheus::Exposition;
use self::prometheus::Prometheus;
pub(crate) use self::recorder::Recorder;
use self::records::RecordFile;
pub use self::report::RequestPerfMetrics;
use self::traces::Traces;
pub use self::transfers::KvTransfer;
pub(crate) use self::transfers::Link;
use self::transfers::Transfers;
use crate::config::Settings;

/// Where reports go.
pub(crate) struct Telemetry {
    prometheus: Prometheus,
    records: Option<RecordFile>,
    traces: Option<Traces>,
    pub(crate) transfers: Transfers,
    /// Whether every request is measured in full, asked or not.
    pub(crate) measures_all: bool,
    returns_timings: bool,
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
            transfers: Transfers::new(registry, settings.environment.kv_cache_time_output_path.as_deref())?,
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

    /// The text that Prometheus scrapes, and its content type.
    pub(crate) fn scrape(&self, format: Exposition) -> (&'static str, String) {
        self.prometheus.encode(format)
    }

    /// Sends what is still queued. It blocks, for a few seconds at most.
    pub(crate) fn flush(&self) {
        self.records.iter().for_each(RecordFile::flush);
        self.transfers.flush();
        self.traces.iter().for_each(Traces::flush);
    }
}
