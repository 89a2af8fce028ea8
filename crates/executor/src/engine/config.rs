//! The engine's settings.

use std::path::PathBuf;
use std::time::Duration;

use hilt_kernels::{Dtype, KvIntegers, Quantization, Rank, StepLimits};

use super::cache::KvType;
use super::scheduler::QueuePolicy;
use super::speculation_config::{DraftHead, DraftModel, NGram};
use crate::error::StartError;
use crate::model::{ModelSpec, Shard};
use crate::{LoadProgress, Request, Task, Turns};

/// This limit is far above any useful value, and low enough that a block's size cannot overflow.
const MAX_TOKENS_PER_BLOCK: usize = 1 << 16;

/// How to size an engine. The defaults suit the CPU. No count may be 0.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EngineConfig {
    /// The most sequences that run at once.
    pub max_batch_size: usize,
    /// The most tokens in a step.
    pub max_num_tokens: usize,
    /// The longest sequence. It is clamped to the model's context and to the KV pool.
    pub max_seq_len: Option<usize>,
    /// If set, steps are also limited to about this duration, based on their measured cost. While no stream is waiting,
    /// a mixture-of-experts step may take four times as long, up to four seconds, so that each expert gets enough
    /// tokens.
    pub step_time: Option<Duration>,
    /// Replaces `step_time`, if it is shorter, while a stream is waiting for its next token. It bounds inter-token
    /// latency.
    pub streaming_step_time: Option<Duration>,
    /// How the weights are quantized as they load.
    pub quantization: Quantization,
    /// How keys and values are stored.
    pub kv_dtype: Dtype,
    /// If set, keys and values are stored as these integers instead. The device must support that.
    pub kv_integers: Option<KvIntegers>,
    /// Whether keys and values are stored in FP8 instead, with the checkpoint's scales. The device must support that.
    pub kv_fp8: bool,
    /// The KV pool's size, in tokens of every layer. Unset, it is four full contexts, within what the device can spare.
    pub kv_max_tokens: Option<usize>,
    /// Whether the KV pool takes all the memory that the device can spare. `kv_max_tokens` is then only an upper bound.
    pub kv_fills_memory: bool,
    /// Tokens in a KV block. It is rounded up to what the kernels need.
    pub tokens_per_block: usize,
    /// Whether full blocks are shared between requests.
    pub enable_block_reuse: bool,
    /// For a model with recurrent layers, the fewest tokens between the snapshots of their state within a sequence. It is rounded up
    /// to whole blocks.
    pub snapshot_interval: usize,
    /// How many state snapshots to make room for, beyond the slots that running sequences may need. If unset, it is
    /// derived from the KV pool's size.
    pub max_snapshots: Option<usize>,
    /// The bytes of host memory that keep blocks and snapshots which the device has evicted. It may be 0.
    pub host_cache_bytes: u64,
    /// If set, blocks and snapshots are also kept on a disk, across restarts.
    pub disk_cache: Option<DiskCache>,
    /// How the queue is ordered.
    pub queue_policy: QueuePolicy,
    /// If set, enables n-gram speculative decoding, which drafts from a sequence's own earlier tokens.
    pub speculation: Option<NGram>,
    /// If set, this draft model proposes the draft tokens instead.
    pub draft_model: Option<DraftModel>,
    /// If set, this draft head proposes the draft tokens instead. The device must support draft heads.
    pub draft_head: Option<DraftHead>,
    /// Up to about this many rows, a step is memory-bound and an extra row costs little. Above it, drafts get shorter.
    /// Above four times as many, background requests yield to the others.
    pub cheap_rows: usize,
    /// Whether the next step is prepared while the previous one runs. On a device that computes synchronously, this
    /// only delays tokens.
    pub overlap: bool,
    /// How many of the latest steps [`take_iterations`](crate::Executor::take_iterations) can give. It may be 0.
    pub max_iterations: usize,
    /// What the model is for. Unset, its files decide: see [`Task::of`].
    pub task: Option<Task>,
    /// For a reranker that answers in words: the ids of `yes` and of `no`, unless its files name them.
    pub answer_tokens: Option<[u32; 2]>,
    /// How long an idle [`PoolingEngine`](crate::PoolingEngine) lets an input wait for others to fill its step.
    pub max_queue_delay: Duration,
    /// If set, the pools of KV and of recurrent states take no more than this, whatever the device can spare.
    pub max_cache_bytes: Option<usize>,
    /// If set, the engine time-shares its device with every other engine that has the same `Turns`.
    pub turns: Option<Turns>,
    /// If set, the engine reports its progress here while the weights load.
    pub load_progress: Option<LoadProgress>,
    /// If set, the model's vision encoder is loaded too, where it has one that the device can run.
    pub vision: Option<VisionConfig>,
    /// If set, requests may use LoRA adapters. The device must support them.
    pub lora: Option<LoraConfig>,
    /// The tensor-parallel size: how many devices the model is divided among. For more than one, see
    /// [`Engine::start_on_ranks`](crate::Engine::start_on_ranks).
    pub tp_size: usize,
    /// The expert-parallel size: how many groups of devices the experts are distributed over. It must divide `tp_size`.
    /// With 1, every device has a shard of every expert.
    pub ep_size: usize,
    /// With several devices, the time limit for any call to one of them, except loading. The engine fails if it is
    /// exceeded.
    pub rank_timeout: Duration,
}

/// How to size a vision encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VisionConfig {
    /// The most tokens that one image, or one tile of it, may fill. The encoder's activations are allocated for it.
    pub max_image_tokens: usize,
    /// The bytes of host memory that keep the encoder's outputs for images that may come again. It may be 0.
    pub cache_bytes: usize,
}

impl VisionConfig {
    /// For images of up to this many tokens, with a cache of 512 MiB.
    pub fn new(max_image_tokens: usize) -> Self {
        Self { max_image_tokens, cache_bytes: 512 << 20 }
    }
}

/// The bounds on LoRA adapters. Neither may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The most distinct adapters that running sequences may use at once. A request that needs another one waits.
    pub max_loras: usize,
    /// An adapter with a higher rank in any module is refused.
    pub max_rank: usize,
}

impl LoraConfig {
    /// The most that `max_rank` may be. It is far more than is useful, and keeps the sizes of the slots from overflowing.
    pub(crate) const MAX_RANK: usize = 4096;
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self { max_loras: 8, max_rank: 64 }
    }
}

/// Where the prefix cache is kept across restarts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskCache {
    /// Its folder, which is made if need be. Several models may share one.
    pub path: PathBuf,
    /// The most that its files may take. The least recently used are deleted.
    pub max_bytes: u64,
}

impl DiskCache {
    /// A disk cache of at most `max_bytes`, in the folder at `path`.
    pub fn new(path: impl Into<PathBuf>, max_bytes: u64) -> Self {
        Self { path: path.into(), max_bytes }
    }
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            max_batch_size: 64,
            max_num_tokens: 2048,
            max_seq_len: None,
            step_time: Some(Duration::from_secs(1)),
            streaming_step_time: Some(Duration::from_millis(250)),
            quantization: Quantization::None,
            kv_dtype: Dtype::F16,
            kv_integers: None,
            kv_fp8: false,
            kv_max_tokens: None,
            kv_fills_memory: false,
            tokens_per_block: 32,
            enable_block_reuse: true,
            snapshot_interval: 256,
            max_snapshots: None,
            host_cache_bytes: 0,
            disk_cache: None,
            queue_policy: QueuePolicy::Fcfs,
            speculation: None,
            draft_model: None,
            draft_head: None,
            cheap_rows: 2,
            overlap: false,
            max_iterations: 0,
            task: None,
            answer_tokens: None,
            max_queue_delay: Duration::ZERO,
            max_cache_bytes: None,
            load_progress: None,
            turns: None,
            vision: None,
            lora: None,
            tp_size: 1,
            ep_size: 1,
            rank_timeout: Duration::from_secs(60),
        }
    }
}

impl EngineConfig {
    /// No device gains from a larger step, and its activations take memory.
    pub(crate) const MAX_STEP_TOKENS: usize = 1 << 16;

    /// The defaults for a GPU.
    pub fn for_gpu() -> Self {
        Self {
            max_batch_size: 256,
            max_num_tokens: 8192,
            step_time: None,
            streaming_step_time: None,
            kv_dtype: Dtype::Bf16,
            kv_fills_memory: true,
            cheap_rows: 16,
            overlap: true,
            ..Self::default()
        }
    }

    pub(crate) fn validate(&self) -> Result<(), StartError> {
        let counts = [
            ("max_batch_size", Some(self.max_batch_size)),
            ("max_num_tokens", Some(self.max_num_tokens)),
            ("max_seq_len", self.max_seq_len),
            ("kv_max_tokens", self.kv_max_tokens),
            ("tokens_per_block", Some(self.tokens_per_block)),
            ("snapshot_interval", Some(self.snapshot_interval)),
            ("max_image_tokens", self.vision.map(|vision| vision.max_image_tokens)),
            ("max_loras", self.lora.map(|lora| lora.max_loras)),
            ("max_lora_rank", self.lora.map(|lora| lora.max_rank)),
            ("tp_size", Some(self.tp_size)),
            ("ep_size", Some(self.ep_size)),
            ("cheap_rows", Some(self.cheap_rows)),
            ("max_draft_len", self.draft_model.as_ref().map(|draft| draft.max_draft_len)),
            ("max_draft_len", self.draft_head.as_ref().map(|head| head.max_draft_len)),
        ];
        if let Some((field, _)) = counts.into_iter().find(|&(_, count)| count == Some(0)) {
            return Err(StartError::Config(format!("{field} must not be 0")));
        }
        if self.tokens_per_block > MAX_TOKENS_PER_BLOCK {
            return Err(StartError::Config(format!("tokens_per_block must be at most {MAX_TOKENS_PER_BLOCK}")));
        }
        if self.lora.is_some_and(|lora| lora.max_rank > LoraConfig::MAX_RANK) {
            return Err(StartError::Config(format!("max_lora_rank must be at most {}", LoraConfig::MAX_RANK)));
        }
        if !self.tp_size.is_multiple_of(self.ep_size) {
            return Err(StartError::Config(format!("ep_size {} must divide tp_size {}", self.ep_size, self.tp_size)));
        }
        if self.speculation.is_some() && self.draft_model.is_some() {
            return Err(StartError::Config("speculation and draft_model cannot both be set".into()));
        }
        if self.draft_head.is_some() && (self.speculation.is_some() || self.draft_model.is_some()) {
            return Err(StartError::Config("draft_head cannot be set beside speculation or draft_model".into()));
        }
        Ok(())
    }

    /// The most tokens in a draft, if anything drafts.
    pub fn max_draft_len(&self) -> Option<usize> {
        let of_model = self.draft_model.as_ref().map(|draft| draft.max_draft_len);
        let of_head = self.draft_head.as_ref().map(|head| head.max_draft_len);
        of_model.or(of_head).or(self.speculation.map(|ngram| ngram.max_draft_len))
    }

    /// The most tokens that one image may fill beside this decoder. It is 0 without a vision encoder.
    pub(crate) fn max_image_tokens(&self, model: &ModelSpec) -> usize {
        let context = self.max_seq_len.unwrap_or(model.context).min(model.context);
        self.vision.map_or(0, |vision| vision.max_image_tokens.min(context).min(Self::MAX_STEP_TOKENS))
    }

    /// The same settings, with steps that have room for a whole image of this many tokens beside a token of every sequence.
    pub(super) fn with_room_for_image(&self, tokens: usize) -> Self {
        let max_batch_size = self.max_batch_size.min(self.max_num_tokens);
        let max_num_tokens = self.max_num_tokens.max(tokens.saturating_add(max_batch_size));
        if max_num_tokens > self.max_num_tokens {
            tracing::info!("max_num_tokens is raised to {max_num_tokens}, since this model reads an image in one step");
        }
        Self { max_batch_size, max_num_tokens, ..self.clone() }
    }

    /// The most adapters that running sequences have at once.
    pub(crate) fn max_adapters(&self) -> usize {
        self.lora.map_or(0, |lora| lora.max_loras.min(self.max_batch_size).min(Self::MAX_STEP_TOKENS))
    }

    pub(crate) fn first_shard(&self) -> Shard {
        Shard { rank: Rank { index: 0, count: self.tp_size }, expert_groups: self.ep_size }
    }

    pub(super) fn kv_type(&self) -> KvType {
        KvType { floats: self.kv_dtype, integers: self.kv_integers, is_fp8: self.kv_fp8 }
    }

    /// The capacities that a step's buffers must be allocated for.
    pub(super) fn step_limits(&self, model: &ModelSpec) -> Result<StepLimits, StartError> {
        self.validate()?;
        let rows = self.max_num_tokens.min(Self::MAX_STEP_TOKENS);
        let context = self.max_seq_len.unwrap_or(model.context);
        if context > model.context {
            tracing::warn!("max_seq_len is lowered from {context} to the model's context of {}", model.context);
        }
        Ok(StepLimits {
            // Rows, a sequence slot and a block are reserved for a health probe.
            rows: rows + Request::PROBE_TOKENS,
            sequences: self.max_batch_size.min(rows) + 1,
            context: context.min(model.context),
            heads: model.first_cache().heads,
            hidden: model.hidden,
            vocab: model.vocab,
        })
    }

    /// The settings of a draft model with this `context`, beside a model whose sequences reach `max_seq_len`.
    pub(super) fn for_draft(&self, draft: &DraftModel, context: usize, max_seq_len: usize) -> Self {
        let max_seq_len = context.min(max_seq_len).min(self.kv_max_tokens.unwrap_or(usize::MAX));
        Self {
            quantization: draft.quantization,
            max_seq_len: Some(max_seq_len),
            // Speculation only pays off for a few sequences at a time, so a small pool is enough. It shrinks further if
            // memory is short.
            kv_max_tokens: Some(self.kv_max_tokens.unwrap_or(max_seq_len.saturating_mul(4))),
            kv_fills_memory: true,
            draft_model: None,
            vision: None,
            lora: None,
            // The draft model runs only on the first rank.
            tp_size: 1,
            ep_size: 1,
            max_cache_bytes: self.max_cache_bytes.map(|bytes| bytes / self.tp_size),
            ..self.clone()
        }
    }
}
