//! The operations of a vision encoder, and those that bring its outputs into a decoder.

use fastrand::Rng;

use super::{Finding, deviation, random};
use crate::{
    AttentionOptions, Batch, BidirectionalAttention, Device, DeviceError, Dtype, Heads, Input, KvLayout, Operation,
    Reference, RowCopy, Sequence, StepLimits, Write,
};

/// The lengths of the step's two sequences.
const LENS: [usize; 2] = [6, 42];
const ROWS: usize = LENS[0] + LENS[1];

/// The name of an operation, and its result.
type Output = (&'static str, Vec<f32>);

/// Checks them on buffers of this width. It takes milliseconds.
pub fn vision<D: Device>(device: &mut D, kv: Dtype, width: usize) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::Vision) {
        return Ok(Vec::new());
    }
    let expected = run(&mut Reference::rounding_like(device), kv, width)?;
    let got = run(device, kv, width)?;
    let compare = |((name, got), (_, expected)): (&Output, &Output)| {
        let tolerance = match D::ACTIVATIONS {
            // A key that differs in its last bit may round the other way in the cache.
            Dtype::F32 if *name == "image_attention" && kv != Dtype::F32 => 2e-3,
            Dtype::F32 => 1e-4,
            _ => 3e-2,
        };
        Finding { name: (*name).into(), error: deviation(got, expected), tolerance }
    };
    Ok(got.iter().zip(&expected).map(compare).collect())
}

/// A buffer of this many rows, which `write_rows` has filled in two parts.
fn random_buffer<D: Device>(
    device: &mut D,
    rng: &mut Rng,
    rows: usize,
    width: usize,
) -> Result<D::Buffer, DeviceError> {
    let mut buffer = device.alloc_buffer(rows, width)?;
    device.write_rows(&random(rng, (rows - 5) * width, 2.0), 5, &mut buffer);
    device.write_rows(&random(rng, 5 * width, 2.0), 0, &mut buffer);
    Ok(buffer)
}

fn run<D: Device>(device: &mut D, kv: Dtype, width: usize) -> Result<Vec<Output>, DeviceError> {
    let rng = &mut Rng::with_seed(25);
    let heads = Heads { query: 2, kv: 1, dim: 64 };
    device.reserve(StepLimits { rows: ROWS, sequences: 2, context: ROWS, heads, hidden: width, vocab: 1 })?;
    device.begin(Batch {
        tokens: vec![Input::Token(0); ROWS],
        sequences: vec![
            Sequence { start: 0, len: LENS[0], blocks: vec![2] },
            Sequence { start: 0, len: LENS[1], blocks: vec![1, 0] },
        ],
        picks: Vec::new(),
    });
    let mut results = row_operations(device, rng, width)?;
    results.extend(decoder_attention(device, rng, heads, kv)?);

    // The step's rows end a longer sequence.
    let shape = BidirectionalAttention { heads: 2, dim: 24, radius: None };
    let first_query = BidirectionalAttention::PART_GRANULE;
    let qkv = random_buffer(device, rng, first_query + ROWS, 3 * shape.width())?;
    let mut out = device.alloc_buffer(ROWS, shape.width())?;
    device.bidirectional_attention_of_part(&qkv, shape, first_query, first_query + ROWS, &mut out);
    results.push(("bidirectional_attention_of_part", device.read(&out)?));
    Ok(results)
}

fn row_operations<D: Device>(device: &mut D, rng: &mut Rng, width: usize) -> Result<Vec<Output>, DeviceError> {
    let mut x = random_buffer(device, rng, ROWS, width)?;
    let mut wide = random_buffer(device, rng, ROWS, 3 * width)?;
    let mut results = vec![("write_rows", device.read(&x)?)];
    device.copy_rows(&x, RowCopy { from: 2, to: 7, rows: 11, write: Write::Add }, &mut wide);
    device.copy_rows(&x, RowCopy { from: 9, to: 30, rows: 2, write: Write::Replace }, &mut wide);
    results.push(("copy_rows", device.read(&wide)?));
    device.clamp(&x, [-0.5, 1.25], width, &mut wide);
    results.push(("clamp", device.read(&wide)?));
    device.gelu_tanh(&mut x);
    results.push(("gelu_tanh", device.read(&x)?));
    Ok(results)
}

/// Checks M-RoPE, and then bidirectional attention within three images, with and without a window.
fn decoder_attention<D: Device>(
    device: &mut D,
    rng: &mut Rng,
    heads: Heads,
    dtype: Dtype,
) -> Result<Vec<Output>, DeviceError> {
    let pairs = heads.dim / 2;
    let frequencies = device.load_vector(&random(rng, pairs, 1.0))?;
    let axes = device.load_vector(&Vec::from_iter((0..pairs).map(|pair| (pair % 3) as f32)))?;
    let positions = Vec::from_iter((0..ROWS).map(|_| [(); 3].map(|()| rng.u32(..100))));
    let mut angles = device.alloc_buffer(ROWS, heads.dim)?;
    device.axial_rope_angles(&frequencies, &axes, &positions, 1.0, &mut angles);
    let mut results = vec![("axial_rope_angles", device.read(&angles)?)];

    let layout = KvLayout { layers: 1, heads, blocks: 3, tokens_per_block: KvLayout::TOKEN_GRANULE, dtype };
    let mut kv = device.alloc_kv(layout)?;
    let mut qkv = random_buffer(device, rng, ROWS, heads.qkv_width())?;
    let mut out = device.alloc_buffer(ROWS, heads.query_width())?;
    device.begin_images(&[1..5, 8..11, 11..46]);
    device.rope_and_store(&mut qkv, &angles, &mut kv, 0);
    for window in [None, Some(7)] {
        device.image_attention(&qkv, &kv, 0, &AttentionOptions { window, sinks: None }, &mut out);
        results.push(("image_attention", device.read(&out)?));
    }
    Ok(results)
}
