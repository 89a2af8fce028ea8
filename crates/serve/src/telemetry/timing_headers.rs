//! A request's timings, in trtllm-serve's headers or in its last event.

use axum::http::{HeaderName, HeaderValue};
use serde_json::{Map, Value};

use super::monotonic;
use super::report::Report;

/// Past this many bytes in all, the lists of steps are left out.
const MAX_BYTES: usize = 80 << 10;

pub(super) fn headers(report: &Report) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    let fields = fields(report).into_iter();
    fields.filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
}

pub(super) fn event(report: &Report) -> String {
    let fields: Map<_, _> = fields(report).into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    format!("event: trtllm.perf_metrics\ndata: {}\n\n", Value::Object(fields))
}

fn fields(Report { perf, .. }: &Report) -> Vec<(&'static str, String)> {
    let duration = |name: String, time: std::time::Duration| format!("{name};dur={:.6}", time.as_secs_f64() * 1e3);
    let latencies = ["queue", "ttft", "e2e"].into_iter().zip(perf.latencies());
    let latencies = latencies.filter_map(|(name, time)| Some(duration(format!("server_{name}"), time?)));
    let latencies =
        latencies.chain(perf.kv_transfer.iter().map(|kv| duration("server_kv_transfer".into(), kv.duration())));
    let ends = [("start", Some(perf.timeline.arrival)), ("end", perf.timeline.last_token)].into_iter();
    let ends = ends.filter_map(|(name, time)| Some(format!("server-{name};ts={:.9}", monotonic(time?).as_secs_f64())));
    // Sampling runs on the device as part of the forward pass, so it has no separate timing.
    let steps = perf.steps.iter().filter(|step| !step.is_prefill);
    let steps = steps.map(|step| duration(format!("server-step-{}-forward", step.iteration), step.duration()));
    let chunks = perf.steps.iter().filter(|step| step.is_prefill).enumerate();
    let chunks = chunks.map(|(index, step)| duration(format!("server-ctx-chunk-{index}-forward"), step.duration()));

    let mut fields = vec![
        ("Server-Timing", list(latencies)),
        ("X-TRTLLM-Start-End-Time", list(ends)),
        ("X-TRTLLM-Step-Metrics", list(steps)),
        ("X-TRTLLM-Ctx-Chunk-Metrics", list(chunks)),
    ];
    if fields.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_BYTES {
        fields.truncate(2);
    }
    fields.retain(|(_, value)| !value.is_empty());
    fields
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
