//! Checks latent attention, with queries and keys that every device represents exactly.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random};
use crate::{
    Batch, Device, DeviceError, Dtype, Heads, Input, KvGroups, KvLayout, Operation, Reference, Sequence, StepLimits,
};

/// The distinct rows of inputs.
const TOKENS: usize = 61;
const BLOCK: usize = KvLayout::TOKEN_GRANULE;

/// The shape of a check of latent attention.
#[derive(Clone, Copy, Debug)]
pub struct LatentShape {
    /// Query heads.
    pub heads: usize,
    /// The width of the latent.
    pub latent: usize,
    /// The width of the rope key.
    pub rope: usize,
    /// The tokens of the longer of two prompts.
    pub prompt: usize,
}

/// Checks a prefill and two later steps. There are no findings for a device that lacks latent attention.
pub fn latent<D: Device>(device: &mut D, kv: Dtype, shape: LatentShape) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::LatentAttention) {
        return Ok(Vec::new());
    }
    let expected = shape.run(&mut Reference::rounding_like(device), kv)?;
    let error = deviation(&shape.run(device, kv)?, &expected);
    let tolerance = if D::ACTIVATIONS == Dtype::F32 { 1e-3 } else { 3e-2 };
    Ok(vec![Finding { name: "latent attention".into(), error, tolerance }])
}

impl LatentShape {
    fn run<D: Device>(self, device: &mut D, dtype: Dtype) -> Result<Vec<f32>, DeviceError> {
        let Self { heads: query, latent, rope, prompt } = self;
        let rng = &mut Rng::with_seed(10);
        let heads = Heads { query, kv: 1, dim: latent + rope };
        let steps = [[prompt, 2], [3, 1], [1, 1]];
        let rows = prompt + 4;
        let blocks_each = rows.div_ceil(BLOCK);
        device.reserve(StepLimits { rows, sequences: 2, context: rows, heads, hidden: 1, vocab: 1 })?;
        let layout = KvLayout { layers: 2, heads, blocks: 2 * blocks_each, tokens_per_block: BLOCK, dtype };
        let mut kv = device.alloc_kv_groups(&KvGroups::new(vec![layout])?.with_latent(Some(latent))?)?;

        // These are the keys, the angles, the queries for the latent and the queries for the rope key.
        let mut inputs = Vec::new();
        for (width, limit) in [(heads.dim, 2.0), (rope, 0.8), (query * latent, 2.0), (query * rope, 2.0)] {
            let table = exact_matrix(device, &random(rng, TOKENS * width, limit), width)?;
            inputs.push((table, device.alloc_buffer(rows, width)?));
        }
        let mut out = device.alloc_buffer(rows, query * latent)?;

        let mut starts = [0; 2];
        let mut outputs = Vec::new();
        for lens in steps {
            let mut batch = Batch::default();
            for (sequence, len) in lens.into_iter().enumerate() {
                let start = starts[sequence];
                starts[sequence] += len;
                let blocks =
                    (0..(start + len).div_ceil(BLOCK)).map(|index| (2 * (blocks_each - 1 - index) + sequence) as u32);
                batch.tokens.extend((0..len).map(|_| Input::Token(rng.u32(..TOKENS as u32))));
                batch.sequences.push(Sequence { start, len, blocks: blocks.collect() });
            }
            device.begin(batch);
            for (table, buffer) in &mut inputs {
                device.embed(table, buffer);
            }
            let [keys, angles, latent_queries, rope_queries] = [0, 1, 2, 3].map(|index| &inputs[index].1);
            device.store_latent(keys, angles, &mut kv, 1);
            device.latent_attention([latent_queries, rope_queries], &kv, 1, 1.3 / (heads.dim as f32).sqrt(), &mut out);
            outputs.extend(device.read(&out)?);

            // The first block of the longer sequence is exported, wiped and imported.
            let block = 2 * (blocks_each as u32 - 1);
            let bytes = device.export_group_block(&kv, 0, block)?;
            device.import_block(&mut kv, block, &vec![0; bytes.len()])?;
            device.import_block(&mut kv, block, &bytes)?;
        }
        Ok(outputs)
    }
}
