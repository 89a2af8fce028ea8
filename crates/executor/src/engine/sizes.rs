//! The sizes that follow from the settings, the model, and the memory that its weights leave.

use hilt_kernels::{Device, KvLayout, StateLayout, StepLimits};

use super::cache::{CacheConfig, CacheLayout, StateConfig};
use super::config::EngineConfig;
use super::scheduler::SchedulerConfig;
use crate::Request;
use crate::error::StartError;

/// The largest fraction of the cache's memory that recurrent states may take.
const MAX_STATE_SHARE: f64 = 0.5;
/// By default there is room for at least this many snapshots, however small the KV pool is.
const MIN_SNAPSHOTS: usize = 32;

pub(super) struct Sizes {
    pub(super) max_seq_len: usize,
    /// What the pools of KV and of states take together.
    pub(super) cache_bytes: usize,
    pub(super) scheduler: SchedulerConfig,
    pub(super) cache: CacheConfig,
}

impl Sizes {
    /// The pools may take this much `memory` on the device, where that is known.
    pub(super) fn new(
        config: &EngineConfig,
        steps: StepLimits,
        layout: &CacheLayout,
        short_context: Option<usize>,
        device: &impl Device,
        mut memory: Option<usize>,
    ) -> Result<Self, StartError> {
        let block_size = config.tokens_per_block.next_multiple_of(KvLayout::TOKEN_GRANULE);
        if block_size != config.tokens_per_block {
            tracing::warn!("tokens_per_block is raised from {} to {block_size}", config.tokens_per_block);
        }
        let kv_type = layout.kv_type(config.kv_type());
        let bytes_in_all_groups =
            |kv_type| Ok::<_, StartError>(layout.block_bytes(device, block_size, kv_type)? * layout.group_count());
        let block_bytes = bytes_in_all_groups(kv_type)?;
        let blocks_within =
            |memory: Option<usize>| blocks_per_group(config, steps.context, block_size, layout, block_bytes, memory);

        let mut max_batch_size = config.max_batch_size;
        let mut states = None;
        let mut state_bytes = 0;
        if let Some(slot_bytes) = layout.states(1).map(StateLayout::slot_bytes) {
            let interval_blocks = config.snapshot_interval.div_ceil(block_size);
            let snapshots = match config.max_snapshots {
                _ if !config.enable_block_reuse => 0,
                Some(snapshots) => snapshots,
                None => (blocks_within(memory)? / interval_blocks).max(MIN_SNAPSHOTS),
            };
            let slots = state_slots(config, steps.sequences - 1, snapshots, slot_bytes, memory)?;
            state_bytes = (slots + 1) * slot_bytes;
            memory = memory.map(|bytes| bytes.saturating_sub(state_bytes));
            max_batch_size = max_batch_size.min((slots - StateConfig::SPARE_SLOTS) / StateConfig::SLOTS_PER_SEQUENCE);
            if max_batch_size < steps.sequences - 1 {
                tracing::warn!(
                    "max_batch_size is lowered to the {max_batch_size} sequences whose recurrent state fits in memory"
                );
            }
            tracing::info!("recurrent state: {slots} slots of {:.1} MiB", slot_bytes as f64 / f64::from(1 << 20));
            let exported_blocks = slot_bytes.div_ceil(bytes_in_all_groups(kv_type.exchanged())?);
            states = Some(StateConfig { slots, interval_blocks, exported_blocks });
        }
        let blocks_per_group = blocks_within(memory)?;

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
            cache_bytes: (blocks_per_group + 1).saturating_mul(block_bytes) + state_bytes,
            scheduler: SchedulerConfig {
                max_batch_size: max_batch_size.min(max_num_tokens),
                max_num_tokens,
                max_adapters: config.max_adapters(),
                keeps_images_whole: false,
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
                states,
            },
        })
    }
}

/// The size of the pool of states: enough for this many sequences and snapshots, as far as its share of the `memory` goes.
fn state_slots(
    config: &EngineConfig,
    sequences: usize,
    snapshots: usize,
    slot_bytes: usize,
    memory: Option<usize>,
) -> Result<usize, StartError> {
    let for_drafts = config.max_draft_len().unwrap_or(0).saturating_mul(sequences.min(config.cheap_rows));
    let for_sequences = sequences * StateConfig::SLOTS_PER_SEQUENCE + StateConfig::SPARE_SLOTS;
    let wanted = for_sequences.saturating_add(for_drafts).saturating_add(snapshots).min(i32::MAX as usize);
    // One extra slot is reserved for health probes.
    let affordable =
        memory.map_or(usize::MAX, |bytes| ((bytes as f64 * MAX_STATE_SHARE) as usize / slot_bytes).saturating_sub(1));
    if affordable < StateConfig::SLOTS_PER_SEQUENCE + StateConfig::SPARE_SLOTS {
        let message = format!("the weights leave no memory for recurrent states, of {} MiB each", slot_bytes >> 20);
        return Err(StartError::Config(message));
    }
    Ok(wanted.min(affordable))
}

/// The pool's size. Each of these blocks is room for `block_size` tokens in every layer, and takes `block_bytes` of the `memory`.
fn blocks_per_group(
    config: &EngineConfig,
    context: usize,
    block_size: usize,
    layout: &CacheLayout,
    block_bytes: usize,
    memory: Option<usize>,
) -> Result<usize, StartError> {
    // One extra block is reserved for health probes.
    let affordable = memory.map_or(usize::MAX, |bytes| (bytes / block_bytes).saturating_sub(1));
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
    // The CPU reports half of the remaining memory as spare, so twice `affordable` is all of it. With a larger pool,
    // the process would be killed as the pool filled.
    if blocks / 2 > affordable {
        let tokens = blocks.saturating_mul(block_size);
        let most = 2 * affordable * block_size;
        let message = format!("kv_cache_config.max_tokens asks for {tokens} tokens, but the memory left holds {most}");
        return Err(StartError::Config(message));
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states_take_at_most_half_of_the_memory() {
        let slots = |memory| state_slots(&EngineConfig::default(), 64, 100, 1000, memory);
        assert_eq!(slots(None).unwrap(), 2 * 64 + 2 + 100);
        // One more slot is kept for probes.
        assert_eq!(slots(Some(100_000)).unwrap(), 49);
        assert!(slots(Some(9000)).unwrap_err().to_string().contains("no memory for recurrent states"));
    }
}
