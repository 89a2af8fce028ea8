//! `perf_metrics_output_dir`: a line of JSON for each request that completes.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};

use super::monotonic;
use super::report::{Outcome, Report};

/// A slow disk loses records, and holds up no request.
const MAX_PENDING: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct RecordFile(SyncSender<Order>);

enum Order {
    Write(Arc<Report>),
    /// Dropped once all that came before it is written.
    Flush(mpsc::Sender<()>),
}

impl RecordFile {
    pub(super) fn create(folder: &Path) -> anyhow::Result<Self> {
        let (system, now) = (rustix::system::uname(), chrono::Utc::now().format("%Y%m%dT%H%M%SZ"));
        let (host, pid) = (system.nodename().to_string_lossy(), std::process::id());
        let path = folder.join(format!("perf_metrics-server-{host}-{pid}-{now}.jsonl"));
        let file = std::fs::create_dir_all(folder).and_then(|()| File::options().create(true).append(true).open(&path));
        let file = file.with_context(|| format!("perf_metrics_output_dir: could not create {}", path.display()))?;
        let (sender, orders) = mpsc::sync_channel(MAX_PENDING);
        std::thread::Builder::new().name("hilt-records".into()).spawn(move || write_all(file, &path, orders))?;
        Ok(Self(sender))
    }

    pub(super) fn write(&self, report: &Arc<Report>) {
        if report.outcome == Outcome::Complete {
            let _ = self.0.try_send(Order::Write(Arc::clone(report)));
        }
    }

    pub(super) fn flush(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.0.try_send(Order::Flush(done));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn write_all(mut file: File, path: &Path, orders: Receiver<Order>) {
    let mut is_failing = false;
    for order in orders {
        match order {
            Order::Flush(done) => drop(done),
            Order::Write(report) => {
                // A write that failed may have left half a line.
                let line = format!("{}{}\n", if is_failing { "\n" } else { "" }, record(&report));
                let written = file.write_all(line.as_bytes());
                if let (Err(error), false) = (&written, is_failing) {
                    tracing::warn!("records are being lost: {}: {error}", path.display());
                }
                is_failing = written.is_err();
            }
        }
    }
}

fn record(report: &Report) -> Value {
    let (perf, seconds) = (&report.perf, |time: Instant| monotonic(time).as_secs_f64());
    let steps = |is_prefill: bool| -> Vec<Value> {
        let steps = perf.steps.iter().filter(|step| step.is_prefill == is_prefill);
        let entry = |step: &hilt_executor::StepTime| {
            let (start, end) = (seconds(step.span.start), seconds(step.span.end));
            json!({"iter": step.iteration, "forward_start_time": start, "forward_end_time": end})
        };
        steps.map(entry).collect()
    };
    let mut record = json!({
        "request_id": report.id,
        "status": "complete",
        "perf_metrics": {
            "first_iter": perf.steps.first().map(|step| step.iteration),
            "last_iter": perf.steps.last().map(|step| step.iteration),
            "timing_metrics": {
                "server_arrival_time": seconds(report.server_arrival),
                "arrival_time": seconds(perf.timeline.arrival),
                "first_scheduled_time": perf.timeline.first_scheduled.map(seconds),
                "first_token_time": perf.timeline.first_token.map(seconds),
                "server_first_token_time": report.server_first_token.map(seconds),
                "last_token_time": perf.timeline.last_token.map(seconds),
            },
            "kv_cache_metrics": {
                "num_total_allocated_blocks": perf.kv.allocated,
                "num_new_allocated_blocks": perf.kv.new,
                "num_reused_blocks": perf.kv.reused,
                "num_missed_blocks": perf.kv.missed,
            },
        },
        "time_breakdown_metrics": {"ctx_chunk_metrics": steps(true), "step_metrics": steps(false)},
    });
    if perf.draft_tokens > 0 {
        record["perf_metrics"]["speculative_decoding"] = json!({
            "acceptance_rate": perf.acceptance_rate(),
            "total_accepted_draft_tokens": perf.accepted_draft_tokens,
            "total_draft_tokens": perf.draft_tokens,
        });
    }
    record
}
