//! The Prometheus series about the engine. They are read from its status at each scrape, so none can go stale.

use std::fmt;
use std::sync::Weak;

use hilt_executor::{Executor, Fallback, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::series::add;
use crate::config::Settings;

pub(super) fn register(registry: &mut Registry, settings: &Settings, executor: Weak<dyn Executor>) {
    let mut info = |name: &str, labels: &[(&'static str, String)]| {
        let labels = labels.iter().map(|(key, value)| ((*key).into(), value.clone().into()));
        registry.sub_registry_with_labels(labels).register(
            format!("{name}_config_info"),
            "Settings",
            ConstGauge::new(1),
        );
    };
    let engine = &settings.engine;
    let page_size = status_of(&executor).tokens_per_block;
    info(
        "model",
        &[("max_model_len", executor.upgrade().map_or(0, |executor| executor.limits().max_seq_len).to_string())],
    );
    info("parallel", &[("tp_size", engine.tp_size.to_string()), ("pp_size", "1".into())]);
    let reuses = if engine.enable_block_reuse { "True" } else { "False" };
    info("kv_cache", &[("page_size", page_size.to_string()), ("enable_block_reuse", reuses.into())]);
    if let Some(max_draft_len) = engine.max_draft_len() {
        let method = match &engine.draft_head {
            Some(head) => head.method(),
            None if engine.draft_model.is_some() => "Draft_Target",
            None => "NGram",
        };
        info("speculative", &[("method", method.into()), ("max_draft_len", max_draft_len.to_string())]);
    }
    register_fallback(registry, status_of(&executor).fallback.as_ref());
    registry.register_collector(Box::new(StatusCollector { executor, counts, fractions, totals }));
}

/// The executor's status, or an idle status if the model has been unloaded.
fn status_of(executor: &Weak<dyn Executor>) -> Status {
    executor.upgrade().map(|executor| executor.status()).unwrap_or_default()
}

/// Both series are always there, so that an alert can compare them with 0.
fn register_fallback(registry: &mut Registry, fallback: Option<&Fallback>) {
    let help = "1 if the model runs on this in place of the GPU or its best kernels";
    let gauges: Family<[(&str, &str); 1], Gauge> = add(registry, "backend_fallback", help);
    gauges.get_or_create(&[("to", "cpu")]).set(matches!(fallback, Some(Fallback::Cpu(_))).into());
    gauges.get_or_create(&[("to", "ampere")]).set(matches!(fallback, Some(Fallback::AmpereKernels(_))).into());
}

/// The series that the Gateway API Inference Extension and llm-d schedule by, under the names that they read by default.
pub(super) fn register_for_routers(registry: &mut Registry, executor: Weak<dyn Executor>) {
    let status = status_of(&executor);
    let labels = [("block_size", status.tokens_per_block), ("num_gpu_blocks", status.kv_blocks_total)];
    let labels = labels.into_iter().map(|(key, value)| (key.into(), value.to_string().into()));
    registry.sub_registry_with_labels(labels).register("vllm:cache_config_info", "Settings", ConstGauge::new(1));
    let counts = |status: &Status| {
        vec![
            ("vllm:num_requests_running", "Requests that hold a slot", status.running),
            ("vllm:num_requests_waiting", "Requests that wait for a slot", status.waiting),
        ]
    };
    // The second series is the same metric under the name that older routers read.
    let fractions = |status: &Status| {
        let usage = ratio(status.kv_blocks_used, status.kv_blocks_total);
        ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
            .map(|name| (name, "The share of the pool in use", usage))
            .into()
    };
    registry.register_collector(Box::new(StatusCollector { executor, counts, fractions, totals: |_| Vec::new() }));
}

/// The bytes of the process that are in memory.
pub(super) fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse().ok());
    pages.unwrap_or(0) * rustix::param::page_size()
}

struct StatusCollector {
    executor: Weak<dyn Executor>,
    counts: fn(&Status) -> Series<usize>,
    fractions: fn(&Status) -> Series<f64>,
    totals: fn(&Status) -> Series<u64>,
}

impl fmt::Debug for StatusCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("StatusCollector")
    }
}

impl Collector for StatusCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let status = status_of(&self.executor);
        let mut encode = |name: &str, help: &str, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        for (name, help, count) in (self.counts)(&status) {
            encode(name, help, &ConstGauge::new(count as i64))?;
        }
        for (name, help, value) in (self.fractions)(&status) {
            encode(name, help, &ConstGauge::new(value))?;
        }
        for (name, help, total) in (self.totals)(&status) {
            encode(name, help, &ConstCounter::new(total))?;
        }
        Ok(())
    }
}

type Series<T> = Vec<(&'static str, &'static str, T)>;

fn counts(status: &Status) -> Series<usize> {
    let step = status.last_step;
    vec![
        ("num_requests_running", "Requests that hold a slot", status.running),
        ("num_requests_waiting", "Requests that wait for a slot", status.waiting),
        ("num_paused_requests", "Waiting requests that were preempted", status.paused),
        ("num_context_requests", "Requests that were in their prompts in the last step", step.prefilling),
        ("num_generation_requests", "Requests that were decoding in the last step", step.decoding),
        ("num_scheduled_requests", "Requests in the last step", step.prefilling + step.decoding),
        ("total_context_tokens", "Prompt tokens in the last step", step.prefill_tokens),
        ("max_num_active_requests", "The most requests that run at once", status.max_batch_size),
        ("max_batch_size_static", "The most requests that run at once", status.max_batch_size),
        ("max_batch_size_runtime", "The most requests that run at once", status.max_batch_size),
        ("max_num_tokens_runtime", "The most tokens in a step", status.max_num_tokens),
        ("kv_cache_max_blocks", "KV blocks in the pool", status.kv_blocks_total),
        ("kv_cache_used_blocks", "KV blocks that requests hold", status.kv_blocks_used),
        ("kv_cache_free_blocks", "KV blocks that are free or only cached", status.kv_blocks_free()),
        ("kv_cache_tokens_per_block", "Tokens in a KV block", status.tokens_per_block),
        ("state_cache_max_slots", "Slots in the pool of recurrent states", status.state_slots_total),
        ("state_cache_used_slots", "Slots of recurrent state that requests hold", status.state_slots_used),
        ("state_cache_snapshots", "Recurrent states that a prompt could go on from", status.state_snapshots),
        ("kv_cache_host_bytes", "The prefix cache's size in host memory", status.lower_tiers.host_bytes as usize),
        ("kv_cache_disk_bytes", "The prefix cache's size on the disk", status.lower_tiers.disk_bytes as usize),
        (
            "kv_cache_disk_unsaved_entries",
            "Blocks and snapshots that have yet to be written",
            status.lower_tiers.unsaved,
        ),
        ("cpu_memory_usage_bytes", "The process's resident memory", resident_bytes()),
        ("gpu_memory_usage_bytes", "GPU memory in use once the model was loaded", status.device_memory),
    ]
}

fn ratio(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn fractions(status: &Status) -> Series<f64> {
    let step = status.last_step;
    vec![
        ("iteration_latency_seconds", "How long the last step took", step.latency.as_secs_f64()),
        ("kv_cache_hit_rate", "The share of all prompts' blocks that were cached", status.kv.hit_rate()),
        ("kv_cache_utilization", "The share of the pool in use", ratio(status.kv_blocks_used, status.kv_blocks_total)),
        ("prefill_batch_occupancy", "The share of the slots in prefill", ratio(step.prefilling, status.max_batch_size)),
        (
            "avg_decoded_tokens_per_iter",
            "Tokens for each decoding request in the last step",
            ratio(step.decoding + step.accepted_tokens, step.decoding),
        ),
        (
            "spec_decode_acceptance_length",
            "Tokens for each drafting request in the last step",
            ratio(step.drafting + step.accepted_tokens, step.drafting),
        ),
    ]
}

fn totals(status: &Status) -> Series<u64> {
    let reused = status.kv.reused as u64;
    let missed = status.kv.missed as u64;
    vec![
        ("kv_cache_reused_blocks", "Blocks of prompts that were cached", reused),
        ("kv_cache_missed_blocks", "Blocks of prompts that were not cached", missed),
        ("kv_cache_iter_reused_blocks", "Blocks of prompts that were cached", reused),
        ("kv_cache_iter_full_reused_blocks", "Blocks of prompts that were cached, which are always full", reused),
        ("kv_cache_iter_missed_blocks", "Blocks of prompts that were not cached", missed),
        (
            "kv_cache_loaded_entries",
            "Blocks and snapshots loaded from host memory or the disk",
            status.lower_tiers.loaded,
        ),
        (
            "kv_cache_disk_failures",
            "Blocks and snapshots that the disk failed to read or write",
            status.lower_tiers.failures,
        ),
        ("num_preemptions", "Times that a running request went back to the queue", status.preemptions),
        ("encoded_images", "Images, or tiles of them, that the vision encoder computed", status.encoded_images),
    ]
}
