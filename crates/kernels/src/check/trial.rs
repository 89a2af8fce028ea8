//! Compares a device with the [`Reference`], on one random decoder layer.
//!
//! Servers run it at start-up, since some kernels meet their hardware first at a user's site. Tests run
//! it over many shapes.

use fastrand::Rng;

use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, Expert, Format, Gate, Heads, Input, KvLayout, MatrixSource,
    Pick, Picked, Reference, Routing, Select, Sequence, Write,
};

/// The shapes and types of a trial.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The residual stream's width.
    pub hidden: usize,
    /// The feed-forward layer's width.
    pub intermediate: usize,
    /// The number of logits.
    pub vocab: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The weights' type.
    pub weights: Dtype,
    /// The cache's type.
    pub kv: Dtype,
    /// The attention window.
    pub window: Option<usize>,
    /// Whether attention has sinks.
    pub sinks: bool,
    /// How three experts are routed to, and their format. MXFP4 needs both widths to be whole blocks.
    pub experts: (Routing, Format),
    /// For each step, how many new tokens each sequence has; 0 sits the step out.
    pub steps: Vec<Vec<usize>>,
}

/// A device failed a trial.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    /// It gave other numbers than the reference.
    #[error("{0}")]
    Mismatch(String),
    /// It could not run.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// What a trial computed for one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// Each operation's name and output.
    pub outputs: Vec<(&'static str, Vec<f32>)>,
    /// The score of the token itself.
    pub picked: Option<Picked>,
}

/// The start-up check: every operation, in a prefill and in a decoding step, in a few milliseconds.
pub fn quick<D: Device>(device: &mut D, kv: Dtype) -> Result<(), CheckError> {
    [Dtype::Bf16, Dtype::F16, Dtype::F32].into_iter().try_for_each(|weights| {
        let heads = Heads { query: 2, kv: 1, dim: 64 };
        let steps = vec![vec![37, 2], vec![1, 0]];
        // The trial in bf16 is shaped like gpt-oss.
        let sinks = weights == Dtype::Bf16;
        let (window, format) = if sinks { (Some(5), Format::Mxfp4) } else { (None, Format::Float(weights)) };
        let experts = (Routing { top_k: 2, normalize: sinks }, format);
        Trial { hidden: 64, intermediate: 96, vocab: 136, heads, weights, kv, window, sinks, experts, steps }
            .check(device)
    })
}

impl Trial {
    /// Runs the trial on `device` and on the reference, and names the first operation that differs.
    pub fn check<D: Device>(&self, device: &mut D) -> Result<(), CheckError> {
        // A key that differs in its last bit may round the other way in a 16-bit cache.
        let tolerance = if self.kv == Dtype::F32 { 1e-4 } else { 2e-3 };
        let (got, expected) = (self.run(device)?, self.run(&mut Reference::default())?);
        for (got, expected) in got.iter().flatten().zip(expected.iter().flatten()) {
            let scores = |trace: &Trace| ("logits", trace.picked.iter().flat_map(|picked| picked.logprob).collect());
            let outputs = |trace: &Trace| [trace.outputs.clone(), vec![scores(trace)]].concat();
            for ((name, got), (_, expected)) in outputs(got).iter().zip(outputs(expected)) {
                compare(got, &expected, tolerance).map_err(|why| CheckError::Mismatch(format!("{name}: {why}")))?;
            }
        }
        Ok(())
    }

    /// Runs the trial, and gives a trace for each position of each sequence.
    ///
    /// Weights and tokens depend only on the shapes, so trials that differ in `steps` compute the same things.
    pub fn run<D: Device>(&self, device: &mut D) -> Result<Vec<Vec<Trace>>, DeviceError> {
        const EXPERTS: usize = 3;
        const BLOCK: usize = KvLayout::TOKEN_GRANULE;
        let Self { hidden, intermediate, vocab, heads, .. } = *self;
        let rng = &mut Rng::with_seed(7);
        let ((routing, expert_format), float) = (self.experts, Format::Float(self.weights));
        let mut load = |format, rows, inputs, gate| random_matrix(device, rng, format, (rows, inputs), gate);
        let table = load(float, vocab, hidden, None)?;
        let to_qkv = load(float, heads.qkv_width(), hidden, None)?;
        let to_out = load(float, hidden, heads.query * heads.dim, None)?;
        let gate_up = load(float, 2 * intermediate, hidden, Some(Gate::SwiGlu))?;
        let down = load(float, hidden, intermediate, None)?;
        let router = load(float, EXPERTS, hidden, None)?;
        let experts = (0..EXPERTS).map(|_| {
            let gate_up = load(expert_format, 2 * intermediate, hidden, Some(Gate::ClampedSwiGlu { limit: 1.0 }))?;
            Ok(Expert { gate_up, down: load(expert_format, hidden, intermediate, None)? })
        });
        let experts = experts.collect::<Result<_, DeviceError>>()?;
        let experts = device.group_experts(experts, routing)?;
        let mut vector = |len, limit| device.load_vector(&random(rng, len, limit));
        let (norm, frequencies) = (vector(hidden, 2.0)?, vector(heads.dim / 2, 1.0)?);
        let head_norms = [vector(heads.dim, 1.5)?, vector(heads.dim, 1.5)?];
        let options =
            AttentionOptions { window: self.window, sinks: self.sinks.then(|| vector(heads.query, 3.0)).transpose()? };

        let sequences = self.steps[0].len();
        let rows = self.steps.iter().map(|step| step.iter().sum()).max().unwrap_or(0);
        let longest = (0..sequences).map(|seq| self.steps.iter().map(|step| step[seq]).sum::<usize>()).max();
        let blocks = sequences * longest.unwrap_or(0).div_ceil(BLOCK);
        let mut kv = device.alloc_kv(KvLayout { layers: 2, heads, blocks, tokens_per_block: BLOCK, dtype: self.kv })?;
        let mut buffer = |width| device.alloc_buffer(rows, width);
        let (mut x, mut normed, mut angles) = (buffer(hidden)?, buffer(hidden)?, buffer(heads.dim)?);
        let (mut qkv, mut mixed) = (buffer(heads.qkv_width())?, buffer(heads.query * heads.dim)?);
        let (mut gated, mut scores) = (buffer(intermediate)?, buffer(EXPERTS)?);

        let mut traces = vec![Vec::new(); sequences];
        for step in &self.steps {
            let mut batch = Batch::default();
            for (seq, &len) in step.iter().enumerate().filter(|(_, len)| **len > 0) {
                let start = traces[seq].len();
                for position in start..start + len {
                    let token = Rng::with_seed((seq << 32 | position) as u64).u32(..vocab as u32);
                    batch.picks.push(Pick { row: batch.tokens.len(), select: Select::Given(token), logprobs: Some(2) });
                    batch.tokens.push(Input::Token(token));
                }
                // Sequences' blocks interleave, and run backwards through the pool.
                let table = (0..(start + len).div_ceil(BLOCK)).map(|i| (blocks - 1 - i * sequences - seq) as u32);
                batch.sequences.push(Sequence { start, len, blocks: table.collect() });
            }
            let rows = batch.tokens.len();
            let mut outputs = Vec::new();
            device.begin(batch);
            device.embed(&table, &mut x);
            outputs.push(("embed", device.read(&x)?));
            device.rms_norm(&x, &norm, 1e-5, &mut normed);
            outputs.push(("rms_norm", device.read(&normed)?));
            device.linear(&normed, &to_qkv, Write::Replace, &mut qkv);
            outputs.push(("linear", device.read(&qkv)?));
            device.qk_norm(&mut qkv, heads, &head_norms, 1e-5);
            outputs.push(("qk_norm", device.read(&qkv)?));
            device.rope_angles(&frequencies, 1.1, &mut angles);
            outputs.push(("rope_angles", device.read(&angles)?));
            device.rope_and_store(&mut qkv, &angles, &mut kv, 1);
            device.attention(&qkv, &kv, 1, &options, &mut mixed);
            outputs.push(("attention", device.read(&mixed)?));
            device.linear(&mixed, &to_out, Write::Add, &mut x);
            outputs.push(("linear with residual", device.read(&x)?));
            device.linear(&x, &gate_up, Write::Replace, &mut gated);
            outputs.push(("gated linear", device.read(&gated)?));
            device.linear(&gated, &down, Write::Add, &mut x);
            // From before attention, whose rounding could tip a near tie between experts.
            device.linear(&normed, &router, Write::Replace, &mut scores);
            device.mix_experts(&normed, &scores, &experts, &mut x);
            outputs.push(("mix_experts", device.read(&x)?));
            device.submit(&x, &table);

            let owners = step.iter().enumerate().flat_map(|(seq, &len)| std::iter::repeat_n(seq, len));
            for (row, (seq, picked)) in owners.zip(device.wait()?).enumerate() {
                let own = |all: &[f32]| all[row * all.len() / rows..][..all.len() / rows].to_vec();
                traces[seq]
                    .push(Trace { outputs: outputs.iter().map(|(name, all)| (*name, own(all))).collect(), picked });
            }
        }
        Ok(traces)
    }
}

fn random_matrix<D: Device>(
    device: &mut D,
    rng: &mut Rng,
    format: Format,
    (rows, inputs): (usize, usize),
    gate: Option<Gate>,
) -> Result<D::Matrix, DeviceError> {
    let row_bytes = format.row_bytes(inputs);
    let bytes = match format {
        Format::Float(dtype) => dtype.encode(&random(rng, rows * inputs, 2.0 / (inputs as f32).sqrt())),
        Format::Mxfp4 => (0..rows * row_bytes)
            .map(|at| if at % MXFP4_BLOCK_BYTES == 0 { rng.u8(120..124) } else { rng.u8(..) })
            .collect(),
    };
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&bytes[first * row_bytes..][..out.len()]);
        Ok(())
    };
    device.load_matrix(&MatrixSource { format, rows, inputs, read: &read, bias: Some(&random(rng, rows, 0.5)), gate })
}

fn random(rng: &mut Rng, len: usize, limit: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

fn compare(got: &[f32], expected: &[f32], tolerance: f32) -> Result<(), String> {
    if got.len() != expected.len() {
        return Err(format!("{} values where the reference has {}", got.len(), expected.len()));
    }
    let close = |(got, expected): &(&f32, &f32)| (*got - *expected).abs() <= tolerance * (1.0 + expected.abs());
    match got.iter().zip(expected).find(|pair| !close(pair)) {
        Some((got, expected)) => Err(format!("{got} where the reference has {expected}")),
        None => Ok(()),
    }
}

/// Compares two picks made from the same logits.
#[cfg(test)]
pub(crate) fn compare_picks(got: &Picked, expected: &Picked) -> Result<(), String> {
    let tokens = |picked: &Picked| (picked.token, picked.top.iter().map(|top| top.0).collect::<Vec<_>>());
    let scores = |picked: &Picked| picked.top.iter().map(|top| top.1).chain(picked.logprob).collect::<Vec<_>>();
    if tokens(got) != tokens(expected) {
        return Err(format!("{got:?} where the reference has {expected:?}"));
    }
    compare(&scores(got), &scores(expected), 1e-5)
}
