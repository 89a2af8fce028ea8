//! KV transfers between workers: their Prometheus series, and trtllm-serve's CSV files.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::line_file::{LineFile, instance_name};
use super::series::{Counters, add};

const COLUMNS: &str =
    "RequestID,RequestInfo,Preparation,Preprocess,Transmissions,Postprocess,Delay,Duration,Bandwidth(Gbps)";
const SUMMARY_COLUMNS: &str = "RequestID,gen_side_transfer_time(ms),kv_cache_size";

/// A prompt's KV, moved from one worker to another.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KvTransfer {
    /// The time from requesting the KV to receiving its last byte.
    pub span: Range<Instant>,
    /// The size of the transfer.
    pub bytes: usize,
}

impl KvTransfer {
    /// How long it took.
    pub fn duration(&self) -> Duration {
        self.span.end - self.span.start
    }

    /// The transfer's CSV row. Hilt's transfer is a single transmission, with no other phases.
    fn row(&self, id: u64) -> String {
        let seconds = self.duration().as_secs_f64();
        let milliseconds = 1e3 * seconds;
        let gigabits = 8e-9 * self.bytes as f64 / seconds.max(1e-9);
        format!("{id},0,0,0,{milliseconds:.3},0,0,{milliseconds:.3},{gigabits:.3}")
    }
}

/// The ids that tie a context worker's job to the generation worker's, and the transfer between them.
#[derive(Clone, Debug)]
pub(crate) struct HandoffInfo {
    pub(crate) context_id: u64,
    pub(crate) router_id: Option<u64>,
    pub(crate) transfer: Option<KvTransfer>,
}

pub(crate) struct TransferMetrics {
    bytes: Counters<&'static str>,
    recomputed: Counters<&'static str>,
    unclaimed: Counters<&'static str>,
    kept_bytes: Gauge,
    /// Sent, received, and the generation side's summary.
    files: Option<[LineFile; 3]>,
}

impl TransferMetrics {
    /// `registry` is given only on a worker for disaggregated serving. Without it, no series or file appears.
    pub(super) fn new(registry: Option<&mut Registry>, folder: Option<&Path>) -> anyhow::Result<Self> {
        let instance_name = instance_name();
        let mut unexported = Registry::default();
        let open = |folder: &Path, kind: &str, columns: &'static str| {
            let file = LineFile::create(folder, &format!("{instance_name}_0_{kind}.csv"));
            let file = file
                .with_context(|| format!("TRTLLM_KVCACHE_TIME_OUTPUT_PATH: could not write to {}", folder.display()))?;
            file.write(|| columns.into());
            anyhow::Ok(file)
        };
        let files = folder.filter(|_| registry.is_some()).map(|folder| {
            anyhow::Ok([
                open(folder, "send", COLUMNS)?,
                open(folder, "recv", COLUMNS)?,
                open(folder, "gen_transfer_summary", SUMMARY_COLUMNS)?,
            ])
        });
        let registry = registry.unwrap_or(&mut unexported);
        let mut counters = |name: &str, help: &str, label: &'static str, values: &[&'static str]| {
            let counters: Counters<_> = add(registry, name, help);
            // Create the series up front: Prometheus shows no increase for the event that first creates a series.
            for &value in values {
                counters.get_or_create(&[(label, value)]).inc_by(0);
            }
            counters
        };
        Ok(Self {
            bytes: counters("kv_transfer_bytes", "KV moved between workers", "direction", &["sent", "received"]),
            recomputed: counters(
                "kv_transfer_recomputed",
                "Prompts computed again for want of their KV",
                "reason",
                &["unavailable", "expired", "other_prompt", "scored", "no_room"],
            ),
            unclaimed: counters(
                "kv_transfer_unclaimed",
                "Prompts whose KV was dropped before it was claimed",
                "reason",
                &["expired", "no_room"],
            ),
            kept_bytes: add(registry, "kv_transfer_kept_bytes", "KV that waits for its generation worker"),
            files: files.transpose()?,
        })
    }

    pub(crate) fn count_sent(&self, id: u64, transfer: &KvTransfer) {
        self.bytes.get_or_create(&[("direction", "sent")]).inc_by(transfer.bytes as u64);
        if let Some([sent, ..]) = &self.files {
            let row = transfer.row(id);
            sent.write(|| row);
        }
    }

    pub(crate) fn count_received(&self, id: u64, transfer: &KvTransfer) {
        self.bytes.get_or_create(&[("direction", "received")]).inc_by(transfer.bytes as u64);
        if let Some([_, received, summary]) = &self.files {
            let row = transfer.row(id);
            let milliseconds = 1e3 * transfer.duration().as_secs_f64();
            let bytes = transfer.bytes;
            received.write(|| row);
            summary.write(move || format!("{id},{milliseconds:.3},{bytes}"));
        }
    }

    pub(crate) fn count_recomputed(&self, reason: &'static str) {
        self.recomputed.get_or_create(&[("reason", reason)]).inc();
    }

    pub(crate) fn count_unclaimed(&self, reason: &'static str) {
        self.unclaimed.get_or_create(&[("reason", reason)]).inc();
    }

    pub(crate) fn set_kept_bytes(&self, bytes: usize) {
        self.kept_bytes.set(bytes as i64);
    }

    pub(crate) fn flush(&self) {
        for file in self.files.iter().flatten() {
            file.flush();
        }
    }
}
