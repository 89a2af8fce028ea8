//! Layers in FP8 whose inputs are rounded by the operation before them.
//!
//! In a chain of operations, a difference in the last bit can flip a rounding to FP8, so the reference could only be
//! matched loosely. Instead the device runs the chain twice and the results are compared. The second time, every buffer
//! is read before its layer, which forces the layer to round its inputs itself. That is the path which
//! [`super::encoded`] compares with the reference.

use fastrand::Rng;

use super::trial::random_matrix;
use super::{Finding, deviation, exact_matrix, random};
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, Expert, Format, Gate, Heads, Input, KvLayout, Quantization,
    Routing, Sequence, StepLimits, Write,
};

const HIDDEN: usize = 160;
/// The gated rows end in half a group.
const INTERMEDIATE: usize = 192;
/// A norm uses one scale per row, so the two paths may round a row's smallest numbers differently.
const TOLERANCE: f32 = 1e-2;

/// Checks steps in which one sequence has each of these numbers of new tokens. There are no findings for a device that does not
/// multiply in FP8.
pub fn fp8_inputs<D: Device>(
    device: &mut D,
    kv: Dtype,
    dim: usize,
    steps: &[usize],
) -> Result<Vec<Finding>, DeviceError> {
    if !device.rounding().multiplies_in_fp8 {
        return Ok(Vec::new());
    }
    let heads = Heads { query: 2, kv: 1, dim };
    let fused = run(device, kv, heads, steps, false)?;
    let apart = run(device, kv, heads, steps, true)?;
    let names = ["fp8 after a norm", "fp8 after attention", "fp8 after a gate", "fp8 in experts"];
    let finding = |(name, (fused, apart)): (&str, (Vec<f32>, Vec<f32>))| Finding {
        name: name.into(),
        error: deviation(&fused, &apart),
        tolerance: TOLERANCE,
    };
    Ok(names.into_iter().zip(fused.into_iter().zip(apart)).map(finding).collect())
}

/// Gives the outputs of each chain, over all the steps.
fn run<D: Device>(
    device: &mut D,
    dtype: Dtype,
    heads: Heads,
    steps: &[usize],
    reads_inputs: bool,
) -> Result<[Vec<f32>; 4], DeviceError> {
    const BLOCK: usize = KvLayout::TOKEN_GRANULE;
    let rng = &mut Rng::with_seed(12);
    let context: usize = steps.iter().sum();
    // Rows differ in size, so that a scale from the wrong row shows.
    let mut table = |width: usize| {
        let rows = (0..context).flat_map(|row| random(rng, width, 0.25 * (1 << (row % 4)) as f32));
        exact_matrix(device, &Vec::from_iter(rows), width)
    };
    let tables = [table(HIDDEN)?, table(heads.qkv_width())?];
    let weights = (Format::Float(Dtype::Bf16), Quantization::Fp8);
    let to_out = random_matrix(device, rng, weights, (HIDDEN, heads.query_width()), None)?;
    let after_norm = random_matrix(device, rng, weights, (HIDDEN, HIDDEN), None)?;
    let mut load_mlp = || -> Result<_, DeviceError> {
        let rng = &mut Rng::with_seed(13);
        let gate_up = random_matrix(device, rng, weights, (2 * INTERMEDIATE, HIDDEN), Some(Gate::SwiGlu))?;
        Ok(Expert { gate_up, down: random_matrix(device, rng, weights, (HIDDEN, INTERMEDIATE), None)? })
    };
    let mlp = load_mlp()?;
    // Both experts are copies of this MLP, so a row gets the same result whichever it chooses.
    let experts = vec![load_mlp()?, load_mlp()?];
    let experts = device.group_experts(experts, Routing { top_k: 1, normalize: true })?;
    let router = exact_matrix(device, &random(rng, 2 * context, 1.0), 2)?;
    let norm = device.load_vector(&random(rng, HIDDEN, 2.0))?;
    let frequencies = device.load_vector(&vec![0.0; heads.dim / 2])?;

    let blocks = context.div_ceil(BLOCK);
    let mut kv = device.alloc_kv(KvLayout { layers: 1, heads, blocks, tokens_per_block: BLOCK, dtype })?;
    device.reserve(StepLimits { rows: context, sequences: 1, context, heads, hidden: 1, vocab: 1 })?;
    let mut buffer = |width| device.alloc_buffer(context, width);
    let mut x = buffer(HIDDEN)?;
    let mut normed = buffer(HIDDEN)?;
    let mut qkv = buffer(heads.qkv_width())?;
    let mut angles = buffer(heads.dim)?;
    let mut attended = buffer(heads.query_width())?;
    let mut gated = buffer(INTERMEDIATE)?;
    let mut scores = buffer(2)?;
    let mut out = buffer(HIDDEN)?;

    let finish = |device: &mut D, inputs: &mut D::Buffer, matrix: &D::Matrix, out: &mut D::Buffer| {
        if reads_inputs {
            device.read(inputs)?;
        }
        device.linear(inputs, matrix, Write::Replace, out);
        device.discard(inputs);
        device.read(out)
    };
    let mut outputs: [Vec<f32>; 4] = Default::default();
    let mut start = 0;
    for &len in steps {
        let tokens = (start..start + len).map(|token| Input::Token(token as u32)).collect();
        let sequences = vec![Sequence { start, len, blocks: (0..blocks as u32).collect() }];
        device.begin(Batch { tokens, sequences, picks: Vec::new() });
        start += len;

        device.embed(&tables[0], &mut x);
        device.rms_norm(&x, &norm, 1e-5, &mut normed);
        outputs[0].extend(finish(device, &mut normed, &after_norm, &mut out)?);

        device.embed(&tables[1], &mut qkv);
        device.rope_angles(&frequencies, 1.0, &mut angles);
        device.rope_and_store(&mut qkv, &angles, &mut kv, 0);
        device.attention(&qkv, &kv, 0, &AttentionOptions::PLAIN, &mut attended);
        outputs[1].extend(finish(device, &mut attended, &to_out, &mut out)?);

        device.linear(&x, &mlp.gate_up, Write::Replace, &mut gated);
        let dense = finish(device, &mut gated, &mlp.down, &mut out)?;
        outputs[2].extend(&dense);

        // The buffer between an expert's two layers cannot be read, so the dense layers' outputs stand in for the
        // experts'.
        if reads_inputs {
            outputs[3].extend(dense);
            continue;
        }
        device.embed(&router, &mut scores);
        device.clear(&mut out);
        device.mix_experts(&x, &scores, &experts, &mut out);
        outputs[3].extend(device.read(&out)?);
    }
    Ok(outputs)
}
