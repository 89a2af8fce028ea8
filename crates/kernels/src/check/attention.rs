//! Checks attention alone, over sequences that share a prefix, with queries, keys and values that every device
//! represents exactly.
//!
//! The device and the reference then round the cache alike, so the tolerance can be tight even for an 8-bit cache.

use fastrand::Rng;

use super::quantized::tolerance;
use super::{Finding, deviation, exact_matrix, random};
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, Heads, Input, KvGroups, KvIntegers, KvLayout, KvScales,
    Operation, Reference, Sequence, StepLimits,
};

/// The distinct rows of queries, keys and values.
const TOKENS: usize = 101;
const BLOCK: usize = KvLayout::TOKEN_GRANULE;

/// Checks attention over a pool of these integers. There are no findings for a device that cannot keep them.
pub fn integer_kv<D: Device>(device: &mut D, integers: KvIntegers) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::IntegerKv) {
        return Ok(Vec::new());
    }
    let scene = Scene {
        heads: Heads { query: 2, kv: 1, dim: 64 },
        kv: (Dtype::F16, Some(integers)),
        fp8: None,
        window: None,
        prefix: 256,
        steps: vec![vec![7, 1], vec![1, 1]],
        shares_blocks: true,
        moves_blocks: false,
    };
    Ok(vec![Finding { name: format!("attention on {integers} KV"), error: scene.error(device)?, tolerance: TOLERANCE }])
}

/// Checks attention over a pool in FP8, and over one in `kv` beside it, for heads of this width. A prompt and a single token
/// each follow a `prefix` of whole blocks. There are no findings for a device that cannot keep FP8.
pub fn fp8_kv<D: Device>(device: &mut D, kv: Dtype, dim: usize, prefix: usize) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::Fp8Kv) {
        return Ok(Vec::new());
    }
    // The largest values saturate. Neither scale is a power of two, since that could hide a missing multiplication by
    // the scale.
    let scales = KvScales { key: 0.007, value: 0.004 };
    let check = |fp8: Option<KvScales>| {
        let scene = Scene {
            heads: Heads { query: 4, kv: 1, dim },
            kv: (kv, None),
            fp8,
            window: None,
            prefix,
            steps: vec![vec![17, 1]],
            shares_blocks: true,
            moves_blocks: fp8.is_some(),
        };
        let name = if fp8.is_some() { "attention on fp8 KV" } else { "attention after a prefix" };
        Ok(Finding { name: name.into(), error: scene.error(device)?, tolerance: tolerance::<D>().max(TOLERANCE) })
    };
    [Some(scales), None].into_iter().map(check).collect()
}

/// The reference does not round queries and weights to 16 bits.
const TOLERANCE: f32 = 1e-3;

#[derive(Clone, Debug)]
struct Scene {
    heads: Heads,
    kv: (Dtype, Option<KvIntegers>),
    /// If set, the pool holds FP8 instead.
    fp8: Option<KvScales>,
    window: Option<usize>,
    /// The length of the prefix that all sequences share. It fills whole blocks, and is only stored in the cache.
    prefix: usize,
    /// For each step after the prefix, how many new tokens each sequence has. No count is 0.
    steps: Vec<Vec<usize>>,
    /// Whether the prefix is stored once, or else for each sequence.
    shares_blocks: bool,
    /// Whether the prefix's blocks are then exported, wiped and imported.
    moves_blocks: bool,
}

impl Scene {
    fn error<D: Device>(&self, device: &mut D) -> Result<f32, DeviceError> {
        let expected = self.run(&mut Reference::rounding_like(device))?;
        Ok(deviation(&self.run(device)?.concat(), &expected.concat()))
    }

    /// Gives each sequence's outputs.
    fn run<D: Device>(&self, device: &mut D) -> Result<Vec<Vec<f32>>, DeviceError> {
        let Self { heads, prefix, kv: (dtype, integers), .. } = *self;
        let rng = &mut Rng::with_seed(6);
        let sequences = self.steps[0].len();
        let own_tokens: usize = self.steps.iter().flatten().sum();
        let context = prefix + own_tokens;
        let rows = sequences * prefix + own_tokens;
        let blocks = sequences * context.div_ceil(BLOCK);

        let table = exact_matrix(device, &random(rng, TOKENS * heads.qkv_width(), 2.0), heads.qkv_width())?;
        let frequencies = device.load_vector(&vec![0.0; heads.dim / 2])?;
        let sinks = Some(device.load_vector(&random(rng, heads.query, 3.0))?);
        let options = AttentionOptions { window: self.window, sinks };
        let layout = KvLayout { layers: 1, heads, blocks, tokens_per_block: BLOCK, dtype };
        let groups = KvGroups::new(vec![layout])?.with_integers(integers).with_fp8(self.fp8.is_some())?;
        let mut kv = device.alloc_kv_groups(&groups)?;
        if let Some(scales) = self.fp8 {
            device.set_kv_scales(&mut kv, 0, scales);
        }
        device.reserve(StepLimits { rows, sequences, context, heads, hidden: 1, vocab: 1 })?;
        let mut qkv = device.alloc_buffer(rows, heads.qkv_width())?;
        let mut angles = device.alloc_buffer(rows, heads.dim)?;
        let mut out = device.alloc_buffer(rows, heads.query * heads.dim)?;

        let prefix_step = vec![prefix; if self.shares_blocks { 1 } else { sequences }];
        let mut starts = vec![0; sequences];
        let mut outputs = vec![Vec::new(); sequences];
        for (index, step) in [&prefix_step].into_iter().chain(&self.steps).enumerate() {
            device.begin(self.batch(&starts, step));
            device.embed(&table, &mut qkv);
            device.rope_angles(&frequencies, 1.0, &mut angles);
            device.rope_and_store(&mut qkv, &angles, &mut kv, 0);
            if index == 0 {
                if self.moves_blocks {
                    for block in 0..blocks as u32 {
                        let bytes = device.export_block(&kv, block)?;
                        device.import_block(&mut kv, block, &vec![0; bytes.len()])?;
                        device.import_block(&mut kv, block, &bytes)?;
                    }
                }
                starts.fill(prefix);
                continue;
            }
            device.attention(&qkv, &kv, 0, &options, &mut out);
            let mut values = device.read(&out)?.into_iter();
            for (sequence, &len) in step.iter().enumerate() {
                outputs[sequence].extend(values.by_ref().take(len * heads.query * heads.dim));
                starts[sequence] += len;
            }
        }
        Ok(outputs)
    }

    fn batch(&self, starts: &[usize], lens: &[usize]) -> Batch {
        let mut batch = Batch::default();
        for (sequence, (&start, &len)) in starts.iter().zip(lens).enumerate() {
            let owner = |position: usize| if position < self.prefix { 0 } else { sequence };
            let token = |position| Rng::with_seed((owner(position) << 32 | position) as u64).u32(..TOKENS as u32);
            batch.tokens.extend((start..start + len).map(|position| Input::Token(token(position))));
            let block_owner = |block: usize| if self.shares_blocks { owner(block * BLOCK) } else { sequence };
            let blocks =
                (0..(start + len).div_ceil(BLOCK)).map(|block| (block * starts.len() + block_owner(block)) as u32);
            batch.sequences.push(Sequence { start, len, blocks: blocks.collect() });
        }
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cpu, Isa};

    const KINDS: [(Dtype, Option<KvIntegers>); 4] = [
        (Dtype::F32, None),
        (Dtype::F16, None),
        (Dtype::F16, Some(KvIntegers::Int16)),
        (Dtype::F16, Some(KvIntegers::Int8)),
    ];

    fn cpu(isa: Isa, threads: usize) -> Cpu {
        Cpu::new(isa, threads.try_into().unwrap()).unwrap()
    }

    fn scenes(seed: u64) -> impl Iterator<Item = Scene> {
        let mut rng = Rng::with_seed(seed);
        KINDS.repeat(4).into_iter().map(move |kv| {
            let kv_heads = rng.usize(1..3);
            let sequences = rng.usize(2..6);
            let dim = rng.choice([2, 40, 64, 128, 256, 512]).unwrap();
            Scene {
                heads: Heads { query: kv_heads * rng.usize(1..5), kv: kv_heads, dim },
                kv,
                fp8: None,
                window: rng.choice([None, None, Some(1), Some(40), Some(300)]).unwrap(),
                prefix: rng.choice([32, 224, 256, 512, 544]).unwrap(),
                steps: (0..3).map(|_| (0..sequences).map(|_| rng.choice([1, 1, 2, 35]).unwrap()).collect()).collect(),
                shares_blocks: true,
                moves_blocks: true,
            }
        })
    }

    #[test]
    fn every_type_of_cache_matches_the_reference() {
        for scene in scenes(1) {
            let expected = scene.run(&mut Reference::default()).unwrap().concat();
            for isa in Isa::available() {
                let error = deviation(&scene.run(&mut cpu(isa, 2)).unwrap().concat(), &expected);
                assert!(error < TOLERANCE, "{}: {error} in {scene:?}", isa.name());
            }
        }
    }

    #[test]
    fn integers_lose_no_more_than_their_bits_imply() {
        for (scene, bound) in scenes(2).zip([0.0, 2e-3, 2e-3, 3e-2].repeat(4)) {
            let exact = Scene { kv: KINDS[0], ..scene.clone() };
            let [got, expected] = [&scene, &exact].map(|scene| scene.run(&mut cpu(Isa::available()[0], 1)).unwrap());
            let error = deviation(&got.concat(), &expected.concat());
            assert!(error <= bound, "{error} in {scene:?}");
        }
    }

    #[test]
    fn sharing_chunking_moving_and_threads_change_no_bit() {
        for scene in scenes(3) {
            let totals = (0..scene.steps[0].len()).map(|sequence| scene.steps.iter().map(|step| step[sequence]).sum());
            let alone =
                Scene { steps: vec![totals.collect()], shares_blocks: false, moves_blocks: false, ..scene.clone() };
            for isa in Isa::available() {
                let expected = alone.run(&mut cpu(isa, 1)).unwrap();
                for threads in [1, 3, 40] {
                    assert!(scene.run(&mut cpu(isa, threads)).unwrap() == expected, "{}: {scene:?}", isa.name());
                }
            }
        }
    }
}
