//! Runs one step of an embedding model or a reranker on a device, which it owns.

use hilt_kernels::{
    Batch, Device, DeviceError, Input, KvGroups, KvLayout, Operation, Reduction, RowPool, Sequence, StepLimits,
};

use crate::engine::require_operations;
use crate::error::StartError;
use crate::model::{Backbone, Checkpoint, Decoder, Encoder, PoolingHead, PoolingModel, Workspace};
use crate::{EngineConfig, PoolingInput};

const BLOCK_TOKENS: usize = KvLayout::TOKEN_GRANULE;

pub(super) struct PoolingRunner<D: Device> {
    pub(super) device: D,
    pub(super) head: PoolingHead,
    backbone: LoadedBackbone<D>,
}

#[expect(clippy::large_enum_variant, reason = "an engine has only one")]
enum LoadedBackbone<D: Device> {
    Encoder(Encoder<D>),
    /// Its KV pool has one layer, with room for one step.
    Decoder(Decoder<D>, Workspace<D>, D::KvCache),
}

impl<D: Device> PoolingRunner<D> {
    pub(super) fn load(
        mut device: D,
        model: &mut PoolingModel,
        limits: StepLimits,
        config: &EngineConfig,
    ) -> Result<Self, StartError> {
        let checkpoint = model.open()?.reporting_to(config.load_progress.as_ref());
        check_operations(&device, &model.backbone, &checkpoint)?;
        let head = model.load_head(&checkpoint, config.answer_tokens)?;
        let backbone = match &model.backbone {
            Backbone::Encoder(spec) => {
                LoadedBackbone::Encoder(Encoder::load(&mut device, spec, &checkpoint, config.quantization, limits)?)
            }
            Backbone::Decoder(spec) => {
                let decoder = Decoder::load_backbone(&mut device, spec, &checkpoint, config.quantization)?;
                let workspace = decoder.alloc_workspace(&mut device, limits)?;
                LoadedBackbone::Decoder(decoder, workspace, alloc_kv(&mut device, limits, config)?)
            }
        };
        Ok(Self { device, head, backbone })
    }

    /// Gives the vector of each input.
    pub(super) fn run(
        &mut self,
        inputs: &[&PoolingInput],
        between_layers: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let Self { device, head, backbone } = self;
        let (hidden, pools) = match backbone {
            LoadedBackbone::Encoder(encoder) => {
                let mut pools = pools_in_step(head, inputs, &vec![0; inputs.len()]);
                let kept_rows = head.needs_one_row().then(|| Vec::from_iter(pools.iter().map(|pool| pool.rows.start)));
                if kept_rows.is_some() {
                    pools = (0..inputs.len())
                        .map(|row| RowPool { rows: row..row + 1, reduction: Reduction::Mean })
                        .collect();
                }
                (encoder.encode(device, inputs, kept_rows.as_deref(), between_layers), pools)
            }
            LoadedBackbone::Decoder(decoder, workspace, kv) => {
                let batch = causal_batch(head, inputs);
                let starts: Vec<_> = batch.sequences.iter().map(|sequence| sequence.start).collect();
                (decoder.encode(device, batch, kv, workspace, between_layers), pools_in_step(head, inputs, &starts))
            }
        };
        let pooled = device.pool_rows(hidden, &pools)?;
        let of_inputs = pooled.chunks_exact(pooled.len() / inputs.len());
        Ok(inputs.iter().zip(of_inputs).map(|(input, pooled)| head.finish(input, pooled)).collect())
    }
}

/// The pooling ranges of all the inputs, as rows of the step. The step computes each input from its position in
/// `starts` on.
fn pools_in_step(head: &PoolingHead, inputs: &[&PoolingInput], starts: &[usize]) -> Vec<RowPool> {
    let mut pools = Vec::new();
    let mut first_row = 0;
    for (input, &start) in inputs.iter().zip(starts) {
        let row_of = |position: usize| first_row + position - start;
        pools.extend(
            head.pools(input).map(|pool| RowPool { rows: row_of(pool.rows.start)..row_of(pool.rows.end), ..pool }),
        );
        first_row += input.tokens.len() - start;
    }
    pools
}

/// Builds a decoder's batch. An input that has a common prefix with the previous input shares its blocks, as long as
/// none of those tokens is pooled. So a reranker computes its instruction and its query only once per step.
fn causal_batch(head: &PoolingHead, inputs: &[&PoolingInput]) -> Batch {
    let mut batch = Batch::default();
    let mut free_blocks = 0..;
    let mut previous: &[u32] = &[];
    for input in inputs {
        let first_pooled = head.pools(input).map(|pool| pool.rows.start).min().unwrap_or(0);
        let common = input.tokens[..first_pooled].iter().zip(previous).take_while(|(own, other)| own == other).count();
        let shared_blocks = common / BLOCK_TOKENS;
        let mut blocks = batch.sequences.last().map_or_else(Vec::new, |last| last.blocks[..shared_blocks].to_vec());
        blocks.extend(free_blocks.by_ref().take(input.tokens.len().div_ceil(BLOCK_TOKENS) - shared_blocks));

        let start = shared_blocks * BLOCK_TOKENS;
        batch.tokens.extend(input.tokens[start..].iter().copied().map(Input::Token));
        batch.sequences.push(Sequence { start, len: input.tokens.len() - start, blocks });
        previous = &input.tokens;
    }
    batch
}

fn alloc_kv<D: Device>(device: &mut D, limits: StepLimits, config: &EngineConfig) -> Result<D::KvCache, DeviceError> {
    // Each sequence may leave most of its last block empty.
    let blocks = limits.rows / BLOCK_TOKENS + limits.sequences;
    let layout =
        KvLayout { layers: 1, heads: limits.heads, blocks, tokens_per_block: BLOCK_TOKENS, dtype: config.kv_dtype };
    match config.kv_integers {
        integers @ Some(_) => device.alloc_kv_groups(&KvGroups::new(vec![layout])?.with_integers(integers)),
        None => device.alloc_kv(layout),
    }
}

/// Refuses a model that needs an operation which the device lacks, before any weights are read.
fn check_operations(device: &impl Device, backbone: &Backbone, checkpoint: &Checkpoint) -> Result<(), DeviceError> {
    let mut needs = match backbone {
        Backbone::Encoder(_) => {
            let operations = [Operation::Encoder, Operation::Elementwise, Operation::SharedKv, Operation::DraftHead];
            operations.map(|operation| (operation, "it is an encoder")).into()
        }
        Backbone::Decoder(spec) => Vec::from_iter(spec.required_operations()),
    };
    needs.push((Operation::Pooling, "it gives embeddings or scores"));
    needs.extend(checkpoint.has_encoded_weights().then_some((Operation::EncodedWeights, "its weights are quantized")));
    require_operations(device, needs)
}
