//! Times the card's ceilings and single kernels, for `hilt check --timings`.

use std::time::{Duration, Instant};

use half::bf16;

use super::driver::{Array, Cublas};
use super::gemm::Weights;
use super::kv::KvCache;
use super::states::States;
use super::{Buffer, Cuda, padded};
use crate::check::deviation;
use crate::{
    Activation, AttentionOptions, Batch, Convolution, ConvolutionKind, Device, DeviceError, Dtype, Format, Gate, Heads,
    Input, KvGroups, KvLayout, MatrixSource, Quantization, Recurrence, RecurrentHeads, Sequence, StateLayout,
    StateSave, StateUpdate, StepLimits, UpdateRule, convolution_state_len, reference,
};

/// Each time is the median of this many rounds.
const ROUNDS: usize = 5;

/// How long one GEMM takes.
#[derive(Clone, Copy, Debug)]
pub struct GemmTime {
    /// With Hilt's kernels, and their bias and gate.
    pub hilt: Duration,
    /// With cuBLAS, if it can be loaded, and no bias or gate.
    pub cublas: Option<Duration>,
}

type Work<'a> = &'a mut dyn FnMut(&mut Cuda, usize) -> Result<(), DeviceError>;

impl Cuda {
    /// A copy of this many bytes within the card. A round lasts about `span`, here and below.
    pub fn time_copy(&mut self, bytes: usize, span: Duration) -> Result<Duration, DeviceError> {
        let mut from = self.gpu.alloc::<bf16>(bytes / 2)?;
        let mut to = self.gpu.alloc(bytes / 2)?;
        fill(&mut from)?;
        self.race([&mut |_, _| to.copy_from(&from)], span).map(|[time]| time)
    }

    /// A bf16 linear layer, for each count of rows. It takes turns with copies of itself, `spread` bytes in all, so that
    /// the L2 cache does not hold it. A layer whose outputs are wrong is an error, and is not timed.
    pub fn time_gemm(
        &mut self,
        (inputs, outputs, gate): (usize, usize, Option<Gate>),
        counts: &[usize],
        spread: usize,
        span: Duration,
    ) -> Result<Vec<GemmTime>, DeviceError> {
        let noise = noise(2 * inputs);
        let read = |first: usize, out: &mut [u8]| {
            for (row, out) in (first..).zip(out.chunks_mut(2 * inputs)) {
                out.copy_from_slice(bytemuck::cast_slice(&noise[row % inputs..][..inputs]));
            }
            Ok(())
        };
        let format = Format::Float(Dtype::Bf16);
        let quantization = Quantization::None;
        let source = MatrixSource { format, rows: outputs, inputs, read: &read, bias: None, gate, quantization };
        let matrices = (0..spread.div_ceil(2 * inputs * outputs)).map(|_| self.load_matrix(&source));
        let matrices = matrices.collect::<Result<Vec<_>, _>>()?;
        let most = counts.iter().copied().max().unwrap_or(1);
        let width = matrices[0].shape.rows();
        let mut x = self.gpu.alloc(most * padded(inputs))?;
        let out = self.gpu.alloc::<bf16>(most * width)?;
        fill(&mut x)?;
        let heads = Heads { query: 1, kv: 1, dim: 2 };
        self.reserve(StepLimits { rows: 1, sequences: 1, context: 1, heads, hidden: 1, vocab: 1 })?;

        let cublas = Cublas::open(&self.gpu);
        let time = |&rows: &usize| {
            let mut own = |cuda: &mut Self, turn: usize| {
                cuda.gemm((x.ptr, rows), Weights::Dense(&matrices[turn % matrices.len()]), 0, out.ptr.cast());
                Ok(())
            };
            own(self, 0)?;
            self.flush()?;
            compare_outputs(&source, &x, &out, rows)?;
            let Some(cublas) = &cublas else {
                return self.race([&mut own], span).map(|[hilt]| GemmTime { hilt, cublas: None });
            };
            // It reads the same random numbers, as rows.
            let mut theirs = |_: &mut Self, turn: usize| {
                cublas.gemm([x.ptr, matrices[turn % matrices.len()].data.ptr.cast(), out.ptr], [rows, outputs, inputs])
            };
            self.race([&mut own, &mut theirs], span).map(|[hilt, cublas]| GemmTime { hilt, cublas: Some(cublas) })
        };
        counts.iter().map(time).collect()
    }

    /// One layer's attention for `new` tokens at the end of each of `sequences`, which have `context` in all. It takes
    /// turns between layers, `spread` bytes of KV in all.
    pub fn time_attention(
        &mut self,
        heads: Heads,
        shape: [usize; 3],
        spread: usize,
        span: Duration,
    ) -> Result<Duration, DeviceError> {
        let (kv, layers) = self.begin_over_random_pool(heads, None, shape, spread)?;
        let qkv = self.random_buffer(heads.qkv_width())?;
        let out = self.random_buffer(heads.query_width())?;
        let mut attend = |cuda: &mut Self, turn: usize| {
            cuda.attend(&qkv, &kv, turn % layers, &AttentionOptions::PLAIN, &out);
            Ok(())
        };
        self.race([&mut attend], span).map(|[time]| time)
    }

    /// The same for latent attention, in which the first `latent` elements of the one KV head are the latent.
    pub fn time_latent_attention(
        &mut self,
        (heads, latent): (Heads, usize),
        shape: [usize; 3],
        spread: usize,
        span: Duration,
    ) -> Result<Duration, DeviceError> {
        let (kv, layers) = self.begin_over_random_pool(heads, Some(latent), shape, spread)?;
        let latent_queries = self.random_buffer(heads.query * latent)?;
        let rope_queries = self.random_buffer(heads.query * (heads.dim - latent))?;
        let out = self.random_buffer(heads.query * latent)?;
        let scale = (heads.dim as f32).sqrt().recip();
        let mut attend = |cuda: &mut Self, turn: usize| {
            cuda.attend_to_latents([&latent_queries, &rope_queries], &kv, turn % layers, scale, &out);
            Ok(())
        };
        self.race([&mut attend], span).map(|[time]| time)
    }

    /// One layer's convolution and its recurrence, for `new` tokens of each of `sequences`. The rule is the delta rule, or
    /// else Mamba-2's. It takes turns between layers, `spread` bytes of states in all.
    pub fn time_recurrent_layer(
        &mut self,
        (heads, is_delta): (RecurrentHeads, bool),
        [sequences, new]: [usize; 2],
        spread: usize,
        span: Duration,
    ) -> Result<[Duration; 2], DeviceError> {
        const TAPS: usize = 4;
        let channels = heads.qkv_width();
        let mut constants = |len: usize| self.load_vector(&vec![0.25; len]);
        let mut convolution = Convolution {
            weight: constants(TAPS * channels)?,
            bias: constants(channels)?,
            channels,
            taps: TAPS,
            first_column: 0,
            kind: ConvolutionKind::Silu,
            state_offset: 0,
        };
        let rule = if is_delta {
            UpdateRule::Delta { beta_column: heads.value }
        } else {
            UpdateRule::Mamba2 { skip: constants(heads.value)?, time_step_limit: [0.0, f32::INFINITY] }
        };
        let mut recurrence = Recurrence {
            heads,
            rule,
            decay_rate: constants(heads.value)?,
            time_step_bias: constants(heads.value)?,
            time_step_column: 0,
            state_offset: 0,
        };

        let layer_len = heads.state_len() + convolution_state_len(channels, TAPS);
        let layers = spread.div_ceil(sequences * layer_len * size_of::<f32>());
        let states = States::new(&self.gpu, StateLayout { slots: sequences, len: layers * layer_len })?;
        self.begin_timed_step(Heads { query: 1, kv: 1, dim: 2 }, [sequences, new, new])?;
        let in_place = |slot| StateUpdate { from: Some(slot), saves: vec![StateSave { rows: new, slot }] };
        self.plan_states(&states, &(0..sequences as u32).map(in_place).collect::<Vec<_>>());
        let qkv = self.random_buffer(channels)?;
        let gates = self.random_buffer(2 * heads.value)?;
        let convolved = self.random_buffer(channels)?;
        let out = self.random_buffer(heads.value_width())?;

        let mut convolve = |cuda: &mut Self, turn: usize| {
            convolution.state_offset = turn % layers * layer_len + heads.state_len();
            cuda.run_convolution(&qkv, &convolution, &states, &convolved);
            Ok(())
        };
        let mut recur = |cuda: &mut Self, turn: usize| {
            recurrence.state_offset = turn % layers * layer_len;
            cuda.run_recurrence(&qkv, &gates, &recurrence, &states, &out);
            Ok(())
        };
        self.race([&mut convolve, &mut recur], span)
    }

    /// Begins a step of this shape. Gives its pool, and the layers that it takes for that to have `spread` bytes.
    fn begin_over_random_pool(
        &mut self,
        heads: Heads,
        latent: Option<usize>,
        shape @ [sequences, _, context]: [usize; 3],
        spread: usize,
    ) -> Result<(KvCache, usize), DeviceError> {
        let tokens_per_block = KvLayout::TOKEN_GRANULE;
        let blocks = sequences * context.div_ceil(tokens_per_block);
        let layout = KvLayout { layers: 1, heads, blocks, tokens_per_block, dtype: Dtype::Bf16 };
        let layers = spread.div_ceil(blocks * KvCache::bytes_used(layout, latent));
        let mut kv = self.alloc_kv_groups(&KvGroups::new(vec![KvLayout { layers, ..layout }])?.with_latent(latent)?)?;
        fill(&mut kv.data)?;
        self.begin_timed_step(heads, shape)?;
        Ok((kv, layers))
    }

    /// The step has `new` tokens at the end of each of `sequences`, whose blocks interleave.
    fn begin_timed_step(&mut self, heads: Heads, [sequences, new, context]: [usize; 3]) -> Result<(), DeviceError> {
        let rows = sequences * new;
        self.reserve(StepLimits { rows, sequences, context, heads, hidden: 1, vocab: 1 })?;
        let blocks = context.div_ceil(KvLayout::TOKEN_GRANULE);
        let table = |sequence: usize| (0..blocks).map(|block| (block * sequences + sequence) as u32).collect();
        let sequences = (0..sequences).map(|index| Sequence { start: context - new, len: new, blocks: table(index) });
        self.begin(Batch { tokens: vec![Input::Token(0); rows], sequences: sequences.collect(), picks: Vec::new() });
        Ok(())
    }

    /// It has a row for each of the step's.
    fn random_buffer(&self, width: usize) -> Result<Buffer, DeviceError> {
        let mut buffer = Buffer::new(&self.gpu, self.step.rows, width)?;
        fill(&mut buffer.data)?;
        Ok(buffer)
    }

    /// The time of one turn of each. Their rounds alternate, since a card slows down as it draws more power.
    fn race<const N: usize>(
        &mut self,
        mut rivals: [Work<'_>; N],
        span: Duration,
    ) -> Result<[Duration; N], DeviceError> {
        let mut round = |work: &mut Work<'_>, turns: usize| {
            let started = Instant::now();
            (0..turns).try_for_each(|turn| work(self, turn))?;
            self.flush()?;
            self.gpu.synchronize()?;
            Ok::<_, DeviceError>(started.elapsed() / turns as u32)
        };
        // The first turn loads kernels, and the next ones say how many fit in a round.
        let (mut turns, mut times) = ([1; N], [[Duration::ZERO; ROUNDS]; N]);
        for (work, turns) in rivals.iter_mut().zip(&mut turns) {
            for _ in 0..3 {
                *turns = (span.div_duration_f64(round(work, *turns)?) as usize).max(1);
            }
        }
        for index in 0..ROUNDS * N {
            times[index % N][index / N] = round(&mut rivals[index % N], turns[index % N])?;
        }
        Ok(times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1))
    }
}

/// Compares a sample of a GEMM's outputs, in its first and last rows, with sums on the host.
fn compare_outputs(
    source: &MatrixSource<'_>,
    x: &Array<bf16>,
    out: &Array<bf16>,
    rows: usize,
) -> Result<(), DeviceError> {
    const SAMPLES: usize = 64;
    /// A few roundings to bf16.
    const TOLERANCE: f32 = 3e-2;
    let MatrixSource { format, inputs, gate, .. } = *source;
    let outputs = source.outputs();
    for row in [0, rows.saturating_sub(1)] {
        let x: Vec<f32> = x.read(row * padded(inputs), inputs)?.into_iter().map(bf16::to_f32).collect();
        let got = out.read(row * padded(outputs), outputs)?;
        let sum = |matrix_row: usize| {
            let mut bytes = vec![0; format.row_bytes(inputs)];
            (source.read)(matrix_row, &mut bytes).map(|()| reference::dot(&format.decode(&bytes), &x))
        };
        for output in (0..outputs).rev().step_by((outputs / SAMPLES) | 1) {
            let expected = match gate {
                Some(gate) => reference::activate(Activation::Gate(gate), sum(output)?, sum(outputs + output)?),
                None => sum(output)?,
            };
            if deviation(&[got[output].to_f32()], &[expected as f32]) > TOLERANCE {
                let place = format!("output {output} of row {row} of a GEMM of {rows} by {inputs} by {outputs}");
                return Err(DeviceError::Fault(format!("{place} is {}, not {expected}", got[output])));
            }
        }
    }
    Ok(())
}

/// Zeros would draw less power, and so run faster.
fn noise(len: usize) -> Vec<bf16> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| bf16::from_f32(rng.f32() - 0.5)).collect()
}

fn fill(array: &mut Array<bf16>) -> Result<(), DeviceError> {
    let len = array.len();
    let noise = noise(array.len().min(1 << 21));
    (0..len).step_by(noise.len()).try_for_each(|first| array.write(first, &noise[..noise.len().min(len - first)]))
}
