//! `vllm:lora_requests_info`, by which routers send a request to a replica that is already running its adapter.
//!
//! As in vLLM, the names are in the labels and the value is a time. A router takes the series with the latest time.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

/// The adapters of one model's requests. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct LoraRequests {
    max_loras: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    /// The adapter and the phase of each request.
    requests: HashMap<u64, (String, Phase)>,
    next_id: u64,
    /// The adapter of the request that ended last, and when that was.
    last_ended: Option<(String, f64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Waiting,
    Running,
}

/// Counts one request in the metric until it is dropped.
pub(crate) struct TrackedLoraRequest {
    requests: LoraRequests,
    id: u64,
    phase: Phase,
}

impl LoraRequests {
    pub(super) fn new(max_loras: usize) -> Self {
        Self { max_loras, state: Arc::default() }
    }

    /// Adds a request that waits.
    pub(crate) fn track(&self, adapter: &str) -> TrackedLoraRequest {
        let mut state = self.state();
        let id = state.next_id;
        state.next_id += 1;
        state.requests.insert(id, (adapter.into(), Phase::Waiting));
        TrackedLoraRequest { requests: self.clone(), id, phase: Phase::Waiting }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn adapters(&self, wanted: Phase) -> String {
        let requests = self.requests.values().filter(|(_, phase)| *phase == wanted);
        let names: BTreeSet<&str> = requests.map(|(name, _)| name.as_str()).collect();
        Vec::from_iter(names).join(",")
    }
}

impl TrackedLoraRequest {
    /// The executor has scheduled it.
    pub(crate) fn mark_running(&mut self) {
        if std::mem::replace(&mut self.phase, Phase::Running) == Phase::Waiting {
            self.requests.state().requests.entry(self.id).and_modify(|(_, phase)| *phase = Phase::Running);
        }
    }
}

impl Drop for TrackedLoraRequest {
    fn drop(&mut self) {
        let mut state = self.requests.state();
        state.last_ended = state.requests.remove(&self.id).map(|(name, _)| (name, unix_time()));
    }
}

impl Collector for LoraRequests {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "The LoRA adapters of running and waiting requests, at the Unix time that is its value";
        let mut family = encoder.encode_descriptor("vllm:lora_requests_info", help, None, MetricType::Gauge)?;
        let mut encode = |running: String, waiting: String, time: f64| {
            let labels = [
                ("max_lora", self.max_loras.to_string()),
                ("running_lora_adapters", running),
                ("waiting_lora_adapters", waiting),
            ];
            family.encode_family(&labels)?.encode_gauge(&time)
        };
        let state = self.state();
        encode(state.adapters(Phase::Running), state.adapters(Phase::Waiting), unix_time())?;
        // When idle, keep reporting the last adapter. Newer routers skip a series that names no adapter, and rely on
        // vLLM keeping its earlier series.
        match &state.last_ended {
            Some((name, time)) if state.requests.is_empty() => encode(name.clone(), String::new(), *time),
            _ => Ok(()),
        }
    }
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
