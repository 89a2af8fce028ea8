//! One random decoder layer, run on a device and on the reference.

use fastrand::Rng;

use super::{CheckError, Finding, deviation, merge, random, random_weights, results};
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, Expert, Format, Gate, Heads, Input, KvLayout, MXFP4_BLOCK,
    MatrixSource, Pick, Picked, Quantization, Reference, Routing, Select, Sequence, StepLimits, Write,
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
    /// What they are rounded to.
    pub quantization: Quantization,
    /// The cache's type.
    pub kv: Dtype,
    /// The attention window.
    pub window: Option<usize>,
    /// Whether attention has sinks.
    pub sinks: bool,
    /// How three experts are routed to, and their format. MXFP4 needs both widths to be whole blocks.
    pub experts: (Routing, Format),
    /// Blocks at the start of the pool that no sequence uses.
    pub unused_blocks: usize,
    /// For each step, how many new tokens each sequence has; 0 sits the step out.
    pub steps: Vec<Vec<usize>>,
}

/// What a trial computed for one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// Each operation's name and output.
    outputs: Vec<(&'static str, Vec<f32>)>,
    /// The score of the token itself.
    picked: Option<Picked>,
}

impl Trial {
    /// A small layer that is shaped like Llama's, with a prefill and a decoding step.
    pub fn small(kv: Dtype) -> Self {
        Self {
            hidden: 64,
            intermediate: 96,
            vocab: 136,
            heads: Heads { query: 2, kv: 1, dim: 64 },
            weights: Dtype::Bf16,
            quantization: Quantization::None,
            kv,
            window: None,
            sinks: false,
            experts: (Routing { top_k: 2, normalize: false }, Format::Float(Dtype::Bf16)),
            unused_blocks: 0,
            steps: vec![vec![37, 2], vec![1, 0]],
        }
    }

    /// A trial with ragged shapes and a random choice of every feature.
    pub fn random(seed: u64, kv: Dtype) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let kv_heads = rng.usize(1..3);
        let sequences = rng.usize(1..4);
        let (format, granule) = if rng.bool() { (Format::Mxfp4, MXFP4_BLOCK) } else { (Format::Float(Dtype::Bf16), 1) };
        fn one_of<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
            options[rng.usize(..options.len())]
        }
        Self {
            hidden: rng.usize(1..150).next_multiple_of(granule),
            intermediate: rng.usize(1..150).next_multiple_of(granule),
            vocab: rng.usize(2..200),
            heads: Heads {
                query: kv_heads * rng.usize(1..5),
                kv: kv_heads,
                dim: one_of(rng, &[2, 16, 40, 64, 64, 80, 128]),
            },
            weights: one_of(rng, &[Dtype::Bf16, Dtype::F16, Dtype::F32]),
            quantization: Quantization::None,
            kv,
            window: one_of(rng, &[None, None, Some(1), Some(20), Some(128), Some(300)]),
            sinks: rng.bool(),
            experts: (Routing { top_k: rng.usize(1..=3), normalize: rng.bool() }, format),
            unused_blocks: 0,
            steps: (0..3).map(|_| (0..sequences).map(|_| one_of(rng, &[1, 1, 2, 5, 13, 40, 130])).collect()).collect(),
        }
    }

    /// Runs the trial on `device` and on the reference, and names the first operation that differs.
    pub fn check<D: Device>(&self, device: &mut D) -> Result<(), CheckError> {
        self.measure(device)?.iter().try_for_each(Finding::check)
    }

    /// Like `check`, but returns each operation's largest error.
    pub(super) fn measure<D: Device>(&self, device: &mut D) -> Result<Vec<Finding>, DeviceError> {
        // A value that differs in its last bit may round the other way in fewer bits, and later operations inherit that.
        let tolerance = match (device.precision(), self.quantization, self.kv) {
            (Dtype::F32, Quantization::None, Dtype::F32) => 1e-4,
            (Dtype::F32 | Dtype::F16, Quantization::None, _) if D::ACTIVATIONS == Dtype::F32 => 2e-3,
            _ => 8e-2,
        };
        let got = self.run(device)?;
        let expected = self.run(&mut Reference::rounding_like(device))?;
        let outputs = |trace: &Trace| {
            [trace.outputs.clone(), vec![("logits", trace.picked.iter().flat_map(|picked| picked.logprob).collect())]]
                .concat()
        };
        let pairs = got.iter().flatten().flat_map(outputs).zip(expected.iter().flatten().flat_map(outputs));
        Ok(merge(pairs.map(|((name, got), (_, expected))| Finding {
            name: name.into(),
            error: deviation(&got, &expected),
            tolerance,
        })))
    }

    /// Runs the trial, and gives a trace for each position of each sequence.
    ///
    /// Weights and tokens depend only on the shapes, so trials that differ in `steps` compute the same things.
    pub fn run<D: Device>(&self, device: &mut D) -> Result<Vec<Vec<Trace>>, DeviceError> {
        const EXPERTS: usize = 3;
        const BLOCK: usize = KvLayout::TOKEN_GRANULE;
        let Self { hidden, intermediate, vocab, heads, .. } = *self;
        let rng = &mut Rng::with_seed(7);
        let (routing, expert_format) = self.experts;
        let float = Format::Float(self.weights);
        let mut load =
            |format, rows, inputs, gate| random_matrix(device, rng, (format, self.quantization), (rows, inputs), gate);
        let table = load(float, vocab, hidden, None)?;
        let to_qkv = load(float, heads.qkv_width(), hidden, None)?;
        let to_out = load(float, hidden, heads.query * heads.dim, None)?;
        let gate_up = load(float, 2 * intermediate, hidden, Some(Gate::SwiGlu))?;
        let down = load(float, hidden, intermediate, None)?;
        let router = load(float, vocab, EXPERTS, None)?;
        let experts = (0..EXPERTS).map(|_| {
            let gate_up = load(expert_format, 2 * intermediate, hidden, Some(Gate::ClampedSwiGlu { limit: 1.0 }))?;
            Ok(Expert { gate_up, down: load(expert_format, hidden, intermediate, None)? })
        });
        let experts = experts.collect::<Result<_, DeviceError>>()?;
        let experts = device.group_experts(experts, routing)?;
        let mut vector = |len, limit| device.load_vector(&random(rng, len, limit));
        let norm = vector(hidden, 2.0)?;
        let frequencies = vector(heads.dim / 2, 1.0)?;
        let head_norms = [vector(heads.dim, 1.5)?, vector(heads.dim, 1.5)?];
        let options =
            AttentionOptions { window: self.window, sinks: self.sinks.then(|| vector(heads.query, 3.0)).transpose()? };

        let sequences = self.steps[0].len();
        let rows = self.steps.iter().map(|step| step.iter().sum()).max().unwrap_or(0);
        let longest = (0..sequences).map(|seq| self.steps.iter().map(|step| step[seq]).sum::<usize>()).max();
        let blocks = self.unused_blocks + sequences * longest.unwrap_or(0).div_ceil(BLOCK);
        let mut kv = device.alloc_kv(KvLayout { layers: 2, heads, blocks, tokens_per_block: BLOCK, dtype: self.kv })?;
        device.reserve(StepLimits { rows, sequences, context: longest.unwrap_or(0), heads, hidden, vocab })?;
        let mut buffer = |width| device.alloc_buffer(rows, width);
        let mut x = buffer(hidden)?;
        let mut normed = buffer(hidden)?;
        let mut angles = buffer(heads.dim)?;
        let mut qkv = buffer(heads.qkv_width())?;
        let mut mixed = buffer(heads.query * heads.dim)?;
        let mut gated = buffer(intermediate)?;
        let mut scores = buffer(EXPERTS)?;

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
            // The second half starts from exact values again. Otherwise it would amplify the error of a key that was
            // rounded the other way.
            device.embed(&table, &mut x);
            device.linear(&x, &gate_up, Write::Replace, &mut gated);
            outputs.push(("gated linear", device.read(&gated)?));
            device.linear(&gated, &down, Write::Add, &mut x);
            outputs.push(("linear with residual", device.read(&x)?));
            // The scores are looked up in a table so that they are exact. Otherwise rounding could flip a near tie
            // between experts.
            device.embed(&router, &mut scores);
            device.mix_experts(&normed, &scores, &experts, &mut x);
            outputs.push(("mix_experts", device.read(&x)?));
            device.submit(&x, &table);

            let owners = step.iter().enumerate().flat_map(|(seq, &len)| std::iter::repeat_n(seq, len));
            for (row, (seq, picked)) in owners.zip(results(device, rows)?).enumerate() {
                let own = |all: &[f32]| all[row * all.len() / rows..][..all.len() / rows].to_vec();
                traces[seq]
                    .push(Trace { outputs: outputs.iter().map(|(name, all)| (*name, own(all))).collect(), picked });
            }
        }
        Ok(traces)
    }
}

pub(super) fn random_matrix<D: Device>(
    device: &mut D,
    rng: &mut Rng,
    (format, quantization): (Format, Quantization),
    (rows, inputs): (usize, usize),
    gate: Option<Gate>,
) -> Result<D::Matrix, DeviceError> {
    let row_bytes = format.row_bytes(inputs);
    let bytes = random_weights(rng, format, rows, inputs);
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&bytes[first * row_bytes..][..out.len()]);
        Ok(())
    };
    device.load_matrix(&MatrixSource {
        format,
        rows,
        inputs,
        read: &read,
        bias: Some(&random(rng, rows, 0.5)),
        gate,
        quantization,
    })
}
