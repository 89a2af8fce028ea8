//! Checks that connected devices can reach each other, and agree with one that has the whole of a table.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random, results};
use crate::{Batch, Device, DeviceError, Dtype, Heads, Input, Pick, Rank, Reference, Select, Sequence, StepLimits};

/// The table's size, which no usual number of ranks divides.
const TOKENS: usize = 67;
const WIDTH: usize = 72;

/// Every rank must call this at once, each on its own thread. It takes milliseconds.
pub fn collectives<D: Device>(device: &mut D, rank: Rank) -> Result<Vec<Finding>, DeviceError> {
    let expected = outputs(&mut Reference::rounding_like(device), Rank::ALONE)?;
    let got = outputs(device, rank)?;
    let tolerance = if D::ACTIVATIONS == Dtype::F32 { 1e-4 } else { 2e-2 };
    let compare = |(name, index): (&str, usize)| Finding {
        name: name.into(),
        error: deviation(&got[index], &expected[index]),
        tolerance,
    };
    Ok([("all-reduce", 0), ("all-gather", 1)].map(compare).into())
}

/// The embedding of each token, and its logprob after the one before it.
fn outputs<D: Device>(device: &mut D, rank: Rank) -> Result<[Vec<f32>; 2], DeviceError> {
    let rows = TOKENS.next_power_of_two();
    let heads = Heads { query: 1, kv: 1, dim: 8 };
    device.reserve(StepLimits { rows, sequences: 1, context: rows, heads, hidden: WIDTH, vocab: TOKENS })?;
    let weights = random(&mut Rng::with_seed(26), TOKENS * WIDTH, 0.5);
    let own = rank.table_rows(TOKENS);
    let mut table = exact_matrix(device, &weights[own.start * WIDTH..own.end * WIDTH], WIDTH)?;
    if rank != Rank::ALONE {
        device.set_table_share(&mut table, TOKENS)?;
    }
    let mut embeddings = device.alloc_buffer(rows, WIDTH)?;

    let score_next = |row: usize| Pick { row, select: Select::Given(((row + 1) % TOKENS) as u32), logprobs: Some(0) };
    device.begin(Batch {
        tokens: (0..TOKENS as u32).map(Input::Token).collect(),
        sequences: vec![Sequence { start: 0, len: TOKENS, blocks: Vec::new() }],
        picks: (0..TOKENS).map(score_next).collect(),
    });
    device.embed(&table, &mut embeddings);
    let embedded = device.read(&embeddings)?;
    device.submit(&embeddings, &table);
    let logprobs = results(device, TOKENS)?.into_iter().map(|picked| picked.and_then(|picked| picked.logprob));
    Ok([embedded, logprobs.map(|logprob| logprob.unwrap_or(f32::NAN)).collect()])
}
