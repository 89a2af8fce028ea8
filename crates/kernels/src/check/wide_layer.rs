//! A feed-forward layer that is wide enough to fill a GPU, and yet quick for the reference.
//!
//! The layer is many copies of a small one side by side, and its rows repeat a few tokens. So the reference computes
//! only the small layer: the gated outputs repeat its own, and the final sums are a multiple of its own.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random, random_weights, results};
use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{
    Batch, Device, DeviceError, Expert, Format, Gate, Heads, Input, MXFP4_BLOCK, MatrixSource, Pick, Quantization,
    Reference, Routing, Select, Sequence, StepLimits, Write,
};

// Both periods have a prime factor that no tile or pipeline size has, so reading the wrong tile or stage gives
// different data.
/// The small layer's width.
const PERIOD: usize = 11 * MXFP4_BLOCK;
/// The number of different rows.
const TOKENS: usize = 7;
/// A few roundings to bf16.
const TOLERANCE: f32 = 3e-2;

#[derive(Clone, Copy)]
pub(crate) struct WideLayer {
    pub(crate) format: Format,
    pub(crate) quantization: Quantization,
    pub(crate) hidden: usize,
    /// The least width of the gated rows. It is rounded up to whole copies.
    pub(crate) intermediate: usize,
    /// If set, there are this many such layers, and each row goes to one.
    pub(crate) experts: Option<usize>,
    pub(crate) rows: usize,
    /// Whether each row is a sequence of its own, which lets a device run the step as a graph.
    pub(crate) is_decoding: bool,
}

/// Row by row. A mixture of experts does not show its gated rows, so there they are zeros.
struct Outputs {
    gated: Vec<f32>,
    sums: Vec<f32>,
}

impl WideLayer {
    pub(crate) fn name(&self) -> String {
        let format = match (self.format, self.quantization) {
            (Format::Mxfp4, _) => "mxfp4",
            (_, Quantization::None) => "bf16",
            (_, Quantization::Int8) => "int8",
            (_, Quantization::Int4) => "int4",
            (_, Quantization::Fp8) => "fp8",
        };
        let kind = if self.experts.is_some() { "experts" } else { "layer" };
        format!("full {format} {kind}, {} rows", self.rows)
    }

    /// The largest error of any output of the device.
    pub(crate) fn measure<D: Device>(&self, device: &mut D) -> Result<Finding, DeviceError> {
        let copies = self.intermediate.div_ceil(PERIOD);
        let got = self.run(device, self.rows, copies)?;
        let small = self.run(&mut Reference::rounding_like(device), TOKENS, 1)?;

        let gated = small.gated.chunks(PERIOD).cycle().take(self.rows).flat_map(|row| row.repeat(copies));
        let sums = small.sums.chunks(self.hidden).cycle().take(self.rows).flatten().copied();
        let multiple: f32 = (0..copies).map(|copy| if is_subtracted(copy) { -1.0 } else { 1.0 }).sum();
        let sums_per_copy: Vec<f32> = got.sums.iter().map(|sum| sum / multiple).collect();
        let gated_error = deviation(&got.gated, &Vec::from_iter(gated));
        let sums_error = deviation(&sums_per_copy, &Vec::from_iter(sums));
        Ok(Finding { name: self.name(), error: gated_error.max(sums_error), tolerance: TOLERANCE })
    }

    fn run<D: Device>(&self, device: &mut D, rows: usize, copies: usize) -> Result<Outputs, DeviceError> {
        let hidden = self.hidden;
        let count = self.experts.unwrap_or(1);
        let rng = &mut Rng::with_seed(7);
        // Gated outputs must stay near 1, or a single rounding of one could move a sum past the tolerance.
        let largest_input = if self.format == Format::Mxfp4 { 0.4 } else { 1.0 };
        let table = exact_matrix(device, &random(rng, TOKENS * hidden, largest_input), hidden)?;
        // Token `t` goes to expert `t % count`.
        let choices: Vec<f32> = (0..TOKENS * count).map(|at| f32::from(at / count % count == at % count)).collect();
        let router = exact_matrix(device, &choices, count)?;
        let layers = (0..count).map(|_| self.load(device, rng, copies)).collect::<Result<Vec<_>, _>>()?;

        let heads = Heads { query: 1, kv: 1, dim: 2 };
        device.reserve(StepLimits { rows, sequences: rows, context: rows, heads, hidden, vocab: TOKENS })?;
        let mut x = device.alloc_buffer(rows, hidden)?;
        let mut scores = device.alloc_buffer(rows, count)?;
        let mut gated = device.alloc_buffer(rows, copies * PERIOD)?;
        let mut sums = device.alloc_buffer(rows, hidden)?;

        // Nothing is read until the step has ended, so its kernels follow each other as closely as when serving.
        let batch = self.batch(rows);
        let picks = batch.picks.len();
        if self.experts.is_some() {
            let experts = device.group_experts(layers, Routing { top_k: 1, normalize: true })?;
            device.begin(batch);
            device.embed(&table, &mut x);
            device.embed(&router, &mut scores);
            device.mix_experts(&x, &scores, &experts, &mut sums);
            device.submit(&sums, &table);
        } else {
            device.begin(batch);
            device.embed(&table, &mut x);
            device.linear(&x, &layers[0].gate_up, Write::Replace, &mut gated);
            device.linear(&gated, &layers[0].down, Write::Add, &mut sums);
            device.submit(&sums, &table);
        }
        results(device, picks)?;
        Ok(Outputs { gated: device.read(&gated)?, sums: device.read(&sums)? })
    }

    fn batch(&self, rows: usize) -> Batch {
        let len = if self.is_decoding { 1 } else { rows };
        let last_rows = (len - 1..rows).step_by(len);
        Batch {
            tokens: (0..rows).map(|row| Input::Token((row % TOKENS) as u32)).collect(),
            // The layer has no attention, so it needs no blocks.
            sequences: vec![Sequence { start: 0, len, blocks: Vec::new() }; rows / len],
            picks: last_rows.map(|row| Pick { row, select: Select::Given(0), logprobs: None }).collect(),
        }
    }

    /// The weights are the same for any number of copies.
    fn load<D: Device>(&self, device: &mut D, rng: &mut Rng, copies: usize) -> Result<Expert<D::Matrix>, DeviceError> {
        let Self { format, quantization, hidden, .. } = *self;
        let width = copies * PERIOD;
        let mut load = |rows, inputs, gate, bytes: Vec<u8>| {
            let read = |first: usize, out: &mut [u8]| {
                out.copy_from_slice(&bytes[first * format.row_bytes(inputs)..][..out.len()]);
                Ok(())
            };
            device.load_matrix(&MatrixSource { format, rows, inputs, read: &read, bias: None, gate, quantization })
        };

        let gates = random_weights(rng, format, PERIOD, hidden).repeat(copies);
        let ups = random_weights(rng, format, PERIOD, hidden).repeat(copies);
        let gate_up = load(2 * width, hidden, Some(Gate::SwiGlu), [gates, ups].concat())?;

        let small_down = random_weights(rng, format, hidden, PERIOD);
        let mut down_rows = Vec::new();
        for row in small_down.chunks(format.row_bytes(PERIOD)) {
            let opposite = negated(format, row);
            down_rows.extend((0..copies).flat_map(|copy| if is_subtracted(copy) { &opposite } else { row }));
        }
        let down = load(hidden, width, None, down_rows)?;
        Ok(Expert { gate_up, down })
    }
}

/// Whether a copy's part of the final sums is subtracted, as two of every five are. More are always added than subtracted.
///
/// Hopper truncates each FP8 product to 13 bits below the running sum. If all copies were added, that sum would grow
/// much faster than in a real layer, and correct kernels would exceed the tolerance.
fn is_subtracted(copy: usize) -> bool {
    matches!(copy % 5, 2 | 4)
}

/// The same weights with the other sign.
fn negated(format: Format, weights: &[u8]) -> Vec<u8> {
    let sign_bits = |at: usize| match format {
        Format::Float(dtype) if (at + 1).is_multiple_of(dtype.size()) => 0x80,
        // A block is a scale and then pairs of codes.
        Format::Mxfp4 if !at.is_multiple_of(MXFP4_BLOCK_BYTES) => 0x88,
        _ => 0,
    };
    weights.iter().enumerate().map(|(at, byte)| byte ^ sign_bits(at)).collect()
}
