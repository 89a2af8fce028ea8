//! Checks the operations of an encoder, and pooling, with inputs that every device represents exactly.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random};
use crate::{
    Batch, BidirectionalAttention, Device, DeviceError, Dtype, Heads, Input, LayerNorm, Operation, Reduction,
    Reference, RowPool, Sequence, StepLimits,
};

/// The rows of the table that [`Device::add_table_rows`] is checked with.
const TABLE_ROWS: usize = 5;

/// The name of an operation, and its result.
type Output = (&'static str, Vec<f32>);

/// Checks the encoder operations in one step, whose sequences have these lengths.
pub fn encoder<D: Device>(
    device: &mut D,
    shape: BidirectionalAttention,
    lens: &[usize],
) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::Encoder) || !device.supports(Operation::Pooling) {
        return Ok(Vec::new());
    }
    let expected = run(&mut Reference::rounding_like(device), shape, lens)?;
    let got = run(device, shape, lens)?;
    // No weights are multiplied here, so what is left is the rounding of activations.
    let tolerance = if D::ACTIVATIONS == Dtype::F32 { 1e-4 } else { 3e-2 };
    let compare = |((name, got), (_, expected)): (&Output, &Output)| Finding {
        name: (*name).into(),
        error: deviation(got, expected),
        tolerance,
    };
    Ok(got.iter().zip(&expected).map(compare).collect())
}

/// Runs `encoder` for each head width that a device may have a kernel for, with and without a window. It takes
/// milliseconds.
pub fn encoders<D: Device>(device: &mut D) -> Result<Vec<Finding>, DeviceError> {
    let mut findings = Vec::new();
    for (heads, dim, radius) in [(3, 24, None), (1, 64, Some(9)), (1, 128, None)] {
        findings.extend(encoder(device, BidirectionalAttention { heads, dim, radius }, &[37, 1, 3])?);
    }
    Ok(findings)
}

fn run<D: Device>(device: &mut D, shape: BidirectionalAttention, lens: &[usize]) -> Result<Vec<Output>, DeviceError> {
    let rng = &mut Rng::with_seed(9);
    let rows = lens.iter().sum();
    let width = shape.width();
    let heads = Heads { query: shape.heads, kv: shape.heads, dim: shape.dim };
    device.reserve(StepLimits { rows, sequences: lens.len(), context: rows, heads, hidden: width, vocab: rows })?;
    let batch = Batch {
        tokens: (0..rows as u32).map(Input::Token).collect(),
        sequences: lens.iter().map(|&len| Sequence { start: 0, len, blocks: Vec::new() }).collect(),
        picks: Vec::new(),
    };
    let mut pools = Vec::new();
    for rows in batch.row_ranges() {
        let reductions = [Reduction::Mean, Reduction::WeightedMean { first_weight: 3 }, Reduction::Max];
        pools.extend(reductions.map(|reduction| RowPool { rows: rows.clone(), reduction }));
    }
    device.begin(batch);

    // A device may only queue its operations, so every table is kept until the end.
    let mut input = |width: usize| {
        let table = exact_matrix(device, &random(rng, rows * width, 3.0), width)?;
        let mut buffer = device.alloc_buffer(rows, width)?;
        device.embed(&table, &mut buffer);
        Ok::<_, DeviceError>((buffer, table))
    };
    let (qkv, _qkv_table) = input(3 * width)?;
    let (mut x, _x_table) = input(width)?;
    let (ups, _ups_table) = input(width)?;
    let mut out = device.alloc_buffer(rows, width)?;
    let mut results = Vec::new();

    device.bidirectional_attention(&qkv, shape, &mut out);
    results.push(("bidirectional_attention", device.read(&out)?));

    // The table has only positive numbers, so the rows then have a mean for the norm to take away.
    let table = device.load_vector(&Vec::from_iter(random(rng, TABLE_ROWS * width, 3.0).into_iter().map(f32::abs)))?;
    device.add_table_rows(&table, &Vec::from_iter((0..rows).map(|_| rng.u32(..TABLE_ROWS as u32))), &mut x);
    results.push(("add_table_rows", device.read(&x)?));

    let weight = device.load_vector(&random(rng, width, 4.0))?;
    let norm = LayerNorm { weight, bias: device.load_vector(&random(rng, width, 1.0))?, eps: 0.3 };
    device.layer_norm(&x, &norm, &mut out);
    results.push(("layer_norm", device.read(&out)?));

    device.gelu(&mut out, None);
    device.gelu(&mut x, Some(&ups));
    results.push(("gelu", device.read(&out)?));
    results.push(("gated gelu", device.read(&x)?));
    results.push(("pool_rows", device.pool_rows(&ups, &pools)?));
    Ok(results)
}
