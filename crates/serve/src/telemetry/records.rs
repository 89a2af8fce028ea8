//! `perf_metrics_output_dir`: a line of JSON for each request that completes.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use serde_json::{Value, json};

use super::line_file::{LineFile, instance_name};
use super::monotonic;
use super::report::{Outcome, Report};

pub(super) struct RecordFile(LineFile);

impl RecordFile {
    pub(super) fn create(folder: &Path) -> anyhow::Result<Self> {
        let name = format!("perf_metrics-server-{}.jsonl", instance_name());
        let failure = || format!("perf_metrics_output_dir: could not create {}", folder.join(&name).display());
        LineFile::create(folder, &name).map(Self).with_context(failure)
    }

    pub(super) fn write(&self, report: &Arc<Report>) {
        if report.outcome == Outcome::Complete {
            let report = Arc::clone(report);
            self.0.write(move || record(&report).to_string());
        }
    }

    pub(super) fn flush(&self) {
        self.0.flush();
    }
}

fn record(report: &Report) -> Value {
    let perf = &report.perf;
    let seconds = |time: Instant| monotonic(time).as_secs_f64();
    let steps = |is_prefill: bool| -> Vec<Value> {
        let steps = perf.steps.iter().filter(|step| step.is_prefill == is_prefill);
        let entry = |step: &hilt_executor::StepTime| {
            let start = seconds(step.span.start);
            let end = seconds(step.span.end);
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
    if let Some(handoff) = &report.handoff {
        record["ctx_request_id"] = handoff.context_id.into();
        record["disagg_request_id"] = handoff.router_id.into();
    }
    if let Some(transfer) = &perf.kv_transfer {
        let timings = &mut record["perf_metrics"]["timing_metrics"];
        timings["kv_cache_transfer_start"] = seconds(transfer.span.start).into();
        timings["kv_cache_transfer_end"] = seconds(transfer.span.end).into();
        timings["kv_cache_size"] = transfer.bytes.into();
    }
    if perf.draft_tokens > 0 {
        record["perf_metrics"]["speculative_decoding"] = json!({
            "acceptance_rate": perf.acceptance_rate(),
            "total_accepted_draft_tokens": perf.accepted_draft_tokens,
            "total_draft_tokens": perf.draft_tokens,
        });
    }
    record
}
