//! Linear layers with LoRA adapters, in a step whose sequences have different ones.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random};
use crate::{
    Activation, AdaptedLayer, AdapterLimits, Batch, Device, DeviceError, Dtype, Gate, Heads, Input, LowRankTerm,
    LowRankUpdate, Operation, Reference, Sequence, StepLimits, Write,
};

/// The rank of the adapter in each slot. The second is DoRA, and the last changes only one module of each layer.
const RANKS: [usize; 3] = [16, 5, 19];

/// Checks a plain layer, one that adds to its output, and a gated one. Each has `inputs` columns and gives `width`.
///
/// `sequences` are the length and the slot of each. There are three slots.
pub fn adapters<D: Device>(
    device: &mut D,
    [inputs, width]: [usize; 2],
    sequences: &[(usize, Option<usize>)],
) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::Adapters) {
        return Ok(Vec::new());
    }
    let expected = adapted_outputs(&mut Reference::rounding_like(device), [inputs, width], sequences)?;
    let got = adapted_outputs(device, [inputs, width], sequences)?;
    // The reference rounds neither an adapter's weights nor the two products.
    let tolerance = match (D::ACTIVATIONS, device.precision()) {
        (Dtype::F32, Dtype::F32) => 1e-4,
        (Dtype::F32, _) => 3e-3,
        _ => 5e-2,
    };
    let compare = |(got, expected): (&Vec<f32>, &Vec<f32>)| Finding {
        name: "adapted_linear".into(),
        error: deviation(got, expected),
        tolerance,
    };
    Ok(got.iter().zip(&expected).map(compare).collect())
}

/// Runs `adapters` at a width that is a multiple of the vector size and at one that is not, in a prefill and in a
/// decoding step. It takes milliseconds.
pub fn mixed_adapters<D: Device>(device: &mut D) -> Result<Vec<Finding>, DeviceError> {
    let mut findings =
        adapters(device, [72, 40], &[(3, Some(1)), (2, None), (18, Some(0)), (1, Some(2)), (2, Some(1))])?;
    findings.extend(adapters(device, [19, 35], &[(1, Some(2)), (1, None), (1, Some(1))])?);
    Ok(findings)
}

/// The rows of each layer's output.
fn adapted_outputs<D: Device>(
    device: &mut D,
    [inputs, width]: [usize; 2],
    sequences: &[(usize, Option<usize>)],
) -> Result<Vec<Vec<f32>>, DeviceError> {
    let rng = &mut Rng::with_seed(25);
    let rows = sequences.iter().map(|&(len, _)| len).sum::<usize>();
    // A device may fill a step up to a round number of rows.
    let room = rows.next_power_of_two();
    let plain = AdaptedLayer { inputs, outputs: width, gate: None, terms: 3 };
    let gated = AdaptedLayer { outputs: 2 * width, gate: Some(Activation::Gate(Gate::SwiGlu)), ..plain };
    let layers = [(plain, Write::Replace), (plain, Write::Add), (gated, Write::Replace)];
    let heads = Heads { query: 1, kv: 1, dim: 8 };
    device.reserve(StepLimits {
        rows: room,
        sequences: sequences.len(),
        context: rows,
        heads,
        hidden: inputs,
        vocab: rows,
    })?;
    let limits =
        AdapterLimits { rows: room, slots: RANKS.len(), max_rank: 19, layers: layers.map(|(layer, _)| layer).into() };
    device.reserve_adapters(&limits)?;
    for slot in 0..RANKS.len() {
        let updates = layers.map(|(layer, _)| random_update(rng, layer, slot));
        device.load_adapter(slot, &|layer| Some(updates[layer].clone()))?;
    }

    let x_table = exact_matrix(device, &random(rng, rows * inputs, 1.0), inputs)?;
    let residual_table = exact_matrix(device, &random(rng, rows * width, 1.0), width)?;
    let mut x = device.alloc_buffer(room, inputs)?;
    let mut out = device.alloc_buffer(room, width)?;
    device.begin(Batch {
        tokens: (0..rows as u32).map(Input::Token).collect(),
        sequences: sequences.iter().map(|&(len, _)| Sequence { start: 0, len, blocks: Vec::new() }).collect(),
        picks: Vec::new(),
    });
    device.begin_adapters(&Vec::from_iter(sequences.iter().map(|&(_, slot)| slot)));
    device.embed(&x_table, &mut x);
    let mut results = Vec::new();
    for (index, (layer, write)) in layers.into_iter().enumerate() {
        let matrix = exact_matrix(device, &random(rng, layer.outputs * inputs, 2.0 / (inputs as f32).sqrt()), inputs)?;
        device.embed(&residual_table, &mut out);
        device.adapted_linear(&x, &matrix, index, write, &mut out);
        results.push(device.read(&out)?);
    }
    Ok(results)
}

/// A random update whose terms meet at unaligned columns.
fn random_update(rng: &mut Rng, layer: AdaptedLayer, slot: usize) -> LowRankUpdate {
    let rank = RANKS[slot];
    let bounds = [0, layer.outputs / 2 + 1, layer.outputs - 3, layer.outputs];
    let modules = if slot == 2 { 1..2 } else { 0..3 };
    let term = |module: usize| {
        let columns = bounds[module]..bounds[module + 1];
        let a = random(rng, rank * layer.inputs, 2.0 / (layer.inputs as f32).sqrt());
        let b = random(rng, columns.len() * rank, 2.0 / (rank as f32).sqrt());
        LowRankTerm { columns, rank, a, b }
    };
    let terms = modules.map(term).collect();
    let rescaled = if slot == 1 { layer.outputs } else { 0 };
    LowRankUpdate { terms, rescaling: (0..rescaled).map(|_| [0.5 + rng.f32(), rng.f32() - 0.5]).collect() }
}
