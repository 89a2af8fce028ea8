//! Checks the optional operations of a step, each with inputs that every device represents exactly.

use fastrand::Rng;

use super::trial::random_matrix;
use super::{Finding, deviation, exact_matrix, random, results};
use crate::{
    Activation, AttentionOptions, Batch, Device, DeviceError, Dtype, Expert, Format, Gate, GatedNorm, Heads, Input,
    KvLayout, MatrixSource, Operation, Pick, Quantization, QueryScaling, Reference, Router, Routing, Scoring,
    SegmentNorm, Select, Sequence, SigmoidScoring, StepLimits, Write,
};

/// The tokens of the step's two sequences.
const LENS: [usize; 2] = [5, 2];
const ROWS: usize = LENS[0] + LENS[1];
const VOCAB: usize = 70;
const EXPERTS: usize = 12;

/// Runs some operations, and gives what they computed.
type Case<D> = fn(&mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError>;

/// Each case, with its name and the operation that it needs.
fn cases<D: Device>() -> [(&'static str, Operation, Case<D>); 21] {
    [
        ("GeGLU", Operation::GeGlu, geglu),
        ("a softmax router with scales", Operation::Router, softmax_router),
        ("a sigmoid router", Operation::Router, sigmoid_router),
        ("norm_segments", Operation::SegmentNorms, norm_segments),
        ("add_norm", Operation::SegmentNorms, add_norm),
        ("scale", Operation::Elementwise, scale),
        ("clear", Operation::Elementwise, clear),
        ("apply_gate", Operation::Elementwise, apply_gate),
        ("partial rotary", Operation::PartialRotary, partial_rotary),
        ("long_rope_angles", Operation::LongRope, long_rope_angles),
        ("scale_queries", Operation::QueryScaling, scale_queries),
        ("attention over shared KV", Operation::SharedKv, shared_kv),
        ("softcapped logits", Operation::Softcap, softcap),
        ("sigmoid_gate", Operation::SigmoidGate, sigmoid_gate),
        ("relu_squared", Operation::ReluSquared, relu_squared),
        ("experts with ReLU²", Operation::ReluSquared, relu_squared_experts),
        ("gated_norm", Operation::Recurrence, gated_norm),
        ("linear_by_head", Operation::LatentAttention, linear_by_head),
        ("gather_rows", Operation::DraftHead, gather_rows),
        ("copy_columns", Operation::DraftHead, copy_columns),
        ("submit_with_tokens", Operation::DraftHead, submit_with_tokens),
    ]
}

/// Checks each optional operation of a step that the device has. Heads and segments have `width` elements, which is even.
pub fn optional<D: Device>(device: &mut D, kv: Dtype, width: usize) -> Result<Vec<Finding>, DeviceError> {
    let mut findings = Vec::new();
    for ((name, operation, on_device), (_, _, on_reference)) in cases::<D>().into_iter().zip(cases::<Reference>()) {
        if !device.supports(operation) {
            continue;
        }
        let expected = on_reference(&mut Bench::new(&mut Reference::rounding_like(device), kv, width)?)?;
        let got = on_device(&mut Bench::new(device, kv, width)?)?;
        // The weights here are f32, so what is left is the rounding of the cache, or else of activations in bf16.
        let tolerance = if D::ACTIVATIONS == Dtype::F32 { 1e-3 } else { 3e-2 };
        findings.push(Finding { name: name.into(), error: deviation(&got, &expected), tolerance });
    }
    Ok(findings)
}

/// A step that scores one token for each row.
fn batch(input_of_row: impl Fn(usize) -> Input) -> Batch {
    let sequence = |(block, len)| Sequence { start: 0, len, blocks: vec![block] };
    Batch {
        tokens: (0..ROWS).map(input_of_row).collect(),
        sequences: (0..).zip(LENS).map(sequence).collect(),
        picks: (0..ROWS).map(|row| Pick { row, select: Select::Given(row as u32), logprobs: Some(0) }).collect(),
    }
}

/// A device in the midst of a step, and a source of the same random operands for any device.
///
/// A device may only queue its operations, so a case keeps every operand until it has read its result.
struct Bench<'a, D: Device> {
    device: &'a mut D,
    rng: Rng,
    kv: Dtype,
    width: usize,
    heads: Heads,
    /// The embedding tables that the inputs were looked up in.
    tables: Vec<D::Matrix>,
}

impl<'a, D: Device> Bench<'a, D> {
    fn new(device: &'a mut D, kv: Dtype, width: usize) -> Result<Self, DeviceError> {
        let heads = Heads { query: 2, kv: 1, dim: width };
        let context = KvLayout::TOKEN_GRANULE;
        device.reserve(StepLimits {
            rows: ROWS,
            sequences: LENS.len(),
            context,
            heads,
            hidden: width,
            vocab: VOCAB,
        })?;
        device.begin(batch(|row| Input::Token(row as u32)));
        Ok(Self { device, rng: Rng::with_seed(8), kv, width, heads, tables: Vec::new() })
    }

    fn buffer(&mut self, width: usize) -> Result<D::Buffer, DeviceError> {
        self.device.alloc_buffer(ROWS, width)
    }

    /// A buffer with these rows.
    fn filled(&mut self, values: &[f32]) -> Result<D::Buffer, DeviceError> {
        let width = values.len() / ROWS;
        let mut buffer = self.buffer(width)?;
        self.tables.push(exact_matrix(self.device, values, width)?);
        let table = &self.tables[self.tables.len() - 1];
        self.device.embed(table, &mut buffer);
        Ok(buffer)
    }

    fn input(&mut self, width: usize) -> Result<D::Buffer, DeviceError> {
        let values = random(&mut self.rng, ROWS * width, 3.0);
        self.filled(&values)
    }

    fn vector(&mut self, len: usize) -> Result<D::Vector, DeviceError> {
        self.device.load_vector(&random(&mut self.rng, len, 1.5))
    }

    fn norm(&mut self) -> Result<SegmentNorm<D::Vector>, DeviceError> {
        Ok(SegmentNorm { weight: self.vector(self.width)?, width: self.width, eps: 0.3 })
    }

    /// A matrix with `width` inputs.
    fn matrix(&mut self, rows: usize, gate: Option<Gate>) -> Result<D::Matrix, DeviceError> {
        let format = (Format::Float(Dtype::F32), Quantization::None);
        random_matrix(self.device, &mut self.rng, format, (rows, self.width), gate)
    }

    /// A pool of one layer, which holds the step's keys and values. Also gives the rotated queries.
    fn store(&mut self, angles: &D::Buffer) -> Result<(D::KvCache, D::Buffer), DeviceError> {
        let tokens_per_block = KvLayout::TOKEN_GRANULE;
        let layout = KvLayout { layers: 1, heads: self.heads, blocks: LENS.len(), tokens_per_block, dtype: self.kv };
        let mut kv = self.device.alloc_kv(layout)?;
        let mut qkv = self.input(self.heads.qkv_width())?;
        self.device.rope_and_store(&mut qkv, angles, &mut kv, 0);
        Ok((kv, qkv))
    }

    /// Stand-in cosines and sines for this many pairs. They are small, to keep the attention weights from being sharply
    /// peaked.
    fn angles(&mut self, pairs: usize) -> Result<D::Buffer, DeviceError> {
        let values = random(&mut self.rng, ROWS * 2 * pairs, 0.8);
        self.filled(&values)
    }

    fn attend(&mut self, queries: &D::Buffer, kv: &D::KvCache) -> Result<Vec<f32>, DeviceError> {
        let mut out = self.buffer(self.heads.query_width())?;
        self.device.attention(queries, kv, 0, &AttentionOptions::PLAIN, &mut out);
        self.device.read(&out)
    }

    /// The outputs of experts that are chosen by this scoring, once normalized and once not.
    fn mix(&mut self, scoring: Scoring) -> Result<Vec<f32>, DeviceError> {
        let router = Router { scoring, expert_scales: random(&mut self.rng, EXPERTS, 0.5) };
        let mut outputs = Vec::new();
        for normalize in [true, false] {
            let mut experts = Vec::new();
            for _ in 0..EXPERTS {
                let gate_up = self.matrix(2 * self.width, Some(Gate::SwiGlu))?;
                experts.push(Expert { gate_up, down: self.matrix(self.width, None)? });
            }
            let mut experts = self.device.group_experts(experts, Routing { top_k: 3, normalize })?;
            self.device.set_router(&mut experts, &router)?;
            let x = self.input(self.width)?;
            let scores = self.input(EXPERTS)?;
            let mut out = self.buffer(self.width)?;
            self.device.mix_experts(&x, &scores, &experts, &mut out);
            outputs.extend(self.device.read(&out)?);
        }
        Ok(outputs)
    }
}

fn geglu<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut matrix = bench.matrix(2 * VOCAB, Some(Gate::SwiGlu))?;
    bench.device.set_activation(&mut matrix, Activation::GeGlu)?;
    let x = bench.input(bench.width)?;
    let mut out = bench.buffer(VOCAB)?;
    bench.device.linear(&x, &matrix, Write::Replace, &mut out);
    bench.device.read(&out)
}

fn softmax_router<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    bench.mix(Scoring::Softmax)
}

fn sigmoid_router<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut outputs = Vec::new();
    for (groups, top_groups) in [(1, 1), (4, 2)] {
        let selection_bias = random(&mut bench.rng, EXPERTS, 0.5);
        outputs.extend(bench.mix(Scoring::Sigmoid(SigmoidScoring { selection_bias, groups, top_groups }))?);
    }
    Ok(outputs)
}

fn norm_segments<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut x = bench.input(4 * bench.width)?;
    let norm = bench.norm()?;
    bench.device.norm_segments(&mut x, bench.width..3 * bench.width, &norm);
    bench.device.read(&x)
}

fn add_norm<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let x = bench.input(3 * bench.width)?;
    let mut out = bench.input(3 * bench.width)?;
    let norm = bench.norm()?;
    bench.device.add_norm(&x, &norm, 0.7, &mut out);
    bench.device.read(&out)
}

fn scale<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut x = bench.input(bench.width)?;
    bench.device.scale(&mut x, 2.3);
    bench.device.read(&x)
}

fn clear<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut x = bench.input(bench.width)?;
    bench.device.scale(&mut x, f32::INFINITY);
    bench.device.clear(&mut x);
    bench.device.read(&x)
}

fn apply_gate<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut gates = bench.input(bench.width)?;
    let ups = bench.input(3 * bench.width)?;
    bench.device.apply_gate(&mut gates, Activation::GeGlu, &ups, bench.width);
    bench.device.read(&gates)
}

fn partial_rotary<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let angles = bench.angles((3 * bench.width).div_ceil(8))?;
    let (kv, qkv) = bench.store(&angles)?;
    bench.attend(&qkv, &kv)
}

fn long_rope_angles<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let short = bench.vector(bench.width / 2)?;
    let long = bench.vector(bench.width / 2)?;
    let mut angles = bench.buffer(bench.width)?;
    bench.device.long_rope_angles([&short, &long], &[false, true], 1.2, &mut angles);
    bench.device.read(&angles)
}

fn scale_queries<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut qkv = bench.input(bench.heads.qkv_width())?;
    bench.device.scale_queries(&mut qkv, bench.heads, QueryScaling { beta: 0.6, interval: 2 });
    bench.device.read(&qkv)
}

fn shared_kv<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let angles = bench.angles(bench.width / 2)?;
    let (kv, _stored) = bench.store(&angles)?;
    let mut queries = bench.input(bench.heads.query_width())?;
    bench.device.rope_queries(&mut queries, &angles, bench.heads);
    bench.attend(&queries, &kv)
}

fn softcap<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let x = bench.input(bench.width)?;
    let head = bench.matrix(VOCAB, None)?;
    bench.device.submit_softcapped(&x, &head, 2.0);
    Ok(results(bench.device, ROWS)?.into_iter().filter_map(|picked| picked?.logprob).collect())
}

fn gather_rows<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let x = bench.input(bench.width)?;
    let mut out = bench.buffer(bench.width)?;
    bench.device.gather_rows(&x, &[6, 0, 3, 3, 1, 5, 2], &mut out);
    bench.device.read(&out)
}

fn copy_columns<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let x = bench.input(bench.width)?;
    let mut out = bench.input(3 * bench.width)?;
    bench.device.copy_columns(&x, bench.width + 1, &mut out);
    bench.device.read(&out)
}

/// The head has fewer logits than were reserved. A second step looks up the tokens that the picks pass on.
fn submit_with_tokens<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let x = bench.input(bench.width)?;
    let head = bench.matrix(VOCAB / 3, None)?;
    let tokens = bench.device.load_vector(&Vec::from_iter((0..VOCAB / 3).map(|logit| (3 * logit + 2) as f32)))?;
    bench.device.submit_with_tokens(&x, &head, &tokens);
    let picked = results(bench.device, ROWS)?.into_iter().flatten();
    // Tokens are scaled to about the size of the other outputs, since errors are relative to the largest.
    let mut outputs: Vec<_> =
        picked.flat_map(|picked| [picked.logprob, Some(picked.token as f32 / 4.0)]).flatten().collect();

    let table = bench.matrix(VOCAB, None)?;
    let mut embeddings = bench.buffer(bench.width)?;
    bench.device.begin(batch(Input::Picked));
    bench.device.embed(&table, &mut embeddings);
    outputs.extend(bench.device.read(&embeddings)?);
    Ok(outputs)
}

fn sigmoid_gate<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut outputs = Vec::new();
    for gates in [1, 3, 3 * bench.width] {
        let mut x = bench.input(3 * bench.width)?;
        let gates = bench.input(gates)?;
        bench.device.sigmoid_gate(&mut x, &gates);
        outputs.extend(bench.device.read(&x)?);
    }
    Ok(outputs)
}

fn relu_squared<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut x = bench.input(bench.width)?;
    bench.device.relu_squared(&mut x);
    bench.device.read(&x)
}

fn relu_squared_experts<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let mut experts = Vec::new();
    for _ in 0..EXPERTS {
        experts.push(Expert { gate_up: bench.matrix(bench.width, None)?, down: bench.matrix(bench.width, None)? });
    }
    let mut experts = bench.device.group_experts(experts, Routing { top_k: 3, normalize: true })?;
    bench.device.set_relu_squared(&mut experts)?;
    let values = random(&mut bench.rng, ROWS * bench.width, 1.0);
    let x = bench.filled(&values)?;
    let scores = bench.input(EXPERTS)?;
    let mut out = bench.buffer(bench.width)?;
    bench.device.mix_experts(&x, &scores, &experts, &mut out);
    bench.device.read(&out)
}

fn gated_norm<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    let width = bench.width;
    let mut outputs = Vec::new();
    for gates_first in [false, true] {
        let mut x = bench.input(3 * width)?;
        let gates = bench.input(4 * width + 1)?;
        let norm = GatedNorm { weight: bench.vector(3 * width)?, width, eps: 0.3, first_gate: width, gates_first };
        bench.device.gated_norm(&mut x, &gates, &norm);
        outputs.extend(bench.device.read(&x)?);
    }
    Ok(outputs)
}

fn linear_by_head<D: Device>(bench: &mut Bench<'_, D>) -> Result<Vec<f32>, DeviceError> {
    const HEADS: usize = 3;
    let inputs = bench.width;
    let rows = HEADS * (bench.width + 6);
    let format = Format::Float(Dtype::F32);
    let weights = super::random_weights(&mut bench.rng, format, rows, inputs);
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&weights[first * format.row_bytes(inputs)..][..out.len()]);
        Ok(())
    };
    let source =
        MatrixSource { format, rows, inputs, read: &read, bias: None, gate: None, quantization: Quantization::None };
    let matrix = bench.device.load_head_matrix(&source, HEADS)?;
    let x = bench.input(HEADS * inputs)?;
    let mut out = bench.buffer(rows)?;
    bench.device.linear_by_head(&x, &matrix, &mut out);
    bench.device.read(&out)
}
