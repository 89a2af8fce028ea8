//! What a request cost, and what an executor is doing.

use std::ops::{AddAssign, Range};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// What a request cost.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Prompt tokens that came from the cache, including those that others computed while this one ran.
    pub cached_tokens: usize,
    /// How speculation went.
    pub drafts: Drafts,
    /// Only if the request set `return_perf_metrics`.
    pub perf: Option<PerfMetrics>,
}

/// The measurements that are kept only on request, since they grow with its length.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PerfMetrics {
    /// Its use of the KV pool.
    pub kv: KvCounts,
    /// The steps that it took part in.
    pub steps: Vec<StepTime>,
}

/// One step, as a request in it saw it.
#[derive(Clone, Debug, PartialEq)]
pub struct StepTime {
    /// The step's number, from 1.
    pub iteration: u64,
    /// The time from the step's submission until its results were read.
    pub span: Range<Instant>,
    /// Whether the request was in prefill, and not decoding.
    pub is_prefill: bool,
}

impl StepTime {
    /// How long it took.
    pub fn duration(&self) -> Duration {
        self.span.end - self.span.start
    }
}

/// When a request's events were sent. A [`Generation`](crate::Generation) keeps it, for any executor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timeline {
    /// When the executor accepted it.
    pub arrival: Instant,
    /// When it first left the queue.
    pub first_scheduled: Option<Instant>,
    /// When its first token was sent.
    pub first_token: Option<Instant>,
    /// When the request's latest token was sent.
    pub last_token: Option<Instant>,
}

impl Timeline {
    /// The timeline of a request that has just arrived.
    pub fn new(arrival: Instant) -> Self {
        Self { arrival, first_scheduled: None, first_token: None, last_token: None }
    }
}

/// Counts of KV blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvCounts {
    /// Blocks taken from the pool to be written.
    pub allocated: usize,
    /// Of the allocated blocks, those that did not evict a cached block.
    pub new: usize,
    /// Blocks of prompts that were found in the cache.
    pub reused: usize,
    /// Blocks of prompts that were not found in the cache.
    pub missed: usize,
}

impl KvCounts {
    /// The share of the prompts' blocks that were found.
    pub fn hit_rate(self) -> f64 {
        self.reused as f64 / (self.reused + self.missed).max(1) as f64
    }
}

impl AddAssign for KvCounts {
    fn add_assign(&mut self, other: Self) {
        self.allocated += other.allocated;
        self.new += other.new;
        self.reused += other.reused;
        self.missed += other.missed;
    }
}

/// Counts of draft tokens, by their position in the draft. The two lists are equally long.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drafts {
    /// How many drafts reached each position.
    pub drafted: Vec<usize>,
    /// How many drafts were accepted up to each position.
    pub accepted: Vec<usize>,
}

impl Drafts {
    /// Counts one draft.
    pub fn record(&mut self, drafted: usize, accepted: usize) {
        for (counts, len) in [(&mut self.drafted, drafted), (&mut self.accepted, accepted)] {
            counts.resize(counts.len().max(drafted), 0);
            for count in &mut counts[..len] {
                *count += 1;
            }
        }
    }

    /// The tokens drafted, and those accepted.
    pub fn totals(&self) -> (usize, usize) {
        (self.drafted.iter().sum(), self.accepted.iter().sum())
    }
}

/// A snapshot of load and progress. What an executor does not know stays 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Requests that hold a slot.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// Of those, how many have been preempted.
    pub paused: usize,
    /// Steps finished so far. It stands still only when there is no work, or the engine hangs.
    pub steps: u64,
    /// The latest step, or nothing once there is no work.
    pub last_step: StepStats,
    /// Times that a running request gave its KV blocks back to wait again.
    pub preemptions: u64,
    /// How many images, or tiles of them, the vision encoder has computed.
    pub encoded_images: u64,
    /// KV blocks held by requests.
    pub kv_blocks_used: usize,
    /// KV blocks in the pool.
    pub kv_blocks_total: usize,
    /// The pool's use so far.
    pub kv: KvCounts,
    /// Tokens in a KV block.
    pub tokens_per_block: usize,
    /// Slots of recurrent state held by requests.
    pub state_slots_used: usize,
    /// Slots in the pool of recurrent states.
    pub state_slots_total: usize,
    /// How many of the state slots hold snapshots that a prompt could resume from.
    pub state_snapshots: usize,
    /// The prefix cache beyond the device.
    pub lower_tiers: LowerTierStats,
    /// The most requests that run at once, besides a probe.
    pub max_batch_size: usize,
    /// The most tokens in a step, besides a probe's.
    pub max_num_tokens: usize,
    /// Bytes of an accelerator's memory in use.
    pub device_memory: usize,
    /// The bytes that the pools of KV and of recurrent states take once they are full.
    pub cache_bytes: usize,
    /// Why the executor died, if it has.
    pub failure: Option<String>,
    /// Set if the executor fell back to a slower device or slower kernels than its machine has.
    pub fallback: Option<Fallback>,
}

/// The tiers of the prefix cache in host memory and on the disk. An entry is a block of one group of layers, or a snapshot of state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LowerTierStats {
    /// The size of the entries in host memory.
    pub host_bytes: u64,
    /// The size of those on the disk.
    pub disk_bytes: u64,
    /// Entries that have yet to be written to the disk. A process that exits now loses them.
    pub unsaved: usize,
    /// Entries that have been loaded back to the device.
    pub loaded: u64,
    /// Entries that the disk has failed to read or write.
    pub failures: u64,
}

/// What an executor runs on in place of the first choice, and why that could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fallback {
    /// The CPU, on a machine that has a GPU.
    #[error("this machine has a GPU, but the model runs on the CPU, since {0}")]
    Cpu(Arc<str>),
    /// Ampere's kernels, on a Hopper GPU.
    #[error("Ampere's kernels are used, since Hopper's failed: {0}")]
    AmpereKernels(Arc<str>),
}

impl Status {
    /// KV blocks that no request holds, cached ones included.
    pub fn kv_blocks_free(&self) -> usize {
        self.kv_blocks_total.saturating_sub(self.kv_blocks_used)
    }
}

/// What one step did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepStats {
    /// How long it took.
    pub latency: Duration,
    /// Requests that were in their prompts.
    pub prefilling: usize,
    /// The prompt tokens that the step computed.
    pub prefill_tokens: usize,
    /// Requests that were decoding.
    pub decoding: usize,
    /// Of those, how many had a draft.
    pub drafting: usize,
    /// Draft tokens that were right.
    pub accepted_tokens: usize,
}

/// The status just after a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Iteration {
    /// When the step ended.
    pub at: SystemTime,
    /// The status.
    pub status: Status,
}
