//! The sizes that follow from the settings, the model, and the memory that its weights leave.

use hilt_kernels::{Device, KvLayout, StepLimits};

use super::cache::{CacheConfig, CacheLayout};
use super::config::EngineConfig;
use super::scheduler::SchedulerConfig;
use crate::Request;
use crate::error::StartError;

pub(super) struct Sizes {
    pub(super) max_seq_len: usize,
    pub(super) scheduler: SchedulerConfig,
    pub(super) cache: CacheConfig,
}

impl Sizes {
    /// The weights and the activations must be on the device already, since the KV pool gets what they leave.
    /// It may take `memory_share` of what the device can spare.
    pub(super) fn new(
        config: &EngineConfig,
        steps: StepLimits,
        layout: &CacheLayout,
        short_context: Option<usize>,
        device: &impl Device,
        memory_share: f64,
    ) -> Result<Self, StartError> {
        let block_size = config.tokens_per_block.next_multiple_of(KvLayout::TOKEN_GRANULE);
        if block_size != config.tokens_per_block {
            tracing::warn!("tokens_per_block is raised from {} to {block_size}", config.tokens_per_block);
        }
        let blocks_per_group = blocks_per_group(config, steps.context, block_size, layout, device, memory_share)?;

        let pool_tokens = blocks_per_group.saturating_mul(block_size);
        let max_seq_len = steps.context.min(pool_tokens);
        if max_seq_len < steps.context {
            let wanted = steps.context;
            tracing::warn!("max_seq_len is lowered from {wanted} to the {max_seq_len} tokens that the KV cache holds");
        }
        // No step can hold more tokens than the pool.
        let max_num_tokens = (steps.rows - Request::PROBE_TOKENS).min(pool_tokens);
        Ok(Self {
            max_seq_len,
            scheduler: SchedulerConfig {
                max_batch_size: config.max_batch_size.min(max_num_tokens),
                max_num_tokens,
                policy: config.queue_policy,
                background_rows: config.cheap_rows.saturating_mul(4),
            },
            cache: CacheConfig {
                groups: layout.kinds(),
                blocks_per_group,
                block_size,
                max_step_tokens: max_num_tokens,
                reuse_blocks: config.enable_block_reuse,
                short_context,
            },
        })
    }
}

/// The pool's size. Each of these blocks is room for `block_size` tokens in every layer.
fn blocks_per_group(
    config: &EngineConfig,
    context: usize,
    block_size: usize,
    layout: &CacheLayout,
    device: &impl Device,
    memory_share: f64,
) -> Result<usize, StartError> {
    let bytes_in_all_groups = layout.block_bytes(device, block_size, config.kv_type())? * layout.group_count();
    let affordable = match device.spare_memory()? {
        // One more is kept for probes.
        Some(bytes) => ((bytes as f64 * memory_share) as usize / bytes_in_all_groups).saturating_sub(1),
        None => usize::MAX,
    };
    let blocks = match config.kv_max_tokens {
        tokens if config.kv_fills_memory => {
            // A GPU numbers the pool's slots in 32 bits, and a token has a slot in each group.
            let most_tokens = i32::MAX as usize / layout.group_count();
            tokens.unwrap_or(most_tokens).div_ceil(block_size).min(affordable)
        }
        Some(tokens) => tokens.div_ceil(block_size),
        None => (4 * context.div_ceil(block_size)).min(affordable),
    };
    if blocks == 0 {
        return Err(StartError::Config("the weights leave no memory for the KV cache".into()));
    }
    // The CPU can spare half of the memory that is left. A pool of more than all of it would be killed as it filled.
    if blocks / 2 > affordable {
        let tokens = blocks.saturating_mul(block_size);
        let most = 2 * affordable * block_size;
        let message = format!("kv_cache_config.max_tokens asks for {tokens} tokens, but the memory left holds {most}");
        return Err(StartError::Config(message));
    }
    Ok(blocks)
}
